//! The half in the VM: nodes with berth's agent and Liqo's programs. The test itself plays kubelet
//! and Liqo's controller, and makes the routes that Liqo's RouteConfigurations ask for.

use std::collections::{BTreeMap, HashMap};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use berth_integration::kubernetes::chart::NAMESPACE;
use berth_integration::kubernetes::proxy_address;
use berth_integration::machine::SHARED;
use berth_integration::{Lan, Machine, Primary, Replayed, SLOW};
use berth_tests::isolate::BIN;
use berth_tests::{Host, Kind, POD_PORT, ROUTER, eventually_within, files, in_parallel};
use nix::net::if_::if_nametoindex;
use serde_json::{Value, json};

use crate::api::{self, GROUP, LIQO, text};
use crate::peer::{Peer, gateway_link, inner_address};
use crate::programs::{self, Program, Release};
use crate::stand_in::Role;

pub const NODES: u8 = 3;
pub const FLANNEL: Replayed = Replayed {
    kind: Kind::Flannel,
    machines: NODES,
};
/// A link that Liqo makes again has a new MAC. With these, the other end finds it in seconds.
const FORGETFUL: &str = "base_reachable 1000 delay_probe 1000 ucast_probes 1";
/// Leaves the emulated processors to the programs under test.
const PAUSE: Duration = Duration::from_millis(500);

pub struct Gateway {
    pub peer: Peer,
    node: u8,
    pub pod: Host,
    program: Program,
}

pub struct Cluster {
    pub release: Release,
    fabrics: BTreeMap<u8, Program>,
    pub gateways: BTreeMap<&'static str, Gateway>,
    machines: Vec<Machine>,
    /// The index that each link had when its routes were made, by host and link.
    routed: HashMap<(String, String), u32>,
    pods: u8,
}

impl Cluster {
    /// Nodes that have an uplink and a default route, and nothing else.
    pub fn boot(release: Release) -> Self {
        let lan = Lan::join();
        if release == Release::V1_0_1 {
            programs::play_leader();
        }
        let agents = api::get(&format!(
            "/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/berth-agent"
        ));
        let root = api::get(&format!(
            "/api/v1/namespaces/{NAMESPACE}/configmaps/kube-root-ca.crt"
        ));
        files::write(
            format!("{SHARED}/config.yaml"),
            text(&agents["spec"]["template"]["metadata"]["annotations"]["berth.cni/config"]),
        );
        files::write(format!("{SHARED}/ca.crt"), text(&root["data"]["ca.crt"]));
        let proxy = json!({"server": format!("http://{}", proxy_address())});
        files::write(programs::KUBECONFIG, kubeconfig(proxy, json!({})));
        Self {
            release,
            fabrics: BTreeMap::new(),
            gateways: BTreeMap::new(),
            machines: in_parallel(1..=NODES, |number| lan.machine(number)),
            routed: HashMap::new(),
            pods: 0,
        }
    }

    pub fn node(&self, number: u8) -> &Machine {
        &self.machines[usize::from(number - 1)]
    }

    pub fn start_flannel(&self, node: u8) {
        FLANNEL.start(self.node(node));
    }

