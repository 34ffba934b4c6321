//! How soon the gate and the agent act on a change in the kernel.

use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::ensure;
use berth_tests::files::{self, STATE_DIR};
use berth_tests::poll::PATIENCE;
use berth_tests::{Agent, Cluster, StandIn, Step, TARGET, TARGET_PORT, agent, eventually, tcp};
use serde_json::{Value, json};

use crate::report::{Report, milliseconds};
use crate::{Size, forget_records};

/// Long enough for a program to start, or to finish with the last event, and go to sleep.
const QUIET: Duration = Duration::from_millis(300);

/// An `ip` that is already running, so that its start is not part of a figure.
struct Ip(Child);

impl Ip {
    fn start() -> Self {
        let mut command = Command::new("ip");
        command.args(["-batch", "-"]).stdin(Stdio::piped());
        Self(command.spawn().expect("starting ip"))
    }

    fn send(&mut self, line: &str) {
        let stdin = self.0.stdin.as_mut().expect("ip's stdin");
        stdin
            .write_all(format!("{line}\n").as_bytes())
            .expect("writing to ip");
    }
}

pub fn gate(node: &Cluster, flannel: &mut StandIn, size: &Size, report: &mut Report) {
    let spec = node.pod("held").ports([tcp(8000)]);
    let pod = spec.key("primary", "flannel").wire();
    let release = |signal: &mut dyn FnMut()| {
        let mut add = pod.call("ADD").spawn();
        sleep(QUIET);
        assert!(add.is_running(), "the gate was open: {}", add.log());
        let signalled = Instant::now();
        signal();
        let outcome = add.wait();
        let elapsed = milliseconds(signalled.elapsed());
        outcome.ok();
        pod.delete();
        elapsed
    };

    let by_file = (0..size.rounds).map(|_| {
        // It is absent in the first round.
        let _ = std::fs::remove_file("/run/flannel/subnet.env");
        release(&mut || flannel.take(Step::SubnetEnv))
    });
    report.latency(
        "Held ADD ends after subnet.env appears",
        by_file.collect(),
        10.0,
    );

    let (mut ip, address) = (Ip::start(), flannel.source());
    let by_address = (0..size.rounds).map(|_| {
        node.ip("addr flush dev flannel.1");
        release(&mut || ip.send(&format!("addr add {address}/32 dev flannel.1")))
    });
    report.latency(
        "Held ADD ends after the tunnel gets its address",
        by_address.collect(),
        10.0,
    );
    pod.unplug();
    forget_records();
}

pub fn source(node: &Cluster, size: &Size, report: &mut Report) {
    let target = json!({"name": "peer", "address": TARGET, "probe": format!("tcp:{TARGET_PORT}")});
    agent::configure(&json!({"mode": "observe", "targets": [target]}));
    let route = "10.244.1.0/24 via 10.244.1.0 dev flannel.1 onlink";
    let mut ip = Ip::start();
    let samples = (0..size.rounds).map(|_| {
        node.ip(&format!("route del {route}"));
        forget_records();
        let agent = Agent::start();
        eventually(|| {
            let path = agent.status()?["paths"][0].clone();
            ensure!(
                path["ready"] == false && path["source"] == Value::Null,
                "{path}"
            );
            Ok(())
        });
        sleep(QUIET);
        let routed = Instant::now();
        ip.send(&format!("route add {route}"));
        time_until(routed, || {
            files::read(format!("{STATE_DIR}/sources.json")).contains("\"10.244.0.0\"")
        })
    });
    report.latency(
        "Source published after its route appears",
        samples.collect(),
        50.0,
    );
    forget_records();
}

/// The ms from `start` until `done` holds, looking every half millisecond.
pub fn time_until(start: Instant, mut done: impl FnMut() -> bool) -> f64 {
    while !done() {
        assert!(
            start.elapsed() < PATIENCE,
            "still waiting after {PATIENCE:?}"
        );
        sleep(Duration::from_micros(500));
    }
    milliseconds(start.elapsed())
}
