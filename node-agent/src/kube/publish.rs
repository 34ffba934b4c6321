//! Keeping the Node's annotations, condition and start-up taint in step with the status.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};

use super::client::{CONFLICT, Failure, Retry};
use super::inputs::{Known, Request};
use super::marks::{DEFAULT_TAINT, Marks, State, Written};
use crate::config::Mode;
use crate::runner::Channels;
use crate::status::Status;

/// The pause after a write, which bounds what a flapping node costs the API server.
const PACE: Duration = Duration::from_secs(1);
/// The same when a fabric's gateway is waiting for the next write.
const HASTE: Duration = Duration::from_millis(200);
/// How often to see whether the loop has stalled.
const PULSE_CHECK: Duration = Duration::from_secs(15);

pub struct Publisher {
    nodes: Api<Node>,
    node: String,
    channels: Channels,
    known: watch::Sender<Known>,
    /// The Node as the watch last gave it.
    watched: Option<Marks>,
    /// The same, or the answer to a later write.
    marks: Option<Marks>,
}

impl Publisher {
    pub fn new(
        client: Client,
        node: &str,
        channels: &Channels,
        known: &watch::Sender<Known>,
    ) -> Self {
        Self {
            nodes: Api::all(client),
            node: node.to_owned(),
            channels: channels.clone(),
            known: known.clone(),
            watched: None,
            marks: None,
        }
    }

    pub async fn run(mut self, stop: oneshot::Receiver<()>) {
        tokio::select! {
            () = self.keep_in_step() => {}
            _ = stop => {}
        }
        if let Err(failure) = self.write(Some(State::AgentStopped)).await {
            tracing::warn!(%failure, "cannot mark the Node's status unknown");
        }
    }

    async fn keep_in_step(&mut self) {
        let mut known = self.known.subscribe();
        let mut retry = Retry::default();
        loop {
            known.mark_unchanged();
            let stalled = !self.channels.pulse.borrow().is_alive();
            let member = self.channels.status.borrow().facts.member.clone();
            let outcome = self.write(stalled.then_some(State::AgentStalled)).await;
            let failure = outcome
                .clone()
                .err()
                .filter(|failure| failure.code() != Some(CONFLICT));
            self.known
                .send_if_modified(|known| known.note(Request::WriteNode, failure));
            match outcome {
                Ok(true) => {
                    sleep(HASTE).await;
                    let mut status = self.channels.status.clone();
                    let moved = status.wait_for(|status| status.facts.member != member);
                    drop(timeout(PACE - HASTE, moved).await);
                }
                Ok(false) => {}
                Err(_) => {
                    retry.pause().await;
                    continue;
                }
            }
            retry = Retry::default();
            tokio::select! {
                Ok(()) = self.channels.status.changed() => {}
                Ok(()) = known.changed() => {}
                () = sleep(PULSE_CHECK) => {}
            }
        }
    }

    /// Says whether anything had to be written.
    async fn write(&mut self, absent: Option<State>) -> Result<bool, Failure> {
        let status = Arc::clone(&self.channels.status.borrow_and_update());
        let config = Arc::clone(&self.channels.config.borrow());
        let known = self.known.borrow().clone();
        if known.marks != self.watched {
            self.watched.clone_from(&known.marks);
            self.marks.clone_from(&known.marks);
        }
        // Wait for a pass in the mode that is now in force.
        let judged = status.is_judged() && status.mode == known.mode().unwrap_or(config.mode);
        let Some(marks) = self.marks.as_mut().filter(|_| judged || absent.is_some()) else {
            return Ok(false);
        };
        let before = marks.clone();
        let wanted = match (judged && status.removed, &marks.label) {
            // No `uninstall --cluster` is there to read a report and then clear it away.
            (true, None) => Written::default(),
            (true, Some(_)) => Written::of(&status, None),
            (false, _) => Written::of(&status, absent),
        };
        marks.write(&self.nodes, &self.node, &wanted).await?;
        if absent.is_none() && admits_pods(&status) {
            let key = config.startup_taint.as_deref().unwrap_or(DEFAULT_TAINT);
            marks.untaint(&self.nodes, &self.node, key).await?;
        }
        Ok(*marks != before)
    }
}

/// The gate gives up on a dead primary, but the taint does not: new pods can go to another node.
///
/// Where berth is not meant to be in the chain, the taint waits for the primary alone.
fn admits_pods(status: &Status) -> bool {
    match status.mode {
        Mode::Manage => status.ready && status.facts.primary.ready,
        Mode::Observe => status.facts.primary.ready,
        // The primary is no longer observed, and the taint is part of what is handed back.
        Mode::Remove => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_taint_outlasts_the_hold() {
        for mode in [Mode::Manage, Mode::Observe] {
            let mut status = Status {
                mode,
                ..Status::ready_in("a")
            };
            assert!(admits_pods(&status));
            status.facts.primary.ready = false;
            status.facts.primary.hold_expired = true;
            assert!(!admits_pods(&status));
        }
    }
}
