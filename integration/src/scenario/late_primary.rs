//! Two machines under containerd. `n1` is up and holds a gateway pod; `n2` reboots, and its
//! primary, a stand-in, comes up late.

use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::ensure;
use berth_tests::{Kind, eventually_within};

use super::{HOST_PORT, Timeline, look_up_source, true_source};
use crate::SLOW;
use crate::berth::{Berth, REMOTE_NETWORK, TARGET, routing_and_watching};
use crate::containerd::{Containerd, Release};
use crate::load::Endpoint;
use crate::machine::{Lan, Machine};
use crate::primary::{Primary, Replayed};
use crate::recorder::Recording;
use crate::workload::Workload;

const LATENESS: Duration = Duration::from_secs(1);

/// A boot in which a program needs its source address toward the gateway.
pub struct SourceRace {
    pub timeline: Timeline,
    pub told: String,
    /// The source that the gateway sees in the end.
    pub truth: String,
}

/// A boot in which a pod is started before the primary.
pub struct PodRace {
    pub timeline: Timeline,
    pub early: bool,
    /// Whether the pod's first packet to the gateway was answered.
    pub reached: bool,
    /// Its route to [`REMOTE_NETWORK`].
    pub route: Option<String>,
}

pub struct LatePrimary {
    peer: Machine,
    node: Machine,
    primary: Replayed,
    release: Release,
    gateway: String,
    with_berth: bool,
}

impl LatePrimary {
    /// Takes both machines, numbered 1 and 2, through a first boot that goes well.
    pub fn prepare(lan: &Lan, kind: Kind, release: Release) -> Self {
        let (peer, node, primary) = (
            lan.machine(1),
            lan.machine(2),
            Replayed { kind, machines: 2 },
        );
        let [runtime, _] = [&peer, &node].map(|machine| {
            primary.start(machine);
            Containerd::start(machine, release)
        });
        let gateway = runtime.run_patiently(&Workload::named(TARGET)).address;
        Self {
            peer,
            node,
            primary,
            release,
            gateway,
            with_berth: false,
        }
    }

    pub fn install_berth(&mut self) {
        Berth(&self.node).start(&routing_and_watching(&self.gateway));
        Berth(&self.node).wait();
        self.with_berth = true;
    }

    pub fn race_for_source(&mut self) -> SourceRace {
        let timeline = self.reboot();
        let (node, gateway) = (&self.node, self.gateway.as_str());
        let (recording, (told, truth)) = Recording::of(self.primary.kind, node, gateway, || {
            let told = if self.with_berth {
                timeline.note(format!(
                    "a program runs `berth-agent wait --target {TARGET}`, which blocks"
                ));
                self.before_the_primary(
                    || true,
                    || {
                        let source = Berth(node).wait_for_source();
                        timeline.note(format!(
                            "berth has proven the path, and prints its source: {source}"
                        ));
                        source
                    },
                )
            } else {
                let source = look_up_source(node, gateway);
                timeline.note(format!(
                    "a program asks the kernel for its source toward {gateway}: {source}"
                ));
                self.before_the_primary(|| true, || source)
            };
            (told, true_source(node, gateway))
        });
        timeline.include(&recording);
        timeline.note(format!("the gateway pod on n1 sees n2 as {truth}"));
        SourceRace {
            timeline,
            told,
            truth,
        }
    }

    pub fn race_for_pod(&mut self) -> PodRace {
        let timeline = self.reboot();
        let node = &self.node;
        let workload = Workload::named("web")
            .host_port(HOST_PORT)
            .calling(&self.gateway);
        let runtime = Containerd::start(node, self.release);
        let has_met_its_fate = || Berth(node).is_holding() || workload.report(node).is_ok();
        let (recording, pod) = Recording::of(self.primary.kind, node, &self.gateway, || {
            timeline.note("containerd is asked for the pod `web`");
            self.before_the_primary(has_met_its_fate, || {
                thread::scope(|scope| {
                    let pod = scope.spawn(|| runtime.run_patiently(&workload));
                    note_holds(node, &timeline, || pod.is_finished());
                    pod.join().expect("starting the pod")
                })
            })
        });
        timeline.include(&recording);

        let report = eventually_within(SLOW, || workload.report(node));
        let reached = report.reached == Some(true);
        let outcome = if reached { "is answered" } else { "is lost" };
        let text = format!(
            "`web` starts as {}; its call to the gateway pod {outcome}",
            pod.address
        );
        timeline.note_at(report.started, text);
        let routes = pod.exec("ip route").expect("listing the pod's routes");
        let route = routes
            .lines()
            .find(|route| route.starts_with(REMOTE_NETWORK));
        let route = route.map(|route| {
            route
                .split_whitespace()
                .take(3)
                .collect::<Vec<_>>()
                .join(" ")
        });
        if let Some(route) = &route {
            timeline.note(format!("`web` has the route {route}"));
        }
        let mapped = Endpoint {
            pod: &workload.name,
            address: node.address(),
            port: HOST_PORT,
        };
        eventually_within(SLOW, || mapped.answers(&self.peer));
        timeline.note(format!(
            "its hostPort {}:{HOST_PORT} answers n1",
            node.address()
        ));
        let early = report.started < recording.ready().after;
        PodRace {
            timeline,
            early,
            reached,
            route,
        }
    }

    fn reboot(&mut self) -> Timeline {
        self.node.reboot();
        let timeline = Timeline::begin();
        timeline.note(format!(
            "n2 reboots, with {} on eth0 and a default route",
            self.node.address()
        ));
        if self.with_berth {
            Berth(&self.node).start(&routing_and_watching(&self.gateway));
        }
        timeline
    }

    /// Begins `work`, and starts the primary some time after `has_begun` first holds.
    fn before_the_primary<T: Send>(
        &self,
        has_begun: impl Fn() -> bool,
        work: impl FnOnce() -> T + Send,
    ) -> T {
        thread::scope(|scope| {
            let worker = scope.spawn(work);
            eventually_within(SLOW, || {
                ensure!(has_begun(), "nothing raced the primary");
                Ok(())
            });
            sleep(LATENESS);
            self.primary.start(&self.node);
            worker.join().expect("what raced the primary")
        })
    }
}

/// Notes when the plugin begins to hold a pod and when it lets go, until `is_over`.
fn note_holds(node: &Machine, timeline: &Timeline, is_over: impl Fn() -> bool) {
    let mut held = false;
    while !is_over() {
        if Berth(node).is_holding() != held {
            held = !held;
            timeline.note(if held {
                "berth holds the pod: Calico is not ready"
            } else {
                "berth releases the pod"
            });
        }
        sleep(Duration::from_millis(5));
    }
}
