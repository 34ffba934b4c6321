//! The reconcilers and what they share. The loop and the one-pass commands both drive this.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use berth_dataplane::finding::{Finding, Severity};

use super::schedule::Schedule;
use crate::config::{Config, Flags, Mode};
use crate::reconcile::{self, Backoff, Cause, Cluster, Pass, Reconciler, Report};
use crate::status::{Event, Facts, Status};

/// Rounds in which reconcilers may answer each other's facts before the loop polls again.
const MAX_ROUNDS: usize = 4;

pub struct Slot {
    pub reconciler: Box<dyn Reconciler>,
    pub schedule: Schedule,
    backoff: Backoff,
    findings: Vec<Finding>,
}

/// How much work one reconciler has done.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub passes: u64,
    pub failures: u64,
    pub seconds: f64,
}

pub struct Node {
    pub slots: Vec<Slot>,
    pub config: Arc<Config>,
    pub cluster: Cluster,
    /// Events not yet published.
    pub events: Vec<Event>,
    pub work: BTreeMap<&'static str, Work>,
    flags: Flags,
    facts: Facts,
}

impl Node {
    pub fn new(flags: &Flags, config: Arc<Config>, cluster: Cluster) -> anyhow::Result<Self> {
        let now = Instant::now();
        let slot = |reconciler| Slot {
            reconciler,
            schedule: Schedule::new(now),
            backoff: Backoff::default(),
            findings: Vec::new(),
        };
        Ok(Self {
            slots: reconcile::all()?.into_iter().map(slot).collect(),
            config,
            cluster,
            events: Vec::new(),
            work: BTreeMap::new(),
            flags: flags.clone(),
            facts: Facts::default(),
        })
    }

    pub fn mode(&self) -> Mode {
        self.cluster.mode.unwrap_or(self.config.mode)
    }

    /// Asks for a pass of every reconciler that `cause` concerns.
    pub fn wake(&mut self, cause: Cause) {
        let now = Instant::now();
        for slot in &mut self.slots {
            if cause == Cause::Config || slot.reconciler.causes().contains(&cause) {
                slot.schedule.wake_now(cause, now);
            }
        }
    }

    /// Runs the reconcilers that are due, and those that their facts concern.
    ///
    /// Returns which ran, by position.
    pub fn run_due(&mut self) -> Vec<usize> {
        let mut ran = Vec::new();
        for round in 0..MAX_ROUNDS {
            for index in 0..self.slots.len() {
                let schedule = &self.slots[index].schedule;
                let due = schedule.due() <= Instant::now();
                if due && (round == 0 || schedule.is_woken_by(Cause::Facts)) {
                    self.run(index);
                    ran.push(index);
                }
            }
        }
        ran
    }

    pub fn status(&self, own: impl IntoIterator<Item = Finding>) -> Status {
        let mut findings: Vec<Finding> = own.into_iter().collect();
        let slots = self.slots.iter();
        findings.extend(slots.flat_map(|slot| &slot.findings).cloned());
        findings.extend(self.cluster.findings.iter().cloned());
        Status::judge(self.mode(), self.facts.clone(), findings)
    }

    fn run(&mut self, index: usize) {
        let (mode, started) = (self.mode(), Instant::now());
        let shared = self.facts.shared();
        let slot = &mut self.slots[index];
        let name = slot.reconciler.name();
        let (causes, changes) = slot.schedule.begin(started, slot.reconciler.resync());
        tracing::debug!(reconciler = name, ?causes, "pass");
        slot.backoff.expire(started);
        let mut pass = Pass {
            flags: &self.flags,
            config: &self.config,
            mode,
            cluster: &self.cluster,
            causes,
            changes,
            facts: &mut self.facts,
            backoff: &mut slot.backoff,
            report: Report::default(),
        };
        let failure = slot.reconciler.reconcile(&mut pass).err();
        let (report, now) = (pass.report, Instant::now());
        slot.schedule.end(now, report.again, failure.is_some());

        let work = self.work.entry(name).or_default();
        work.passes += 1;
        work.failures += u64::from(failure.is_some());
        work.seconds += (now - started).as_secs_f64();
        self.events.extend(report.events);
        slot.findings = report.findings;
        slot.findings.extend(failure.map(|error| {
            Finding::new(
                "reconcile-failed",
                Severity::Error,
                name,
                format!("{error:#}"),
                "remove the cause; a running agent keeps retrying",
            )
        }));

        if self.facts.shared() != shared {
            for (other, slot) in self.slots.iter_mut().enumerate() {
                if other != index && slot.reconciler.causes().contains(&Cause::Facts) {
                    slot.schedule.wake_now(Cause::Facts, now);
                }
            }
        }
    }
}
