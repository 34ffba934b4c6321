//! A lab for fabrics: the real API server, and an agent on each machine. There is no kubelet: pods
//! are namespaces that are wired here, and their objects are written here.
//!
//! ```text
//! pod --- n1 === the primary's stand-in === n2 --- gateway pod --- remote 10.71.0.1, fd71::1
//! ```

mod traces;

use std::ops::Deref;

use anyhow::{Context, Result, ensure};
use berth_tests::isolate::BIN;
use berth_tests::{Host, Kind, POD_PORT, eventually, eventually_within, files, in_parallel};
use serde_json::{Value, json};

pub use self::traces::{Witness, holdings};
use crate::berth::Berth;
use crate::machine::site;
use crate::{ControlPlane, Lan, Machine, Replayed, SLOW};

/// The UDP port of the tunnels.
pub const PORT: u16 = 19780;
const PODS: &str = "/api/v1/namespaces/default/pods";

/// Remote networks, numbered by the second part of their addresses.
#[derive(Clone, Copy)]
pub struct Remote {
    pub name: &'static str,
    pub number: u8,
}

pub const MILAN: Remote = Remote {
    name: "milan",
    number: 71,
};
pub const TURIN: Remote = Remote {
    name: "turin",
    number: 72,
};

impl Remote {
    /// The addresses of the host there, IPv4 first.
    pub fn addresses(self) -> [String; 2] {
        [
            format!("10.{}.0.1", self.number),
            format!("fd{}::1", self.number),
        ]
    }

    /// Its entry in the agent's config, for the first `families` of IPv4 and IPv6.
    pub fn fabric(self, families: usize) -> Value {
        let Self { name, number } = self;
        let cidrs = [format!("10.{number}.0.0/16"), format!("fd{number}::/48")];
        let gateway = json!({"namespace": "default", "selector": format!("gateway={name}")});
        json!({"name": name, "gateway": gateway, "cidrs": cidrs[..families]})
    }

    /// Does what a VPN would: makes `gateway` forward, and puts a host behind it that answers.
    pub fn attach(self, gateway: &Host, name: &str) -> Host {
        let (number, [v4, v6]) = (self.number, self.addresses());
        let v4 = (&*format!("10.{number}.0.254/24"), &*format!("{v4}/24"));
        let v6 = (&*format!("fd{number}::fe/64"), &*format!("{v6}/64"));
        gateway.forward();
        let host = gateway.attach(name, &[v4, v6]);
        host.serve("0.0.0.0", POD_PORT);
        host.serve("::", POD_PORT);
        host
    }
}

pub struct Lab {
    pub nodes: Vec<Machine>,
    pub api: ControlPlane,
    pub primary: Replayed,
    /// 2 under flannel, whose stand-in gets direct IPv6 routes here; else 1.
    pub families: usize,
    pub lan: Lan,
}

pub struct Pod {
    host: Host,
    /// One in each of the lab's families.
    pub addresses: Vec<String>,
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

/// A gateway pod, and the host behind it.
pub struct Gateway {
    pub pod: Pod,
    pub remote: Remote,
    pub behind: Host,
}

impl Lab {
    /// Machines whose primary is up, with strict `rp_filter`. No agent runs yet.
    pub fn start(kind: Kind, machines: u8) -> Self {
        let lan = Lan::create();
        let flags = ["--disable-admission-plugins=ServiceAccount".to_owned()];
        let api = ControlPlane::start_api(&flags);
        eventually_within(SLOW, || api.get("/api/v1/namespaces/default"));
        let lab = Self {
            nodes: in_parallel(1..=machines, |number| lan.machine(number)),
            api,
            primary: Replayed { kind, machines },
            families: if kind == Kind::Flannel { 2 } else { 1 },
            lan,
        };
        in_parallel(&lab.nodes, |node| {
            // Calico's IPAM ignores the Node's range, so there it is a wrong one.
            let number = node.site.number + if kind.name() == "calico" { 100 } else { 0 };
            let spec = json!({"podCIDR": format!("10.244.{number}.0/24")});
            let object = json!({"metadata": {"name": node.name}, "spec": spec});
            lab.api.send("POST", "/api/v1/nodes", &object);
            lab.start_primary(node);
        });
        lab
    }

