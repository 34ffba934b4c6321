//! Workers of a cluster reboot or join, with the primary, the agent and the pods starting in a
//! seeded random order. The first worker stays up and holds a gateway pod.

mod plan;
mod tally;

use std::env;
use std::ops::Add;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use berth_tests::poll::{PATIENCE, setting, stretched};
use berth_tests::{eventually, eventually_within, in_parallel};

use self::plan::{Move, plan};
use self::tally::Tally;
use super::{HOST_PORT, Timeline, look_up_source, true_source};
use crate::berth::{Berth, TARGET, watching};
use crate::containerd;
use crate::kubernetes::{ControlPlane, Kubernetes, Worker, daemon_set};
use crate::load::Endpoint;
use crate::machine::Lan;
use crate::primary::Primary;
use crate::recorder::{Recording, Signal, now};
use crate::vm;
use crate::workload::Workload;

const TAINT: &str = "berth.cni/not-ready";
/// Short of `holdSeconds`, so that a gate that only times out fails the run.
const POD_LIMIT: Duration = Duration::from_secs(150);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Boot {
    Reboot,
    /// With an empty disk and a new Node.
    Join,
    /// The same, with berth's start-up taint on the Node.
    TaintedJoin,
}

/// Runs every kind of boot without berth and then with it, and prints the counts. Requires faults
/// without berth and none with it. `BERTH_ROUNDS` and `BERTH_SEED` replace `rounds` and the seed.
pub fn compare(primary: Box<dyn Primary>, rounds: u32) {
    let (kind, rounds) = (primary.kind(), setting("BERTH_ROUNDS", rounds));
    let mut races = Races::prepare(primary, setting("BERTH_SEED", 1));
    for boot in [Boot::Reboot, Boot::Join] {
        let tally = races.run(boot, rounds);
        eprintln!("{kind:?}, {boot:?}, without berth, {tally}");
        // flannel's own plugin refuses pods until subnet.env exists.
        assert!(
            tally.early_pods > 0 || kind.name() == "flannel",
            "no pod was early"
        );
        assert!(
            tally.wrong_sources > 0 || kind.tunnel().is_none(),
            "no source was wrong"
        );
    }
    races.install_berth();
    for boot in [Boot::Reboot, Boot::TaintedJoin, Boot::Join] {
        let tally = races.run(boot, rounds);
        eprintln!("{kind:?}, {boot:?}, with berth, {tally}");
        assert_eq!(
            (tally.wrong_sources, tally.early_gates, tally.dead_ports),
            (0, 0, 0)
        );
        // With no taint a pod can come before berth does, and can then only be adopted.
        assert!(
            tally.early_pods == 0 || boot == Boot::Join,
            "a pod was early"
        );
    }
}

/// How many workers boot at the same time, each with another release of containerd.
pub fn racers() -> u8 {
    if vm::is_guest() { 1 } else { 3 }
}

struct Races {
    cluster: Kubernetes,
    gateway: String,
    workload: Workload,
    seed: u64,
    with_berth: bool,
}

impl Races {
    fn prepare(primary: Box<dyn Primary>, seed: u64) -> Self {
        let cluster = Kubernetes::start_with(primary, 1 + racers(), &[]);
        let gateway = cluster.run(&Workload::named(TARGET), &cluster.workers[0]);
        let workload = Workload::named("web")
            .host_port(HOST_PORT)
            .calling(&gateway);
        cluster.api.apply(&daemon_set(&workload));
        for worker in &cluster.workers {
            eventually_within(POD_LIMIT, || workload.report(worker));
        }
        Self {
            cluster,
            gateway,
            workload,
            seed,
            with_berth: false,
        }
    }

    fn install_berth(&mut self) {
        in_parallel(&self.cluster.workers[1..], |worker| {
            Berth(worker).start_in_cluster(&watching(&self.gateway));
            Berth(worker).wait();
        });
        self.with_berth = true;
    }

    fn run(&mut self, boot: Boot, rounds: u32) -> Tally {
        let Kubernetes {
            workers,
            api,
            primary,
            lan,
        } = &mut self.cluster;
        let race = Race {
            api,
            primary: &**primary,
            lan,
            gateway: &self.gateway,
            workload: &self.workload,
            boot,
            with_berth: self.with_berth,
        };
        let tallies = in_parallel((0..).zip(&mut workers[1..]), |(first, worker)| {
            let own = (first..rounds).step_by(racers().into());
            let tallies = own.map(|round| race.run(worker, round, self.seed));
            tallies.fold(Tally::default(), Add::add)
        });
        tallies.into_iter().fold(Tally::default(), Add::add)
    }
}

struct Race<'a> {
    api: &'a ControlPlane,
    primary: &'a dyn Primary,
    lan: &'a Lan,
    gateway: &'a str,
    workload: &'a Workload,
    boot: Boot,
    with_berth: bool,
}

