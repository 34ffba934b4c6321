//! The agent's work, its endpoints and commands, and the verbs that name no pod, on one node.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::ensure;
use berth_integration::SLOW;
use berth_tests::files::{self, RECORDS};
use berth_tests::{
    Agent, Call, Families, Node, REMOTE, Runtime, Sandbox, agent, eventually_within, tcp,
};
use serde_json::{Value, json};

use crate::Size;
use crate::agent::{REST, idle_percent, metric, outage, processor_time, resident_mib};
use crate::contender::time;
use crate::lane::unique_name;
use crate::latency::time_until;
use crate::report::{median, milliseconds, timed};
use crate::wide::PORT;

/// Labelled figures, the same ones on any node.
#[derive(Default)]
pub struct Figures(pub Vec<(String, f64)>);

pub fn measure(node: &Node, size: &Size) -> Figures {
    let mut figures = Figures::default();
    figures.verbs(size);
    figures.command("install", "", size);

    let pods = files::names(RECORDS).len() as f64;
    let (agent, start) = timed(|| {
        let agent = Agent::start();
        eventually_within(SLOW, || {
            agent.answers("/readyz", 200)?;
            ensure!(metric(&agent, "berth_pods ") == pods);
            Ok(())
        });
        agent
    });
    figures.note("run: until ready, ms", start);
    sleep(REST);
    figures.note("Idle, % of one core", idle_percent(&agent, size));
    figures.note("Idle RSS, MiB", resident_mib(&agent));
    for path in ["/healthz", "/readyz", "/status", "/metrics"] {
        figures.repeat(&format!("GET {path}, ms"), size.rounds, || {
            timed(|| agent.answers(path, 200).expect("an answer")).1
        });
    }
    figures.command("status", "ready", size);
    figures.command("wait", "", size);
    figures.command("wait --target pod", ".", size);
    figures.repeat(
        "iptables-save, which the next two run, ms",
        size.slow_rounds,
        || timed(|| node.run("iptables-save")).1,
    );
    figures.command("doctor", "", size);
    figures.command("reset --cni weave", "weave", size);
    figures.agent_at_work(node, &agent, size);
    agent.stop();
    figures
}

impl Figures {
    fn note(&mut self, label: &str, figure: f64) {
        self.0.push((label.to_owned(), figure));
    }

    fn repeat(&mut self, label: &str, rounds: usize, mut sample: impl FnMut() -> f64) {
        self.note(label, median((0..rounds).map(|_| sample()).collect()));
    }

    fn command(&mut self, line: &str, says: &str, size: &Size) {
        let words = Vec::from_iter(line.split(' '));
        self.repeat(&format!("berth-agent {line}, ms"), size.slow_rounds, || {
            let (output, elapsed) = timed(|| agent::command(&words).output().expect("running"));
            let stdout = String::from_utf8_lossy(&output.stdout);
            // doctor has findings on any stand-in, and then exits with 1.
            let ran = output.status.success() || (line == "doctor" && output.stderr.is_empty());
            assert!(ran && stdout.contains(says), "{line}: {output:?}");
            elapsed
        });
    }

    fn verbs(&mut self, size: &Size) {
        let attachment = |name: String| {
            let text = files::read(format!("{RECORDS}/{name}"));
            let stored: Value = serde_json::from_str(&text).expect("a record");
            json!({"containerID": stored["record"]["container"], "ifname": "eth0"})
        };
        let valid: Vec<_> = files::names(RECORDS).into_iter().map(attachment).collect();
        let network = Runtime::default().chain().expect("the chain")["name"].take();
        let conf = json!({"cniVersion": "1.1.0", "name": network, "type": "berth"});
        for verb in ["VERSION", "STATUS", "GC"] {
            let mut call = Call::new(verb, conf.clone());
            if verb == "GC" {
                call = call.set("cni.dev/valid-attachments", valid.clone());
            }
            self.repeat(&format!("{verb}, ms"), size.rounds, || time([call.clone()]));
        }
        assert_eq!(files::names(RECORDS).len(), valid.len());
    }

    fn agent_at_work(&mut self, node: &Node, agent: &Agent, size: &Size) {
        let start = || -> Sandbox {
            let spec = node.pod(&unique_name()).families(Families::Dual);
            Runtime::default().run(spec.address("10.244.0.12").ports([tcp(PORT)]))
        };
        let pause = Duration::from_millis(700);
        self.repeat(
            "A pod's start and stop: the agent's CPU, ms",
            size.slow_rounds + 2,
            || {
                let before = processor_time(agent);
                let pod = start();
                sleep(pause);
                pod.stop();
                sleep(pause);
                milliseconds(processor_time(agent) - before)
            },
        );

        let pod = start();
        self.repeat(
            "A pod's deleted route is back, ms",
            size.slow_rounds + 2,
            || {
                sleep(pause);
                pod.ip("route del 10.71.0.0/16");
                let routes = || pod.enter(|| files::read("/proc/thread-self/net/route"));
                time_until(Instant::now(), || routes().contains("0000470A"))
            },
        );
        assert_eq!(pod.route_to(REMOTE)["dst"], "10.71.0.0/16");
        self.repeat(
            "Outage after berth's table is deleted, ms",
            size.slow_rounds,
            || outage(node, &pod, PORT, "delete table inet berth")[0],
        );
        pod.stop();
    }
}
