//! What earlier plugins of a chain report, in every version from 0.3.0.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde_json::{Value, json};

use crate::entry::Route;
use crate::json::{self, Invalid};
use crate::version::Version;

const MAX_ITEMS: usize = 4096;

/// The parts of a result that berth acts on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CniResult {
    pub interfaces: Vec<Interface>,
    pub ips: Vec<Ip>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    /// The pod's namespace; `None` for a link on the host.
    pub sandbox: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ip {
    /// The address with the prefix of its subnet.
    pub address: IpNetwork,
    pub gateway: Option<IpAddr>,
    /// An index into the interfaces.
    pub interface: Option<usize>,
}

impl CniResult {
    pub fn parse(result: &Value) -> Result<Self, Invalid> {
        Ok(Self {
            interfaces: json::list(result, "interfaces", MAX_ITEMS, Interface::parse)?,
            ips: json::list(result, "ips", MAX_ITEMS, Ip::parse)?,
        })
    }

    /// The addresses on the pod's link `ifname`. One tied to no link counts: Weave and
    /// Calico before 3.31 tie none.
    pub fn pod_ips<'a>(&'a self, ifname: &'a str) -> impl Iterator<Item = &'a Ip> {
        self.ips.iter().filter(move |ip| {
            let link = ip.interface.and_then(|index| self.interfaces.get(index));
            link.is_none_or(|link| link.name == ifname && link.sandbox.is_some())
        })
    }

    /// The names of the links on the host.
    pub fn host_links(&self) -> impl Iterator<Item = &str> {
        let on_host = self.interfaces.iter().filter(|link| link.sandbox.is_none());
        on_host.map(|link| link.name.as_str())
    }

    /// The path of the pod's namespace, where the result gives it.
    pub fn sandbox(&self) -> Option<&str> {
        (self.interfaces.iter()).find_map(|link| link.sandbox.as_deref())
    }
}

impl Interface {
    fn parse(value: &Value) -> Result<Self, Invalid> {
        let name = json::optional(value, "name", json::text)?;
        let sandbox = json::optional(value, "sandbox", json::text)?;
        Ok(Self {
            name: name.unwrap_or_default().to_owned(),
            sandbox: sandbox.filter(|path| !path.is_empty()).map(str::to_owned),
        })
    }
}

impl Ip {
    fn parse(value: &Value) -> Result<Self, Invalid> {
        // Some plugins write -1 for "no link".
        let index = json::get(value, "interface").and_then(Value::as_u64);
        Ok(Self {
            address: json::required(value, "address", json::parsed("an address with a prefix"))?,
            gateway: json::address(value, "gateway")?,
            interface: index.and_then(|index| usize::try_from(index).ok()),
        })
    }
}

/// Turns `previous` into berth's own result: the same, in `version`, with `routes` added.
pub fn extend(previous: &mut Value, version: Version, routes: &[Route]) {
    let Some(result) = previous.as_object_mut() else {
        return;
    };
    result.insert("cniVersion".to_owned(), version.as_str().into());
    let ips = result.get_mut("ips").and_then(Value::as_array_mut);
    for ip in ips.into_iter().flatten().filter_map(Value::as_object_mut) {
        if version >= Version::V1_0_0 {
            ip.shift_remove("version");
        } else if let Some(address) = ip.get("address").and_then(Value::as_str) {
            let family = if address.contains(':') { "6" } else { "4" };
            ip.entry("version").or_insert(family.into());
        }
    }
    if routes.is_empty() {
        return;
    }
    let slot = result.entry("routes").or_insert(Value::Null);
    let mut listed = slot.as_array().cloned().unwrap_or_default();
    let mut seen: HashSet<Value> = listed.iter().cloned().collect();
    for route in routes {
        let route = match (version >= Version::V1_1_0, route.gw) {
            (true, _) => json!(route),
            (false, Some(gw)) => json!({ "dst": route.dst, "gw": gw }),
            (false, None) => json!({ "dst": route.dst }),
        };
        if seen.insert(route.clone()) {
            listed.push(route);
        }
    }
    *slot = listed.into();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod_addresses(result: Value) -> Vec<String> {
        let result = CniResult::parse(&result).unwrap();
        let addresses = result.pod_ips("eth0").map(|ip| ip.address.to_string());
        addresses.collect()
    }

    #[test]
    fn addresses_of_other_links_are_not_the_pods() {
        let addresses = pod_addresses(json!({
            "interfaces": [{"name": "eth0"}, {"name": "net1", "sandbox": "/ns"}, {"name": "eth0", "sandbox": "/ns"}],
            "ips": [
                {"address": "10.0.0.1/24", "interface": 0},
                {"address": "10.1.0.2/24", "interface": 1},
                {"address": "10.0.0.2/24", "interface": 2},
                {"address": "fd00::2/64", "interface": -1},
            ],
        }));
        assert_eq!(addresses, ["10.0.0.2/24", "fd00::2/64"]);
    }

    #[test]
    fn a_result_may_name_no_links() {
        let weave =
            json!({"interfaces": null, "ips": [{"address": "10.32.0.4/12", "gateway": ""}]});
        assert_eq!(pod_addresses(weave), ["10.32.0.4/12"]);
    }

    #[test]
    fn routes_carry_only_the_fields_of_the_version() {
        let route = Route::parse(&json!({"dst": "10.71.0.0/16", "mtu": 1340})).unwrap();
        let mut result = json!({"ips": [{"address": "10.0.0.2/24"}], "routes": null});
        let mut newest = result.clone();
        extend(&mut result, Version::V0_4_0, &[route, route]);
        extend(&mut newest, Version::V1_1_0, &[route]);
        assert_eq!(result["ips"][0]["version"], "4");
        assert_eq!(result["routes"], json!([{"dst": "10.71.0.0/16"}]));
        assert_eq!(
            newest["routes"],
            json!([{"dst": "10.71.0.0/16", "mtu": 1340}])
        );
    }
}
