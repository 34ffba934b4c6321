//! One node with everything on, first nearly empty and then at ten times the usual size.

use std::net::Ipv4Addr;
use std::sync::Arc;

use berth_tests::{
    Families, Kind, LOCALHOST, NODE, NODE_B, NODE6, Node, Pod, PodSpec, Proto, Runtime, Site,
    StandIn, Step, Wiring, agent, files, in_parallel, mapping, tcp, udp,
};
use serde_json::{Value, json};

use crate::contender::Contender;
use crate::lane::{Lane, race, unique_name};
use crate::report::Report;
use crate::{Size, commands, load};

const VERBS: [&str; 3] = ["ADD", "CHECK", "DEL"];
const SCALE: u16 = 10;
const FEW_PODS: u16 = 10;
pub const PORT: u16 = 8000;
/// Beside [`PORT`], in both families: what a media server or a game might ask for.
const UDP_PORTS: u16 = 8;

/// A pod of each shape that is timed.
struct Subjects {
    node: Arc<Node>,
    plain: Arc<Pod>,
    datagrams: Arc<Pod>,
    everything: Arc<Pod>,
}

pub fn measure(size: &Size, report: &mut Report) {
    let (full, empty) = (
        Subjects::on(Node::boot()),
        Subjects::on(Node::another("empty")),
    );
    let node = &*full.node;
    let own = Contender::ALL.map(|contender| {
        Subjects::on(Node::another(&unique_name()))
            .everything(contender)
            .warmed()
    });
    compare("Everything on", race(&own, &VERBS, size.rounds), report);

    StandIn::new(Kind::CalicoVxlan, node, Site::new(0, NODE), Vec::new()).take(Step::Files);
    let target = json!({"name": "pod", "address": full.plain.address(), "probe": "tcp:80"});
    agent::configure(&json!({"routes": routes(), "targets": [target]}));
    agent::run(&["install"]).text();
    fill(node, 0..FEW_PODS);
    let small = commands::measure(node, size);

    let pods = size.pods * SCALE;
    fill(node, FEW_PODS..pods);
    flatness(
        &format!("{pods} pods"),
        [&empty, &full],
        size.rounds,
        Some(1.5),
        report,
    );

    let scale = usize::from(SCALE);
    node.iptables(&load::service_rules(size.foreign_rules * scale / 8));
    load::add_routes(node, size.routes * scale);
    flatness("+rules, routes", [&empty, &full], size.rounds, None, report);

    let room = files::read("/proc/sys/net/netfilter/nf_conntrack_max");
    let room: usize = room.trim().parse().expect("conntrack's size");
    let flows = (size.flows * scale).min(room - 2_000);
    load::add_flows(node, flows);
    println!(
        "\nThe large node has {pods} pods, {} foreign rules, {} routes and {flows} flows of {room}.",
        size.foreign_rules * scale,
        size.routes * scale
    );
    // The legacy backend would not see those rules.
    let contenders = &Contender::ALL[..3];
    let plain: Vec<_> = contenders
        .iter()
        .map(|each| full.plain(*each).warmed())
        .collect();
    let everything: Vec<_> = contenders
        .iter()
        .map(|each| full.everything(*each))
        .collect();
    compare(
        "Large node, 1 TCP",
        race(&plain, &VERBS, size.slow_rounds + 2),
        report,
    );
    // portmap lists every flow for each UDP port, which leaves time for one round.
    compare(
        "Large node, everything on",
        race(&everything, &VERBS, 1),
        report,
    );

    let large = commands::measure(node, size);
    for ((label, small), (_, large)) in small.0.into_iter().zip(large.0) {
        report.growth(["small node", "large node"], &label, [small, large], None);
    }
}

fn compare(label: &str, medians: Vec<Vec<f64>>, report: &mut Report) {
    for (verb, medians) in VERBS.into_iter().zip(medians) {
        let target = (verb == "ADD").then_some(10.0);
        report.comparison(&format!("{label}: {verb}"), &medians, target);
    }
}