    /// With the chart's config, and a token such as its pod would have.
    pub fn start_agent(&self, node: u8) {
        let machine = self.node(node);
        let request = json!({"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": machine.name}}});
        let token = api::post(
            &format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/berth-agent/token"),
            &request,
        );
        let server = json!({"server": format!("https://{ROUTER}:6443"), "certificate-authority": format!("{SHARED}/ca.crt")});
        files::write(
            machine.file("/etc/agent.conf"),
            kubeconfig(server, json!({"token": token["status"]["token"]})),
        );
        machine.spawn(
            "agent",
            &format!(
                "KUBECONFIG=/etc/agent.conf {BIN}/berth-agent run --config {SHARED}/config.yaml --node-name {}",
                machine.name
            ),
        );
    }

    /// Starts Liqo's fabric on a node, or starts it again.
    pub fn start_fabric(&mut self, node: u8) {
        self.fabrics.remove(&node);
        let machine = self.node(node);
        let program = self.release.start(machine, &machine.name, Role::Fabric);
        self.fabrics.insert(node, program);
        self.routed.clear();
    }

    pub fn reboot(&mut self, node: u8) {
        self.fabrics.remove(&node);
        self.machines[usize::from(node - 1)].reboot();
        self.routed.clear();
    }

    /// A namespace on the node's bridge, where a runtime would keep it, and its address.
    pub fn add_pod(&mut self, node: u8) -> (Host, String) {
        self.pods += 1;
        let (machine, name) = (self.node(node), format!("pod{}", self.pods));
        let (bridge, address) = (
            format!("10.244.{node}.1"),
            format!("10.244.{node}.{}", self.pods + 1),
        );
        if machine.enter(|| if_nametoindex("cni0")).is_err() {
            machine.ip(&format!("link add cni0 up address 02:00:00:00:01:0{node} type bridge; addr add {bridge}/24 dev cni0"));
        }
        machine.exec(&format!("ip netns add {name}")).text();
        let pod = Host::of_file(&name, &machine.file(&format!("/run/netns/{name}")));
        machine.ip(&format!(
            "link add {name} master cni0 up mtu 1450 type veth peer name eth0 mtu 1450 netns {}",
            pod.netns
        ));
        pod.ip(&format!("link set lo up; link set eth0 up; addr add {address}/24 dev eth0; route add default via {bridge}"));
        (pod, address)
    }

    /// Runs a peer's gateway in a new pod, in place of any that it had.
    pub fn start_gateway(&mut self, peer: Peer, node: u8) {
        let (name, namespace) = (peer.name, peer.namespace());
        let pods = format!("/api/v1/namespaces/{namespace}/pods");
        if let Some(old) = self.gateways.remove(name) {
            api::delete(&format!("{pods}/gw-{}", old.pod.name));
            old.pod.stop_serving();
            self.node(old.node)
                .ip(&format!("link del {}", old.pod.name));
        }
        let (pod, address) = self.add_pod(node);
        pod.ip(&format!("addr add {}/32 dev lo", peer.far_address()));
        pod.serve(&peer.far_address(), POD_PORT);

        let named = |kind: &str, name: &str| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}});
        api::apply("/api/v1/namespaces", &named("Namespace", &namespace));
        api::apply(
            &format!("/api/v1/namespaces/{namespace}/serviceaccounts"),
            &named("ServiceAccount", "default"),
        );
        let (mut object, node_name) = (
            named("Pod", &format!("gw-{}", pod.name)),
            format!("n{node}"),
        );
        object["metadata"]["labels"] = json!({format!("{GROUP}/component"): "gateway"});
        object["spec"] = json!({
            "nodeName": node_name, "terminationGracePeriodSeconds": 0, "tolerations": [{"operator": "Exists"}],
            "containers": [{"name": "geneve", "image": "none"}],
        });
        api::apply(&pods, &object);
        let path = format!("{pods}/gw-{}", pod.name);
        api::patch(
            &format!("{path}/status"),
            &json!({"status": {"phase": "Running", "podIP": address}}),
        );
        api::patch(
            &path,
            &json!({"metadata": {"labels": {format!("{GROUP}/active"): "true"}}}),
        );
        api::apply(
            &format!("{LIQO}/namespaces/{namespace}/internalfabrics"),
            &json!({
                "apiVersion": format!("{GROUP}/v1beta1"), "kind": "InternalFabric", "metadata": {"name": name},
                "spec": {
                    "gatewayIP": address, "mtu": 1340, "remoteCIDRs": [peer.cidr()],
                    "interface": {"node": {"name": peer.link()}, "gateway": {"ip": peer.inner_address()}},
                },
            }),
        );
        let role = Role::Gateway {
            name: name.to_owned(),
            namespace,
        };
        let program = self.release.start(&pod, &node_name, role);
        self.gateways.insert(
            name,
            Gateway {
                peer,
                node,
                pod,
                program,
            },
        );
    }

    /// Gives a peer's tunnels the ids after `base`, making them if need be.
    pub fn number_tunnels(&self, peer: Peer, base: u8) {
        let (name, namespace) = (peer.name, peer.namespace());
        for number in 1..=NODES {
            let node = format!("n{number}");
            let labels = json!({
                format!("{GROUP}/internal-node-name"): node, format!("{GROUP}/internal-fabric-name"): name,
            });
            api::apply(
                &format!("{LIQO}/namespaces/{namespace}/genevetunnels"),
                &json!({
                    "apiVersion": format!("{GROUP}/v1beta1"), "kind": "GeneveTunnel",
                    "metadata": {"name": format!("{name}-{node}"), "labels": labels},
                    "spec": {
                        "id": base + number, "internalNodeRef": {"name": node},
                        "internalFabricRef": {"name": name, "namespace": namespace},
                    },
                }),
            );
        }
    }

    /// Keeps Liqo going until `check` passes.
    #[track_caller]
    pub fn until<T>(&mut self, check: impl Fn(&Self) -> Result<T>) -> T {
        eventually_within(SLOW, || {
            let gateways = self
                .gateways
                .values_mut()
                .map(|gateway| &mut gateway.program);
            self.fabrics
                .values_mut()
                .chain(gateways)
                .for_each(Program::turn);
            self.route();
            check(self).inspect_err(|_| sleep(PAUSE))
        })
    }

    /// As in Liqo, each end routes the other's inner address, and nodes do so by a rule and table.
    fn route(&mut self) {
        let mut wanted = Vec::new();
        for Gateway { peer, pod, .. } in self.gateways.values() {
            let (link, via, cidr, table) =
                (peer.link(), peer.inner_address(), peer.cidr(), peer.number);
            for (number, machine) in (1..).zip(&self.machines) {
                let commands = format!(
                    "route replace {via} dev {link} table {table}; route replace {cidr} via {via} dev {link} onlink table {table}
                     rule add to {via} table {table}; rule add to {cidr} table {table}
                     ntable change name arp_cache dev {link} {FORGETFUL}"
                );
                wanted.push((&**machine, link.clone(), commands));
                let back = gateway_link(number);
                wanted.push((
                    pod,
                    back.clone(),
                    format!("route replace {} dev {back}", inner_address(number)),
                ));
            }
        }
        for (host, link, commands) in wanted {
            let Ok(index) = host.enter(|| if_nametoindex(link.as_str())) else {
                continue;
            };
            let key = (host.name.clone(), link);
            // This fails while the link is still down, and is then tried again.
            if self.routed.get(&key) != Some(&index)
                && host
                    .try_run(
                        &["ip", "-batch", "-"],
                        &(commands.replace(';', "\n") + "\n"),
                    )
                    .success()
            {
                self.routed.insert(key, index);
            }
        }
    }
}

fn kubeconfig(cluster: Value, user: Value) -> String {
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": cluster}], "users": [{"name": "lab", "user": user}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    });
    config.to_string()
}
