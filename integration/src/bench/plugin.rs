//! ADD, CHECK and DEL beside portmap, one kind of load at a time. Each contender has its own node.

use std::fs;
use std::sync::Arc;

use berth_tests::{Node, Pod, Proto, Wiring, mapping};

use crate::contender::{Contender, peak_memory};
use crate::lane::{Lane, race, unique_name};
use crate::load::{add_flows, service_rules};
use crate::report::Report;
use crate::{Case, Size, forget_records};

const PORT: u16 = 8000;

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
        _ => return,
    };
    let lanes = lanes(case, size);
    let slow = matches!(case, Case::Many | Case::Burst | Case::Flows);
    let verbs: Vec<_> = rows.iter().map(|(verb, _)| *verb).collect();
    let rounds = if slow { size.slow_rounds } else { size.rounds };
    for ((verb, target), medians) in rows.into_iter().zip(race(&lanes, &verbs, rounds)) {
        report.comparison(&format!("{label}: {verb}"), &medians, target);
    }
    lanes[0].node.run("conntrack --flush");
    forget_records();
}

fn memory(size: &Size, report: &mut Report) {
    for lane in lanes(Case::Memory, size) {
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

/// Routed pods with one mapping each.
fn crowd(node: &Node, count: u16) -> impl Iterator<Item = Pod> {
    (1..=count).map(|number| {
        let spec = node.pod(&unique_name()).wiring(Wiring::Calico);
        let spec = spec.address(&format!("10.244.9.{number}"));
        spec.ports([berth_tests::tcp(20_000 + number)]).wire()
    })
}

fn lanes(case: Case, size: &Size) -> [Lane; 4] {
    let boot = || Arc::new(Node::another(&unique_name()));
    // All namespaces share one conntrack hash, so a node each would multiply its load.
    let shared = (case == Case::Flows).then(boot);
    let lanes = Contender::ALL.map(|contender| {
        let node = shared.clone().unwrap_or_else(boot);
        node.enter(|| prepare(contender, &node, case, size))
    });
    if let Some(node) = shared {
        add_flows(&node, size.flows);
    }
    lanes
}

fn prepare(contender: Contender, node: &Arc<Node>, case: Case, size: &Size) -> Lane {
    let (proto, count) = match case {
        Case::None => (Proto::Tcp, 0),
        Case::Udp | Case::Flows => (Proto::Udp, 1),
        Case::Many => (Proto::Tcp, size.mappings),
        _ => (Proto::Tcp, 1),
    };
    let ports = (PORT..PORT + count).map(|port| mapping(proto.name(), "", port));
    let spec = node.pod(&unique_name()).network(&node.name);
    let lane = Lane {
        contender,
        node: Arc::clone(node),
        pods: vec![spec.ports(ports).wire().into()],
        probe: (count > 0).then(|| (proto, PORT + count - 1)),
    };
    let mut lane = lane.warmed();
    match case {
        Case::Burst => lane.pods.extend(crowd(node, size.burst - 1).map(Arc::new)),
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
    lane
}
