//! A primary's ADD: the real bridge and ptp plugins, and stand-ins for the others' result shapes.

use serde_json::{Value, json};

use crate::cni::Call;
use crate::pod::Pod;

pub const CALICO_NEXT_HOP: &str = "169.254.1.1";
/// The link-local address that follows from the MAC of every Calico host veth.
pub const CALICO_NEXT_HOP6: &str = "fe80::ecee:eeff:feee:eeee";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wiring {
    /// The real plugin, on `cni0` with 10.244.0.0/24 and fd00:244::/64; flannel delegates to it.
    Bridge,
    /// The real plugin, with 10.89.0.0/24 and fd00:89::/64; kindnet uses it.
    Ptp,
    /// A routed veth, from 10.244.0.32 up. The result names only the host's end, as up to v3.30.
    Calico,
    /// The same, with a result that names both ends, as from v3.31.
    Calico331,
    /// A bridge, with a result that names no link.
    Weave,
    /// A routed `lxc` veth with a gateway.
    Cilium,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Families {
    V4,
    V6,
    Dual,
}

impl Families {
    /// Of an IPv4 thing and an IPv6 thing, those that apply.
    pub fn pick<T>(self, v4: T, v6: T) -> Vec<T> {
        match self {
            Families::V4 => vec![v4],
            Families::V6 => vec![v6],
            Families::Dual => vec![v4, v6],
        }
    }
}

impl Wiring {
    pub const ALL: [Wiring; 6] = [
        Wiring::Bridge,
        Wiring::Ptp,
        Wiring::Calico,
        Wiring::Calico331,
        Wiring::Weave,
        Wiring::Cilium,
    ];

    fn is_real(self) -> bool {
        matches!(self, Wiring::Bridge | Wiring::Ptp | Wiring::Weave)
    }
}

impl Pod {
    /// Connects the pod, and sets `result` and `veth`.
    pub(crate) fn plug(&mut self) {
        if self.spec.wiring.is_real() {
            self.result = self.reference("ADD").ok();
            let host_end = usize::from(self.spec.wiring != Wiring::Ptp);
            let name = self.result["interfaces"][host_end]["name"].as_str();
            self.veth = name.expect("a host veth in the result").to_owned();
        } else {
            self.plug_routed();
        }
        self.result["cniVersion"] = self.spec.version.as_str().into();
        if self.spec.wiring == Wiring::Weave {
            self.result["interfaces"] = json!([]);
        }
        let (old, unnamed) = (
            self.spec.version.starts_with("0."),
            matches!(self.spec.wiring, Wiring::Weave | Wiring::Calico),
        );
        for ip in self.result["ips"].as_array_mut().expect("addresses") {
            let is_v6 = ip["address"].to_string().contains(':');
            let ip = ip.as_object_mut().expect("an address object");
            if unnamed {
                ip.remove("interface");
            }
            if old {
                ip.insert("version".into(), if is_v6 { "6" } else { "4" }.into());
            }
        }
    }

    /// Does the primary's DEL and removes the namespace, without a word to the plugin under test.
    pub fn unplug(&self) {
        if self.spec.wiring.is_real() {
            self.reference("DEL").ok();
        } else {
            let node = &self.spec.node;
            node.try_run(&["ip", "link", "del", &self.veth], "");
        }
        self.destroy();
    }

    fn reference(&self, verb: &str) -> Call {
        let spec = &self.spec;
        let (plugin, v4, v6) = match spec.wiring {
            Wiring::Ptp => ("ptp", "10.89.0.0/24", "fd00:89::/64"),
            _ => ("bridge", "10.244.0.0/24", "fd00:244::/64"),
        };
        let families = spec.families;
        let conf = json!({
            "cniVersion": spec.version, "name": spec.network,
            "bridge": "cni0", "isGateway": true, "hairpinMode": true,
            "dns": {"nameservers": ["10.96.0.10"], "search": ["cluster.local"]},
            "args": {"cni": {"ips": Vec::from_iter(spec.address.clone())}},
            "ipam": {
                "type": "host-local", "dataDir": "/run/rig/ipam",
                "ranges": families.pick(json!([{"subnet": v4}]), json!([{"subnet": v6}])),
                "routes": families.pick(json!({"dst": "0.0.0.0/0"}), json!({"dst": "::/0"})),
            },
        });
        self.call_with(verb, conf).reference(plugin)
    }

    fn plug_routed(&mut self) {
        let spec = &self.spec;
        let cilium = spec.wiring == Wiring::Cilium;
        let veth = format!("{}{}", if cilium { "lxc" } else { "cali" }, &self.id[..11]);
        let number = 32 + spec.serial % 200;
        let v4 = spec.address.clone();
        let v4 = v4.unwrap_or_else(|| format!("10.244.0.{number}"));
        let mut outside = format!(
            "link add {veth} address ee:ee:ee:ee:ee:ee mtu 1450 up \
             type veth peer name eth0 mtu 1450 netns {}",
            self.netns
        );
        let mut inside = String::from("link set eth0 up");
        let mut ips = Vec::new();
        for (address, next_hop) in spec.families.pick(
            (format!("{v4}/32"), CALICO_NEXT_HOP),
            (
                format!("fd00:244::1:{}/128", 32 + spec.serial % 9_000),
                CALICO_NEXT_HOP6,
            ),
        ) {
            outside += &format!("; route add {address} dev {veth} scope link");
            if next_hop == CALICO_NEXT_HOP {
                inside += &format!("; route add {next_hop} dev eth0 scope link");
            }
            inside += &format!("; addr add {address} dev eth0");
            inside += &format!("; route add default via {next_hop} dev eth0");
            let mut ip = json!({"address": address, "interface": 1});
            if cilium {
                ip["gateway"] = next_hop.into();
            }
            ips.push(ip);
        }
        spec.node.ip(&outside);
        spec.node
            .sysctl(&format!("ipv4/conf/{veth}/proxy_arp"), "1");
        spec.node
            .sysctl(&format!("ipv4/neigh/{veth}/proxy_delay"), "0");
        self.ip(&inside);
        let mut links: Vec<Value> = vec![json!({"name": veth})];
        if spec.wiring != Wiring::Calico {
            links.push(json!({"name": "eth0", "sandbox": self.netns}));
        }
        self.result = json!({"interfaces": links, "ips": ips, "dns": {}});
        self.veth = veth;
    }
}
