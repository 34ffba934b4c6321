//! What an agent says of its node, and what stays on a node that was not handed back.

use berth_dataplane::finding::Severity;
use serde::{Deserialize, Serialize};

use crate::config::Mode;
use crate::status::Status;

pub(super) const VERSION: u32 = 1;
const MAX_REASONS: usize = 10;
const MAX_REASON_BYTES: usize = 400;

/// The annotation `berth.cni/status`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub version: u32,
    pub boot_id: String,
    pub agent: String,
    pub mode: Mode,
    pub state: State,
    pub primary: Option<String>,
    pub paths: usize,
    pub paths_ready: usize,
    /// What is wrong, or in remove mode what is left.
    pub reasons: Vec<String>,
}

/// The annotation `berth.cni/left`: the agents were removed before this node was handed back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Left {
    pub(super) version: u32,
    /// The operator chose to go on without this node.
    pub forced: bool,
    pub reasons: Vec<String>,
}

/// What an agent says of its node. Also the condition's reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Ready,
    Degraded,
    NotReady,
    /// Pods start although the primary is not ready, because `holdSeconds` has run out.
    HoldExpired,
    /// The same, because berth's entry does not wait for the primary.
    PrimaryNotReady,
    /// In observe mode, with a primary that is ready.
    Observing,
    Removing,
    Removed,
    AgentStopped,
    AgentStalled,
}

impl Report {
    pub(super) fn of(status: &Status, absent: Option<State>) -> Self {
        let state = absent.unwrap_or(match status.mode {
            Mode::Remove if status.removed => State::Removed,
            Mode::Remove => State::Removing,
            Mode::Observe if status.facts.primary.ready => State::Observing,
            _ if !status.ready => State::NotReady,
            _ if status.facts.primary.hold_expired => State::HoldExpired,
            _ if !status.facts.primary.ready => State::PrimaryNotReady,
            _ if status.degraded => State::Degraded,
            _ => State::Ready,
        });
        let faults = status
            .findings
            .iter()
            .filter(|finding| finding.severity > Severity::Info);
        let faults = faults.map(ToString::to_string);
        let reasons = match state {
            State::AgentStopped => vec!["the agent was stopped".to_owned()],
            State::AgentStalled => vec!["the agent's loop has stalled".to_owned()],
            State::NotReady => status.reasons.iter().cloned().chain(faults).collect(),
            _ => faults.collect(),
        };
        let paths = &status.facts.paths;
        Self {
            version: VERSION,
            boot_id: status.boot_id.clone(),
            agent: status.version.clone(),
            mode: status.mode,
            state,
            primary: status.facts.primary.name.map(|name| name.to_string()),
            paths: paths.len(),
            paths_ready: paths
                .iter()
                .filter(|path| path.ready && absent.is_none())
                .count(),
            reasons: bounded(reasons),
        }
    }
}

pub(super) fn bounded(mut reasons: Vec<String>) -> Vec<String> {
    let untold = reasons.split_off(reasons.len().min(MAX_REASONS)).len();
    reasons
        .iter_mut()
        .for_each(|reason| shorten(reason, MAX_REASON_BYTES));
    reasons.extend(
        (untold > 0).then(|| format!("and {untold} more: run `berth-agent status` on the node")),
    );
    reasons
}

/// Cuts a text that is over `limit` bytes, and marks the cut.
pub fn shorten(text: &mut String, limit: usize) {
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit - "...".len()));
        text.push_str("...");
    }
}