impl Race<'_> {
    fn run(&self, worker: &mut Worker, round: u32, seed: u64) -> Tally {
        self.power_on(worker);
        let (worker, kind, timeline) = (&*worker, self.primary.kind(), Timeline::begin());
        let plan = plan(kind, self.primary.stages(worker).len(), round, seed);
        let (recording, (told, kubelet, report, truth)) =
            Recording::of(kind, worker, self.gateway, || {
                let (told, kubelet) = self.play(worker, &plan, &timeline);
                let report = eventually_within(POD_LIMIT, || self.workload.report(worker));
                let truth = true_source(worker, self.gateway);
                if self.with_berth {
                    holds_within(PATIENCE, || Berth(worker).finds_primary_ready());
                }
                (told, kubelet, report, truth)
            });
        let mapped = Endpoint {
            pod: &self.workload.name,
            address: worker.address(),
            port: HOST_PORT,
        };
        let answers = holds_within(PATIENCE, || mapped.answers(self.lan).is_ok());
        if self.with_berth {
            eventually(|| Berth(worker).maps(HOST_PORT));
        }

        let (ready, gate) = (recording.ready(), recording.sightings.get(&Signal::Gate));
        assert!(gate.is_some() || !self.with_berth, "the gate never opened");
        let tally = Tally {
            boots: 1,
            wrong_sources: (told != truth).into(),
            early_pods: (report.started < ready.after).into(),
            early_gates: gate.is_some_and(|gate| gate.by < ready.after).into(),
            dead_ports: (!answers).into(),
            first_calls_lost: (report.reached == Some(false)).into(),
            slowest_start: report.started.saturating_sub(ready.by.max(kubelet)),
        };
        let faults = tally.wrong_sources + tally.early_pods + tally.early_gates + tally.dead_ports;
        let unexpected = self.with_berth && self.boot != Boot::Join && faults > 0;
        if unexpected || env::var_os("BERTH_TIMELINES").is_some() {
            timeline.include(&recording);
            timeline.note_at(report.started, "the pod starts");
            eprintln!(
                "{}, round {round}, told {told}, {tally}\n{timeline}",
                worker.name
            );
        }
        tally
    }

    fn power_on(&self, worker: &mut Worker) {
        if self.boot == Boot::Reboot {
            return worker.reboot();
        }
        worker.reinstall();
        worker.deregister(self.api);
        worker.register(
            self.api,
            if self.boot == Boot::TaintedJoin {
                &[TAINT]
            } else {
                &[]
            },
        );
    }

    /// Returns the source that the program was told, and when kubelet started.
    fn play(
        &self,
        worker: &Worker,
        plan: &[(Duration, Move)],
        timeline: &Timeline,
    ) -> (String, Duration) {
        let mut stages = self.primary.stages(worker).into_iter();
        thread::scope(|scope| {
            let (mut lookup, mut kubelet, mut has_conflist) =
                (None, None, self.boot == Boot::Reboot);
            for &(pause, next) in plan {
                sleep(pause);
                timeline.note(format!("{next:?}"));
                match next {
                    Move::Primary => {
                        stages.next().expect("a stage for each move")();
                        has_conflist = true;
                    }
                    Move::Agent if self.with_berth => {
                        Berth(worker).start_in_cluster(&watching(self.gateway))
                    }
                    Move::Kubelet => {
                        worker.start_services();
                        kubelet = Some(now());
                    }
                    Move::Lookup if self.with_berth => {
                        lookup = Some(scope.spawn(|| Berth(worker).wait_for_source()));
                    }
                    Move::Lookup => {
                        let source = look_up_source(worker, self.gateway);
                        lookup = Some(scope.spawn(|| source));
                    }
                    Move::Linger if kubelet.is_some() && has_conflist => self.linger(worker),
                    Move::Agent | Move::Linger => {}
                }
            }
            let told = lookup
                .expect("a lookup in the plan")
                .join()
                .expect("the lookup");
            (told, kubelet.expect("kubelet in the plan"))
        })
    }

    fn linger(&self, worker: &Worker) {
        // The taint keeps the pod from even being scheduled, so there is nothing to wait for.
        let limit = if self.boot == Boot::TaintedJoin {
            Duration::from_secs(3)
        } else {
            POD_LIMIT
        };
        holds_within(limit, || {
            let refused = || {
                worker
                    .log(containerd::DAEMON)
                    .contains("failed to setup network")
            };
            self.workload.report(worker).is_ok() || Berth(worker).is_holding() || refused()
        });
    }
}

fn holds_within(limit: Duration, check: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + stretched(limit);
    while !check() {
        if Instant::now() > deadline {
            return false;
        }
        sleep(stretched(Duration::from_millis(50)));
    }
    true
}
