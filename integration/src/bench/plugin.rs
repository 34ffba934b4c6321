//! ADD, CHECK and DEL. Each contender has a node of its own, they take turns, and packets check
//! the work of every call.

use std::fs;
use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::Duration;

use berth_tests::{CLIENT, NODE, Node, Pod, Proto, Wiring, mapping};

use crate::contender::{Contender, peak_memory, time};
use crate::report::{Report, median};
use crate::{Case, Size, forget_records};

const PORT: u16 = 8000;
/// Keeps one call's deferred work in the kernel off the next call's bill.
const SETTLE: Duration = Duration::from_millis(30);

/// A verb, and berth's target lead for it.
type Row = (&'static str, Option<f64>);

fn rows(add: f64, check: f64, del: f64) -> Vec<Row> {
    vec![
        ("ADD", Some(add)),
        ("CHECK", Some(check)),
        ("DEL", Some(del)),
    ]
}

fn add_only(target: f64) -> Vec<Row> {
    vec![("ADD", Some(target)), ("DEL", None)]
}

pub fn measure(case: Case, size: &Size, report: &mut Report) {
    let (label, rows) = match case {
        Case::None => ("No mappings".to_owned(), add_only(2.5)),
        Case::Tcp => ("1 TCP".to_owned(), rows(15.0, 8.0, 2.0)),
        Case::Udp => ("1 UDP".to_owned(), add_only(15.0)),
        Case::Many => (format!("{} mappings", size.mappings), rows(12.0, 12.0, 1.5)),
        Case::Pods => (format!("{} pods present", size.pods), rows(15.0, 8.0, 2.0)),
        Case::Foreign => (
            format!("{} foreign nat rules", size.foreign_rules),
            rows(20.0, 8.0, 6.0),
        ),
        Case::Burst => {
            let rows = vec![("ADD", Some(20.0)), ("DEL", Some(20.0))];
            (format!("{} at once, in all", size.burst), rows)
        }
        Case::Flows => (format!("1 UDP, {} flows", size.flows), add_only(10.0)),
        Case::Memory => return memory(size, report),
        Case::Gate | Case::Source | Case::Agent | Case::Fabric | Case::Doctor => return,
    };
    let lanes = Lane::for_each_contender(case, size);
    let slow = matches!(case, Case::Many | Case::Burst | Case::Flows);
    let mut samples = vec![[const { Vec::new() }; 4]; rows.len()];
    for round in 0..if slow { size.slow_rounds } else { size.rounds } {
        for turn in (round..round + lanes.len()).map(|turn| turn % lanes.len()) {
            for ((verb, _), samples) in rows.iter().zip(&mut samples) {
                samples[turn].push(lanes[turn].take(verb));
            }
        }
    }
    for ((verb, target), samples) in rows.into_iter().zip(samples) {
        report.comparison(&format!("{label}: {verb}"), samples.map(median), target);
    }
    lanes[0].node.run("conntrack --flush");
    forget_records();
}

fn memory(size: &Size, report: &mut Report) {
    for lane in Lane::for_each_contender(Case::Memory, size) {
        let name = lane.contender.name;
        let call = lane.contender.call("ADD", &lane.pods[0]);
        let peak = lane.node.enter(|| peak_memory(&call));
        let most = (name == "berth").then_some(4.0);
        report.limit(&format!("Peak RSS of an ADD: {name}"), peak, "MiB", most);
    }
    for (name, contender) in ["berth", "portmap"].into_iter().zip(Contender::ALL) {
        let bytes = fs::metadata(contender.program())
            .expect("a plugin's size")
            .len();
        report.limit(
            &format!("Binary: {name}"),
            bytes as f64 / f64::from(1 << 20),
            "MiB",
            None,
        );
    }
    forget_records();
}

/// A contender, its node, and the pods that it is timed on.
struct Lane {
    contender: Contender,
    node: Arc<Node>,
    pods: Vec<Pod>,
    /// A mapping of the first pod.
    probe: Option<(Proto, u16)>,
}

/// Namespaces stay until the end, as removing them keeps the kernel busy for a while.
fn unique_name() -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    format!("n{}", COUNT.fetch_add(1, Ordering::Relaxed))
}

/// Routed pods with one mapping each.
fn crowd(node: &Node, count: u16) -> Vec<Pod> {
    let wire = |number| {
        let spec = node.pod(&unique_name()).wiring(Wiring::Calico);
        let spec = spec.address(&format!("10.244.9.{number}"));
        spec.ports([berth_tests::tcp(20_000 + number)]).wire()
    };
    (1..=count).map(wire).collect()
}

