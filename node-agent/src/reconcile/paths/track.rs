//! One path over time.

use std::net::IpAddr;
use std::time::Instant;

use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::primary::Way;

use super::prover::{Prover, Verdict};
use crate::reconcile::Pass;
use crate::status::{Event, Path};

/// Why a path has no way to probe.
pub struct Obstacle {
    pub reason: String,
    /// The finding's code and remedy; `None` where the node's own state already explains it.
    pub finding: Option<(&'static str, &'static str)>,
}

pub struct Track {
    pub path: Path,
    pub prover: Option<Prover>,
}

impl Track {
    pub fn new(path: Path) -> Self {
        Self { path, prover: None }
    }

    /// Follows the kernel's present answer. Only an answered probe ever changes the source.
    pub fn follow(&mut self, destination: IpAddr, way: Way, pass: &mut Pass<'_>) {
        let (now, probe) = (Instant::now(), self.path.probe);
        self.path.way = Some(way.clone());
        let prover = match &mut self.prover {
            Some(prover) if prover.way == way && prover.probe == probe => prover,
            other => other.insert(Prover::new(way.clone(), probe, destination, now)),
        };
        let verdict = prover.advance(now);
        pass.again_at(prover.due());
        let route = &way.route;
        let obstacle = match verdict {
            Verdict::Answered => return self.prove(way, pass),
            Verdict::Probing => Obstacle {
                reason: format!("the {probe} probe by the route \"{route}\" has no answer yet"),
                finding: None,
            },
            Verdict::Silent(error) => Obstacle {
                reason: format!(
                    "{probe} probes by the route \"{route}\" get no answer{}",
                    error.map(|error| format!(": {error}")).unwrap_or_default()
                ),
                finding: Some((
                    "path-silent",
                    "check that the target and its node are up, and that no firewall or \
                     network policy drops the probe or the tunnel's packets",
                )),
            },
        };
        self.withdraw(obstacle, pass);
    }

    pub fn block(&mut self, obstacle: Obstacle, pass: &mut Pass<'_>) {
        self.prover = None;
        self.path.way = None;
        self.withdraw(obstacle, pass);
    }

    fn prove(&mut self, way: Way, pass: &mut Pass<'_>) {
        if !self.path.ready || self.path.source != Some(way.source) {
            let message = format!("{}: source {} on {}", self.name(), way.source, way.device);
            pass.event(Event::normal("PathProven", message));
        }
        self.path.ready = true;
        self.path.reason = None;
        self.path.source = Some(way.source);
        self.path.device = Some(way.device);
    }

    fn withdraw(&mut self, Obstacle { reason, finding }: Obstacle, pass: &mut Pass<'_>) {
        if self.path.ready {
            pass.event(Event::warning(
                "PathBroken",
                format!("{}: {reason}", self.name()),
            ));
        }
        if let Some((code, remedy)) = finding {
            pass.finding(Finding::new(
                code,
                Severity::Warning,
                self.name(),
                &reason,
                remedy,
            ));
        }
        self.path.ready = false;
        self.path.reason = Some(reason);
    }

    fn name(&self) -> String {
        match self.path.destination {
            Some(destination) => format!("target {} ({destination})", self.path.target),
            None => format!("target {}", self.path.target),
        }
    }
}