    fn start_primary(&self, node: &Machine) {
        node.sysctl("ipv4/conf/all/rp_filter", "1");
        for &step in self.primary.kind.steps() {
            self.primary.take(step, node);
        }
        let number = node.site.number;
        if self.is_bridged() {
            node.ip(&format!(
                "link add cni0 address 02:0c:00:00:00:{number:02x} up type bridge; addr add 10.244.{number}.1/24 dev cni0"
            ));
        } else {
            node.iptables(
                "*nat
                 -A POSTROUTING -s 10.244.0.0/16 ! -d 10.244.0.0/16 -m comment --comment natOutgoing -j MASQUERADE
                 COMMIT",
            );
        }
        if self.families == 1 {
            return;
        }
        node.ip(&format!(
            "addr add 2001:db8::{number}/64 dev eth0; addr add fd00:244:{number}::1/64 dev cni0"
        ));
        for peer in (1..=self.primary.machines)
            .map(site)
            .filter(|peer| peer.number != number)
        {
            node.ip(&format!(
                "route add fd00:244:{0}::/64 via 2001:db8::{0}",
                peer.number
            ));
        }
        node.run(
            "ip6tables -t nat -A POSTROUTING -s fd00:244::/32 ! -d fd00:244::/32 -j MASQUERADE",
        );
        let lease = node.file("/run/flannel/subnet.env");
        let v6 = format!(
            "FLANNEL_IPV6_NETWORK=fd00:244::/32\nFLANNEL_IPV6_SUBNET=fd00:244:{number}::1/64\n"
        );
        files::replace(&lease, files::read(&lease) + &v6);
    }

    fn is_bridged(&self) -> bool {
        self.primary.kind.name() == "flannel"
    }

    pub fn config(&self, remotes: &[Remote]) -> Value {
        json!({"fabrics": Vec::from_iter(remotes.iter().map(|remote| remote.fabric(self.families)))})
    }

    pub fn start_agents(&self, config: &Value) {
        self.nodes
            .iter()
            .for_each(|node| Berth(node).start_in_cluster(config));
    }

    pub fn configure(&self, config: &Value) {
        self.nodes
            .iter()
            .for_each(|node| Berth(node).configure(config));
    }

    /// Wires a pod that answers on [`POD_PORT`], with the addresses that end in `last`, and runs
    /// berth's ADD for it.
    pub fn pod(&self, node: &Machine, name: &str, last: u8) -> Pod {
        let (number, netns) = (node.site.number, format!("/run/netns/{name}"));
        let mut addresses = vec![
            format!("10.244.{number}.{last}"),
            format!("fd00:244:{number}::{last}"),
        ];
        addresses.truncate(self.families);
        let (veth, v4) = (format!("cali-{name}"), &addresses[0]);
        node.exec(&format!("ip netns add {name}")).text();
        let host = Host::of_file(name, &node.file(&netns));
        host.sysctl("ipv4/conf/all/rp_filter", "1");
        node.ip(&format!(
            "link add {veth} mtu 1450 up type veth peer name eth0 mtu 1450 netns {}",
            host.netns
        ));
        host.ip("link set lo up; link set eth0 up");
        if self.is_bridged() {
            node.ip(&format!("link set {veth} master cni0"));
            host.ip(&format!(
                "addr add {v4}/24 dev eth0; route add default via 10.244.{number}.1"
            ));
        } else {
            node.ip(&format!("route add {v4} dev {veth}"));
            node.sysctl(&format!("ipv4/conf/{veth}/proxy_arp"), "1");
            node.sysctl(&format!("ipv4/neigh/{veth}/proxy_delay"), "0");
            host.ip(&format!(
                "addr add {v4}/32 dev eth0; route add default via 169.254.1.1 dev eth0 onlink"
            ));
        }
        host.serve("0.0.0.0", POD_PORT);
        if let Some(v6) = addresses.get(1) {
            host.ip(&format!(
                "addr add {v6}/64 dev eth0; route add default via fd00:244:{number}::1"
            ));
            host.serve("::", POD_PORT);
        }
        let ip = |address: &String| {
            let length = if address.contains(':') { 128 } else { 32 };
            json!({"address": format!("{address}/{length}")})
        };
        let result = json!({
            "cniVersion": "1.0.0", "interfaces": [{"name": veth}],
            "ips": Vec::from_iter(addresses.iter().map(ip)),
        });
        let conf =
            json!({"cniVersion": "1.0.0", "name": "lab", "type": "berth", "prevResult": result});
        let script = format!("/tmp/add-{name}");
        files::write(node.file(&script), format!("echo '{conf}' | {BIN}/berth"));
        node.exec(&format!(
            "CNI_COMMAND=ADD CNI_CONTAINERID={name} CNI_NETNS={netns} CNI_IFNAME=eth0 CNI_PATH={BIN}
             CNI_ARGS=K8S_POD_NAMESPACE=default;K8S_POD_NAME={name} sh {script}"
        ))
        .text();
        Pod { host, addresses }
    }

