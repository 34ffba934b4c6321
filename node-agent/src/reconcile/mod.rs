//! The reconcilers, and what the runner gives and asks of each.

mod backoff;
pub mod chain;
pub mod fabric;
pub mod liqo;
pub mod paths;
mod pods;
mod retry;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::watch::Change;
use nix::poll::PollFd;

use crate::config::{Config, Flags, Mode, Probe};
use crate::status::{Event, Facts};
pub use backoff::{Backoff, Patience};

/// Every reconciler, in the order in which they run.
pub fn all() -> anyhow::Result<Vec<Box<dyn Reconciler>>> {
    Ok(vec![
        Box::new(chain::Chain::new()?),
        Box::new(pods::Pods::new()?),
        Box::new(paths::Paths::new()?),
        Box::new(fabric::Fabrics::new()),
        Box::new(liqo::Liqo::default()),
    ])
}

/// Keeps one part of the node right. A pass observes afresh; causes only say where to look.
pub trait Reconciler {
    fn name(&self) -> &'static str;

    /// Which of `Network`, `Cluster` and `Facts` concern it. The other causes always do.
    fn causes(&self) -> &'static [Cause];

    /// Folders whose files concern it. They need not exist.
    fn folders(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// Its own monitors, for the loop to poll.
    fn descriptors(&self) -> Vec<PollFd<'_>> {
        Vec::new()
    }

    /// Empties its monitors without blocking, and says whether a pass is needed.
    fn drain(&mut self) -> bool {
        false
    }

    /// How often to look at everything, for what raises no event.
    fn resync(&self) -> Duration {
        Duration::from_secs(10)
    }

    /// An error is reported as a finding, and the pass is retried.
    fn reconcile(&mut self, pass: &mut Pass<'_>) -> anyhow::Result<()>;
}

/// Why a pass runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// A link, address, route or rule changed; see [`Pass::changes`].
    Network,
    /// Something changed in its folders.
    Files,
    /// Its own monitors asked.
    Monitor,
    /// The config or the mode changed.
    Config,
    /// What Kubernetes says changed.
    Cluster,
    /// Another reconciler learned something.
    Facts,
    /// Look at everything: the first pass, the periodic one, a retry, or events were lost.
    Resync,
    /// It asked, by [`Pass::again_in`] or by being refused a repair.
    Timer,
}

/// What Kubernetes says. Without Kubernetes, nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cluster {
    /// Overrides the config's mode.
    pub mode: Option<Mode>,
    pub targets: Vec<PodTarget>,
    pub fabric: Option<fabric::Input>,
    /// `None` while Liqo is off, and until its objects have been read.
    pub liqo: Option<Arc<liqo::objects::Objects>>,
    pub findings: Vec<Finding>,
}

/// A target's pods, as addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct PodTarget {
    pub name: String,
    pub probe: Probe,
    pub addresses: Vec<IpAddr>,
}

/// One run of one reconciler.
pub struct Pass<'a> {
    pub flags: &'a Flags,
    pub config: &'a Config,
    /// The mode in force, which may not be the config's.
    pub mode: Mode,
    pub cluster: &'a Cluster,
    pub causes: BTreeSet<Cause>,
    /// The network changes since its last pass.
    pub changes: BTreeSet<Change>,
    pub facts: &'a mut Facts,
    pub(crate) backoff: &'a mut Backoff,
    pub(crate) report: Report,
}

#[derive(Default)]
pub(crate) struct Report {
    pub findings: Vec<Finding>,
    pub events: Vec<Event>,
    pub again: Option<Instant>,
}

impl Pass<'_> {
    /// Reports what is wrong now. A pass's findings replace those of the one before.
    pub fn finding(&mut self, finding: Finding) {
        self.report.findings.push(finding);
    }

    /// Records something that happened, for the log, the timeline and Kubernetes.
    pub fn event(&mut self, event: Event) {
        self.report.events.push(event);
    }

    pub fn again_in(&mut self, delay: Duration) {
        self.again_at(Instant::now() + delay);
    }

    pub fn again_at(&mut self, at: Instant) {
        self.report.again = Some(self.report.again.map_or(at, |earlier| earlier.min(at)));
    }

    /// Ask before each repair. A refusal is reported, and a pass follows when the pause ends.
    pub fn may_repair(&mut self, object: &str, patience: Patience) -> bool {
        let Err(resume) = self.backoff.admit(object, patience, Instant::now()) else {
            return true;
        };
        self.again_at(resume);
        self.finding(Finding::new(
            "repair-undone",
            Severity::Warning,
            object,
            "something keeps undoing berth's repair, so berth now pauses between attempts",
            "find the program that changes it, and configure that to leave it alone",
        ));
        false
    }
}
