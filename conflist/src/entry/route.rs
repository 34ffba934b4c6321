//! The routes that berth adds in a pod.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::{self, Invalid};

const MAX_ROUTES: usize = 4096;
pub const MAIN_TABLE: u32 = 254;
/// What IPv6 gives a route that names no priority.
pub const IPV6_PRIORITY: u32 = 1024;

const KEYS: [&str; 7] = ["dst", "gw", "mtu", "advmss", "priority", "table", "scope"];
/// The kernel lowers a larger metric to these without a word.
const MAX_MTU: u32 = 65_520;
const MAX_ADVMSS: u32 = 65_495;

/// A CNI 1.1 route object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Route {
    pub dst: IpNetwork,
    /// Without it, the pod's own next hop is used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gw: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advmss: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub table: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope: Option<u8>,
}

impl Route {
    pub fn parse(value: &Value) -> Result<Self, Invalid> {
        let dst = json::required(value, "dst", network)?;
        // A misspelt `gw` would silently send the traffic elsewhere.
        let is_known = |key: &str| KEYS.iter().any(|known| known.eq_ignore_ascii_case(key));
        let mut fields = value.as_object().into_iter().flatten();
        if let Some((key, field)) = fields.find(|(key, _)| !is_known(key)) {
            let problem = format!("a route has only {}", KEYS.join(", "));
            return Err(
                Invalid::new(field, problem).within(&json::excerpt(key).escape_debug().to_string())
            );
        }
        // Go writes an unset number as 0.
        let number = |key, least, most| match json::get(value, key) {
            Some(zero) if zero == 0 => Ok(None),
            _ => json::optional(value, key, json::number(least, most)),
        };
        let least_mtu = if dst.is_ipv4() { 68 } else { 1280 };
        let route = Self {
            dst,
            gw: json::address(value, "gw")?,
            mtu: number("mtu", least_mtu, MAX_MTU)?,
            advmss: number("advmss", 1, MAX_ADVMSS)?,
            priority: number("priority", 1, u32::MAX)?,
            table: number("table", 1, u32::MAX)?,
            scope: json::optional(value, "scope", json::number(0, 254))?,
        };
        match route.gw {
            Some(gw) if gw.is_ipv4() != dst.is_ipv4() || gw.is_unspecified() => {
                let problem = format!("want a next hop in the family of {dst}");
                Err(Invalid::new(&gw.to_string().into(), problem).within("gw"))
            }
            _ => Ok(route),
        }
    }

    /// The `routes` of an entry, of which no two may take the same place in the kernel.
    pub fn parse_list(entry: &Value) -> Result<Vec<Self>, Invalid> {
        let mut places = HashSet::new();
        json::list(entry, "routes", MAX_ROUTES, |value| {
            let route = Self::parse(value)?;
            let usual_priority = if route.dst.is_ipv6() {
                IPV6_PRIORITY
            } else {
                0
            };
            let table = route.table.unwrap_or(MAIN_TABLE);
            if !places.insert((route.dst, table, route.priority.unwrap_or(usual_priority))) {
                return Err(Invalid::new(value, "an earlier route has the same dst"));
            }
            Ok(route)
        })
    }
}

impl TryFrom<Value> for Route {
    type Error = Invalid;

    fn try_from(value: Value) -> Result<Self, Invalid> {
        Self::parse(&value)
    }
}

fn network(value: &Value) -> Result<IpNetwork, Invalid> {
    let network: IpNetwork = json::parsed("a network such as 10.71.0.0/16")(value)?;
    if network.ip() != network.network() {
        let meant = format!("{}/{}", network.network(), network.prefix());
        return Err(Invalid::new(
            value,
            format!("it has host bits; want {meant}"),
        ));
    }
    Ok(network)
}