impl Lane {
    fn for_each_contender(case: Case, size: &Size) -> [Self; 4] {
        let boot = || Arc::new(Node::another(&unique_name()));
        // All namespaces share one conntrack hash, so a node each would multiply its load.
        let shared = (case == Case::Flows).then(boot);
        let lanes = Contender::ALL.map(|contender| {
            let node = shared.clone().unwrap_or_else(boot);
            node.enter(|| Self::prepare(contender, &node, case, size))
        });
        if let Some(node) = shared {
            add_flows(&node, size.flows);
        }
        lanes
    }

    fn prepare(contender: Contender, node: &Arc<Node>, case: Case, size: &Size) -> Self {
        let (proto, count) = match case {
            Case::None => (Proto::Tcp, 0),
            Case::Udp | Case::Flows => (Proto::Udp, 1),
            Case::Many => (Proto::Tcp, size.mappings),
            _ => (Proto::Tcp, 1),
        };
        let name = unique_name();
        let ports = (PORT..PORT + count).map(|port| mapping(proto.name(), "", port));
        let spec = node.pod(&name).network(&node.name);
        let mut pods = vec![spec.ports(ports).wire()];
        // The first ADD on a node makes the shared chains.
        for verb in ["ADD", "DEL"] {
            contender.call(verb, &pods[0]).ok();
        }
        match case {
            Case::Burst => pods.extend(crowd(node, size.burst - 1)),
            Case::Pods => {
                for pod in crowd(node, size.pods) {
                    contender.call("ADD", &pod).ok();
                }
            }
            Case::Foreign => {
                let restore = format!("iptables-{}-restore --noflush", contender.iptables);
                node.feed(&restore, &service_rules(size.foreign_rules / 8));
            }
            _ => {}
        }
        Self {
            contender,
            node: Arc::clone(node),
            pods,
            probe: (count > 0).then(|| (proto, PORT + count - 1)),
        }
    }

    fn take(&self, verb: &str) -> f64 {
        let calls = self.pods.iter().map(|pod| self.contender.call(verb, pod));
        sleep(SETTLE);
        let elapsed = self.node.enter(|| time(calls));
        match self.probe {
            Some((proto, port)) if verb == "DEL" => self.node.expect_nobody(proto, NODE, port),
            Some((proto, port)) => {
                let source = self
                    .node
                    .client
                    .expect_over(&self.pods[0], proto, NODE, port);
                assert_eq!(source, CLIENT);
            }
            None => {}
        }
        elapsed
    }
}

/// kube-proxy's nat rules for this many Services of two endpoints: eight each.
pub fn service_rules(services: usize) -> String {
    let mut chains = String::from("*nat\n:KUBE-SERVICES - [0:0]\n:KUBE-MARK-MASQ - [0:0]\n");
    let mut rules = String::from(
        "-A PREROUTING -j KUBE-SERVICES\n-A OUTPUT -j KUBE-SERVICES\n\
         -A KUBE-MARK-MASQ -j MARK --or-mark 0x4000\n",
    );
    for number in 0..services {
        let (service, host) = (
            format!("KUBE-SVC-{number}"),
            format!("{}.{}", number / 256, number % 256),
        );
        let address =
            format!("-d 10.96.{host} -p tcp --dport 443 -m comment --comment app/s{number}");
        chains += &format!(":{service} - [0:0]\n");
        rules += &format!("-A KUBE-SERVICES {address} -j {service}\n");
        rules += &format!("-A {service} ! -s 10.244.0.0/16 {address} -j KUBE-MARK-MASQ\n");
        for (network, chance) in [
            (100, "-m statistic --mode random --probability 0.5"),
            (101, ""),
        ] {
            let (endpoint, pod) = (
                format!("KUBE-SEP-{number}-{network}"),
                format!("10.{network}.{host}"),
            );
            chains += &format!(":{endpoint} - [0:0]\n");
            rules += &format!("-A {service} {chance} -j {endpoint}\n");
            rules += &format!("-A {endpoint} -s {pod} -j KUBE-MARK-MASQ\n");
            rules += &format!("-A {endpoint} -p tcp -j DNAT --to-destination {pod}:8443\n");
        }
    }
    chains + &rules + "COMMIT\n"
}

/// Fills conntrack with UDP flows from the node to its client.
fn add_flows(node: &Node, count: usize) {
    node.sysctl("netfilter/nf_conntrack_udp_timeout", "900");
    node.expect_nobody(Proto::Tcp, CLIENT, PORT);
    node.enter(|| {
        for source_port in (30_000..).take(count / 10_000) {
            let socket = UdpSocket::bind((NODE, source_port)).expect("binding a socket");
            for port in 10_000..20_000 {
                socket.send_to(b"?", (CLIENT, port)).expect("sending");
            }
        }
    });
    let made: usize = node
        .run("conntrack --count")
        .trim()
        .parse()
        .expect("a count");
    assert!(
        made >= count,
        "conntrack holds only {made} of {count} flows"
    );
}
