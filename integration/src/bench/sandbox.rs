//! A pod's whole sandbox, started and stopped by containerd, with each contender in the chain.

use std::thread::sleep;

use berth_integration::primary::SCRIPTS;
use berth_integration::{Containerd, Lan, Machine, Primary, Release, Replayed, SLOW, Workload};
use berth_tests::files::{self, BIN_DIR, CONF_DIR};
use berth_tests::{Kind, cni, eventually_within};
use serde_json::Value;

use crate::Size;
use crate::contender::Contender;
use crate::lane::{SETTLE, take_turns, unique_name};
use crate::report::{Report, timed};

const PORT: u16 = 8080;

pub fn measure(size: &Size, report: &mut Report) {
    let lan = Lan::create();
    let nodes: Vec<_> = (1..)
        .zip(Contender::ALL)
        .map(|(number, contender)| boot(lan.machine(number), contender))
        .collect();
    let medians = take_turns(&nodes, size.rounds, |(machine, runtime)| {
        let workload = Workload::named(&unique_name()).host_port(PORT);
        sleep(SETTLE);
        let (id, start) = timed(|| runtime.run_sandbox(&workload).expect("a sandbox"));
        // Only the pod's own kernel refuses: the node would accept.
        let mapped = lan.ask(berth_tests::Proto::Tcp, machine.address(), PORT);
        assert!(mapped.is_err(), "the port is not mapped");
        sleep(SETTLE);
        let ((), stop) = timed(|| runtime.remove(&id).expect("removing a sandbox"));
        lan.expect(machine, machine.address(), PORT);
        vec![start, stop]
    });
    for (what, medians) in ["start", "stop and removal"].into_iter().zip(medians) {
        report.comparison(
            &format!("A sandbox through containerd: {what}"),
            &medians,
            None,
        );
    }
    drop(nodes);
    lan.destroy();
}

fn boot(machine: Machine, contender: Contender) -> (Machine, Containerd) {
    Replayed {
        kind: Kind::Flannel,
        machines: 1,
    }
    .start(&machine);
    contender.link_tools(&machine.file(SCRIPTS));
    let path = machine.file(CONF_DIR).join("10-flannel.conflist");
    let mut conflist: Value = serde_json::from_str(&files::read(&path)).expect("a conflist");
    let entry = &mut conflist["plugins"][1];
    match contender.backend {
        Some(backend) => entry["backend"] = backend.into(),
        None => {
            std::fs::copy(cni::PLUGIN, machine.file(BIN_DIR).join("berth")).expect("copying berth");
            entry["type"] = "berth".into();
            entry["primary"] = "flannel".into();
        }
    }
    files::write(path, conflist.to_string());
    machine.serve(machine.address(), PORT);

    let runtime = Containerd::start(&machine, Release::V2);
    let first = Workload::named("first").host_port(PORT);
    let id = eventually_within(SLOW, || runtime.run_sandbox(&first));
    runtime.remove(&id).expect("removing a sandbox");
    (machine, runtime)
}