    /// A pod with a host behind it, which the API server does not know yet.
    pub fn unannounced_gateway(
        &self,
        node: &Machine,
        name: &str,
        last: u8,
        remote: Remote,
    ) -> Gateway {
        let pod = self.pod(node, name, last);
        let behind = remote.attach(&pod, &format!("r-{name}"));
        Gateway {
            pod,
            remote,
            behind,
        }
    }

    pub fn gateway(&self, node: &Machine, name: &str, last: u8, remote: Remote) -> Gateway {
        let gateway = self.unannounced_gateway(node, name, last, remote);
        self.announce(node, name, remote, &gateway.pod.addresses, false);
        gateway
    }

    /// Writes the object of a ready gateway pod.
    pub fn announce(
        &self,
        node: &Machine,
        name: &str,
        remote: Remote,
        addresses: &[String],
        host_network: bool,
    ) {
        let object = json!({
            "metadata": {"name": name, "labels": {"gateway": remote.name}},
            "spec": {"nodeName": node.name, "hostNetwork": host_network, "containers": [{"name": "main", "image": "none"}]},
        });
        self.api.send("POST", PODS, &object);
        let status = json!({
            "phase": "Running", "podIP": addresses[0],
            "podIPs": Vec::from_iter(addresses.iter().map(|ip| json!({"ip": ip}))),
            "conditions": [{"type": "Ready", "status": "True"}],
        });
        self.set_pod_status(name, status);
    }

    pub fn set_pod_status(&self, name: &str, status: Value) {
        self.api.send(
            "PATCH",
            &format!("{PODS}/{name}/status"),
            &json!({"status": status}),
        );
    }

    /// Deletes a pod's object. Its namespace stays.
    pub fn withdraw(&self, name: &str) {
        self.api.send(
            "DELETE",
            &format!("{PODS}/{name}"),
            &json!({"gracePeriodSeconds": 0}),
        );
    }

    /// Creates a Node with no machine that has published an end of `remote`'s fabric, or moves that end.
    pub fn publish_peer(&self, method: &str, number: usize, last: u8, remote: Remote) {
        let (name, block) = (
            format!("idle-{number}"),
            format!("100.{}.{}", 64 + number / 256, number % 256),
        );
        let member = json!({
            "version": 1, "prefixes": [format!("{block}.0/24")],
            "ends": {remote.name: {"source": format!("{block}.{last}"), "mtu": 1400}},
        });
        let object = json!({"metadata": {"name": name, "annotations": {"berth.cni/fabric": member.to_string()}}});
        let path = format!(
            "/api/v1/nodes/{}",
            if method == "POST" { "" } else { &name }
        );
        self.api.send(method, path.trim_end_matches('/'), &object);
    }

    /// Waits until every agent has probes answered by this gateway.
    #[track_caller]
    pub fn expect_ready(&self, gateway: &Gateway) {
        for node in &self.nodes {
            eventually_within(SLOW, || {
                let row = fabric(node, gateway.remote)?;
                let wanted = format!("default/{}", gateway.pod.name);
                ensure!(
                    row["ready"] == true && row["gateway"] == wanted,
                    "on {}: {row}",
                    node.name
                );
                Ok(())
            });
        }
    }
}

/// One fabric's part of an agent's status.
pub fn fabric(node: &Machine, remote: Remote) -> Result<Value> {
    let status = Berth(node).status()?;
    let mut rows = status["fabrics"].as_array().into_iter().flatten();
    let row = rows.find(|row| row["name"] == remote.name);
    row.cloned()
        .with_context(|| format!("no fabric {} in {status}", remote.name))
}

/// Waits until Milan's fabric is ready on `node`, or is not, and returns its status.
#[track_caller]
pub fn expect_readiness(node: &Machine, ready: bool) -> Value {
    eventually(|| {
        let row = fabric(node, MILAN)?;
        ensure!(row["ready"] == ready, "on {}: {row}", node.name);
        Ok(row)
    })
}
