//! Telling the log, the timeline, systemd and the tasks what the passes found.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use berth_dataplane::finding::{Finding, Severity};

use super::channels::Ends;
use super::node::Node;
use super::systemd;
use crate::config::Mode;
use crate::output::printable;
use crate::state;
use crate::status::{Event, Status, Timeline};

pub struct Publisher {
    timeline: Timeline,
    boot_id: String,
    started: bool,
}

impl Publisher {
    pub fn new() -> Self {
        Self {
            timeline: Timeline::load(),
            boot_id: state::boot_id(),
            started: false,
        }
    }

    pub fn publish(&mut self, node: &mut Node, own: Vec<Finding>, ends: &Ends) {
        let earlier = Arc::clone(&ends.status.borrow());
        let mut status = node.status(own);
        let mut events = std::mem::take(&mut node.events);
        if self.started && status.mode != earlier.mode {
            events.push(Event::normal(
                "ModeChanged",
                format!("the mode is now {}", status.mode),
            ));
        }
        if status.reasons != earlier.reasons {
            let event = readiness(&status, earlier.ready);
            systemd::notify(&format!("STATUS={}", printable(&event.message)));
            events.push(event);
        }
        let known: HashSet<_> = earlier.findings.iter().collect();
        let new = |finding: &&Finding| !known.contains(finding);
        status.findings.iter().filter(new).for_each(log_finding);

        ends.pulse.send_modify(|pulse| {
            pulse.last_turn = Instant::now();
            pulse.work.clone_from(&node.work);
            for event in &events {
                *pulse.events.entry(event.reason.clone()).or_default() += 1;
            }
        });
        self.record(events, status.mode, ends);
        status.boot_id.clone_from(&self.boot_id);
        status.timeline = self.timeline.events().to_vec();
        if status != *earlier {
            ends.status.send_replace(Arc::new(status));
        }
        if !std::mem::replace(&mut self.started, true) {
            systemd::notify("READY=1");
        }
    }

    fn record(&mut self, events: Vec<Event>, mode: Mode, ends: &Ends) {
        if events.is_empty() {
            return;
        }
        for event in events {
            log_event(&event);
            self.timeline.push(event.clone());
            // Without Kubernetes nobody listens.
            let _ = ends.events.send(event);
        }
        let stored = match mode {
            Mode::Remove => Timeline::remove_file(),
            _ => self.timeline.save(),
        };
        if let Err(error) = stored {
            tracing::warn!(%error, "cannot update the timeline's file");
        }
    }
}

fn readiness(status: &Status, was_ready: bool) -> Event {
    let reasons = status.reasons.join("; ");
    match (status.ready, was_ready) {
        (true, _) => Event::normal("NetworkReady", "the node is ready for pods"),
        (false, true) if status.mode == Mode::Manage => Event::warning("NetworkNotReady", reasons),
        (false, _) => Event::normal("NetworkNotReady", reasons),
    }
}

fn log_event(event: &Event) {
    let (reason, message) = (&event.reason, printable(&event.message));
    if event.warning {
        tracing::warn!(reason, "{message}");
    } else {
        tracing::info!(reason, "{message}");
    }
}

fn log_finding(finding: &Finding) {
    let Finding { code, remedy, .. } = finding;
    let message = printable(&finding.to_string());
    match finding.severity {
        Severity::Info => tracing::info!(code, remedy, "{message}"),
        Severity::Warning => tracing::warn!(code, remedy, "{message}"),
        Severity::Error => tracing::error!(code, remedy, "{message}"),
    }
}