/// berth on an empty node and on a loaded one, taking turns.
fn flatness(
    load: &str,
    nodes: [&Subjects; 2],
    rounds: usize,
    most: Option<f64>,
    report: &mut Report,
) {
    let berth = Contender::ALL[0];
    for (shape, lanes) in [
        ("1 TCP", nodes.map(|node| node.plain(berth))),
        (
            "1 UDP, dual stack",
            nodes.map(|node| node.lane(berth, &node.datagrams, Proto::Udp)),
        ),
        ("Everything on", nodes.map(|node| node.everything(berth))),
    ] {
        for (verb, medians) in VERBS.into_iter().zip(race(&lanes, &VERBS, 2 * rounds)) {
            let (label, most) = (
                format!("{shape}: {verb}, ms"),
                most.filter(|_| verb != "CHECK"),
            );
            report.growth(["empty node", load], &label, [medians[0], medians[1]], most);
        }
    }
}

fn routes() -> Value {
    json!([{"dst": "10.71.0.0/16", "mtu": 1340}, {"dst": "172.20.0.0/14"}, {"dst": "fd00:71::/48"}])
}

impl Subjects {
    fn on(node: Node) -> Self {
        node.ip("link add vxlan.calico up type vxlan id 4096 dstport 4789
                 addr add 10.244.0.0/32 dev vxlan.calico
                 route add blackhole 10.244.0.0/26 proto 80");
        let spec = |address| {
            let spec = node.pod(&unique_name()).network(&node.name);
            spec.wiring(Wiring::Calico).address(address)
        };
        let narrow = [
            ("tcp", NODE_B),
            ("udp", NODE_B),
            ("tcp", LOCALHOST),
            ("tcp", NODE6),
        ];
        let everything = spec("10.244.0.11")
            .families(Families::Dual)
            .ports([PORT, PORT + 443].map(tcp))
            .ports((PORT..PORT + UDP_PORTS).map(udp))
            .ports(narrow.map(|(protocol, address)| mapping(protocol, address, PORT + 100)))
            .key("primary", "calico")
            .key("waitFor", json!(["vxlan.calico"]))
            .key("routes", routes());
        Self {
            plain: spec("10.244.0.10").ports([tcp(PORT)]).wire().into(),
            datagrams: spec("10.244.0.13")
                .families(Families::Dual)
                .ports([udp(PORT)])
                .wire()
                .into(),
            everything: everything.wire().into(),
            node: node.into(),
        }
    }

    fn plain(&self, contender: Contender) -> Lane {
        self.lane(contender, &self.plain, Proto::Tcp)
    }

    fn everything(&self, contender: Contender) -> Lane {
        self.lane(contender, &self.everything, Proto::Udp)
    }

    fn lane(&self, contender: Contender, pod: &Arc<Pod>, proto: Proto) -> Lane {
        Lane {
            contender,
            node: Arc::clone(&self.node),
            pods: vec![Arc::clone(pod)],
            probe: Some((proto, PORT)),
        }
    }
}

/// A dual-stack pod with one to three hostPorts of either protocol, half of them on one address.
fn resident(node: &Node, number: u16) -> PodSpec {
    let mut random = fastrand::Rng::with_seed(number.into());
    let address = Ipv4Addr::from_bits(Ipv4Addr::new(10, 244, 1, 0).to_bits() + u32::from(number));
    let first = 20_000 + 3 * number;
    let ports = (first..first + random.u16(1..=3)).map(|port| {
        let protocol = Proto::BOTH[random.usize(..2)].name();
        mapping(
            protocol,
            ["", "", "", NODE, LOCALHOST, NODE6][random.usize(..6)],
            port,
        )
    });
    let spec = node.pod(&unique_name()).families(Families::Dual);
    spec.address(&address.to_string()).ports(ports)
}

fn fill(node: &Node, numbers: std::ops::Range<u16>) {
    in_parallel(0..2, |half| {
        for number in numbers.clone().skip(half).step_by(2) {
            Runtime::default()
                .run(resident(node, number))
                .stop_serving();
        }
    });
}
