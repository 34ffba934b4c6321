//! What berth keeps on a Node: observing it, and the patch that takes it to what is wanted.

use std::collections::BTreeMap;
use std::time::SystemTime;

use berth_dataplane::finding::Severity;
use ipnetwork::IpNetwork;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::client::{Failure, ask};
use crate::config::Mode;
use crate::status::Status;

pub const MODE_LABEL: &str = "berth.cni/mode";
pub const DEFAULT_TAINT: &str = "berth.cni/not-ready";
const PREFIX: &str = "berth.cni/";
const SOURCES: &str = "berth.cni/sources";
const REPORT: &str = "berth.cni/status";
pub(super) const FABRIC: &str = "berth.cni/fabric";
pub const LEFT: &str = "berth.cni/left";
const CONDITION: &str = "BerthReady";
const VERSION: u32 = 1;
const MAX_REASONS: usize = 10;
const MAX_REASON_BYTES: usize = 400;

/// berth's part of a Node, as observed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marks {
    pub label: Option<String>,
    pub written: Written,
    pub taints: Vec<Taint>,
    pub pod_cidrs: Vec<IpNetwork>,
    resource_version: Option<String>,
}

/// The part that the agent writes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Written {
    /// Every annotation under `berth.cni/`.
    pub annotations: BTreeMap<String, String>,
    condition: Option<Condition>,
}

#[derive(Clone, Debug, PartialEq)]
struct Condition {
    status: String,
    reason: String,
    message: String,
}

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
    version: u32,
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

impl Marks {
    pub fn of(node: &Node) -> Self {
        let annotations = node
            .annotations()
            .iter()
            .filter(|(key, _)| key.starts_with(PREFIX));
        let mut conditions = node
            .status
            .iter()
            .flat_map(|status| &status.conditions)
            .flatten();
        let condition = conditions
            .find(|each| each.type_ == CONDITION)
            .map(|found| Condition {
                status: found.status.clone(),
                reason: found.reason.clone().unwrap_or_default(),
                message: found.message.clone().unwrap_or_default(),
            });
        Self {
            label: node.labels().get(MODE_LABEL).cloned(),
            written: Written {
                annotations: annotations
                    .map(|(key, value)| (key.clone(), value.clone()))
                    .collect(),
                condition,
            },
            taints: node
                .spec
                .as_ref()
                .and_then(|spec| spec.taints.clone())
                .unwrap_or_default(),
            pod_cidrs: (node.spec.iter().flat_map(|spec| &spec.pod_cidrs).flatten())
                .filter_map(|cidr| cidr.parse().ok())
                .collect(),
            resource_version: node.resource_version(),
        }
    }

    /// Makes the annotations and the condition `wanted`, in one write or none.
    pub async fn write(
        &mut self,
        nodes: &Api<Node>,
        node: &str,
        wanted: &Written,
    ) -> Result<(), Failure> {
        if let Some(patch) = wanted.patch(&self.written, SystemTime::now()) {
            *self = Self::of(
                &ask(nodes.patch_status(node, &params(), &Patch::Strategic(patch))).await?,
            );
        }
        Ok(())
    }

    /// Removes the taints with this key. The list is replaced whole, so a concurrent change is a conflict.
    pub async fn untaint(
        &mut self,
        nodes: &Api<Node>,
        node: &str,
        key: &str,
    ) -> Result<(), Failure> {
        let kept: Vec<&Taint> = self
            .taints
            .iter()
            .filter(|taint| taint.key != key)
            .collect();
        if kept.len() == self.taints.len() {
            return Ok(());
        }
        let patch = json!({ "metadata": { "resourceVersion": self.resource_version }, "spec": { "taints": kept } });
        self.patch(nodes, node, patch).await
    }

    pub async fn set_label(
        &mut self,
        nodes: &Api<Node>,
        node: &str,
        mode: Option<Mode>,
    ) -> Result<(), Failure> {
        if self.label.as_deref() == mode.map(Mode::as_str) {
            return Ok(());
        }
        self.patch(
            nodes,
            node,
            json!({ "metadata": { "labels": { MODE_LABEL: mode } } }),
        )
        .await
    }

    async fn patch(&mut self, nodes: &Api<Node>, node: &str, patch: Value) -> Result<(), Failure> {
        *self = Self::of(&ask(nodes.patch(node, &params(), &Patch::Merge(patch))).await?);
        Ok(())
    }
}

fn params() -> PatchParams {
    PatchParams {
        field_manager: Some("berth".to_owned()),
        ..PatchParams::default()
    }
}

impl Written {
    /// What the Node should say. `absent` is the agent's own state, when `status` is no longer being observed.
    pub fn of(status: &Status, absent: Option<State>) -> Self {
        let report = Report::of(status, absent);
        let current = absent.is_none();
        let paths = status.facts.paths.iter().map(|path| {
            json!({
                "target": path.target,
                "destination": path.destination,
                "ready": path.ready && current,
                "source": path.source,
                "device": path.device,
            })
        });
        let primary = &status.facts.primary;
        let sources = json!({
            "version": VERSION,
            "bootId": status.boot_id,
            "ready": status.ready && current,
            "primary": { "name": primary.name, "ready": primary.ready && current },
            "paths": paths.collect::<Vec<_>>(),
        });
        let summary = match report.reasons.as_slice() {
            [] if status.ready => "the node is ready for pods".to_owned(),
            _ if report.state == State::Observing && !status.ready => status.reasons.join("; "),
            [] => format!("the agent is in {} mode", status.mode),
            [only] => only.clone(),
            [first, ..] => format!("{first}; more in the annotation {REPORT}"),
        };
        let truth = match (current, status.ready) {
            (false, _) => "Unknown",
            (true, true) => "True",
            (true, false) => "False",
        };
        Self {
            condition: Some(Condition {
                status: truth.to_owned(),
                reason: format!("{:?}", report.state),
                message: format!("{summary} (boot {})", status.boot_id),
            }),
            annotations: [(SOURCES, sources), (REPORT, json!(report))]
                .into_iter()
                // A stopped agent's tunnels still carry traffic.
                .chain(
                    status
                        .facts
                        .member
                        .as_ref()
                        .map(|member| (FABRIC, json!(member))),
                )
                .map(|(key, value)| (key.to_owned(), value.to_string()))
                .collect(),
        }
    }

    /// All that stays on a Node that was not handed back. The next agent's report replaces it.
    pub fn left_behind(reasons: &[String], forced: bool) -> Self {
        let left = Left {
            version: VERSION,
            forced,
            reasons: bounded(reasons.to_vec()),
        };
        Self {
            annotations: [(LEFT.to_owned(), json!(left).to_string())].into(),
            condition: None,
        }
    }

    pub fn left(&self) -> Option<Left> {
        let left: Left = serde_json::from_str(self.annotations.get(LEFT)?).ok()?;
        (left.version == VERSION).then_some(left)
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// `None` when there is none, or it is in a format that this version does not know.
    pub fn report(&self) -> Option<Report> {
        let report: Report = serde_json::from_str(self.annotations.get(REPORT)?).ok()?;
        (report.version == VERSION).then_some(report)
    }

    /// The strategic merge patch from `observed` to this.
    fn patch(&self, observed: &Self, now: SystemTime) -> Option<Value> {
        if self == observed {
            return None;
        }
        let keys = self.annotations.keys().chain(observed.annotations.keys());
        let annotations: BTreeMap<_, _> =
            keys.map(|key| (key, self.annotations.get(key))).collect();
        let mut patch = json!({});
        if self.annotations != observed.annotations {
            patch["metadata"] = json!({ "annotations": annotations });
        }
        let condition = match &self.condition {
            wanted if *wanted == observed.condition => return Some(patch),
            None => json!({ "type": CONDITION, "$patch": "delete" }),
            Some(wanted) => {
                let now = humantime::format_rfc3339_seconds(now).to_string();
                let mut condition = json!({
                    "type": CONDITION,
                    "status": wanted.status,
                    "reason": wanted.reason,
                    "message": wanted.message,
                    "lastHeartbeatTime": now,
                });
                // "True since last week" must not span a reboot.
                let boot = |written: &Self| written.report().map(|report| report.boot_id);
                let same = observed
                    .condition
                    .as_ref()
                    .is_some_and(|was| was.status == wanted.status);
                if !same || boot(self) != boot(observed) {
                    condition["lastTransitionTime"] = now.into();
                }
                condition
            }
        };
        patch["status"] = json!({ "conditions": [condition] });
        Some(patch)
    }
}

impl Report {
    fn of(status: &Status, absent: Option<State>) -> Self {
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

fn bounded(mut reasons: Vec<String>) -> Vec<String> {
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
pub(super) fn shorten(text: &mut String, limit: usize) {
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit - "...".len()));
        text.push_str("...");
    }
}

#[cfg(test)]
mod tests {
    use berth_dataplane::finding::Finding;

    use super::*;

    fn condition_patch(from: &Status, to: &Written) -> Value {
        let patch = to
            .patch(&Written::of(from, None), SystemTime::UNIX_EPOCH)
            .unwrap();
        patch["status"]["conditions"][0].clone()
    }

    #[test]
    fn the_transition_time_moves_with_the_status_or_the_boot_only() {
        let degraded = Status {
            degraded: true,
            ..Status::ready_in("a")
        };
        for (wanted, moves) in [
            (Written::of(&degraded, None), false),
            (Written::of(&Status::ready_in("b"), None), true),
            (
                Written::of(&Status::ready_in("a"), Some(State::AgentStopped)),
                true,
            ),
        ] {
            assert_eq!(
                condition_patch(&Status::ready_in("a"), &wanted)
                    .get("lastTransitionTime")
                    .is_some(),
                moves
            );
        }
    }

    #[test]
    fn a_node_that_is_ready_without_its_primary_says_why() {
        for (hold_expired, reason) in [(true, "HoldExpired"), (false, "PrimaryNotReady")] {
            let mut status = Status::ready_in("a");
            status.facts.primary.ready = false;
            status.facts.primary.hold_expired = hold_expired;
            let condition = condition_patch(&Status::ready_in("a"), &Written::of(&status, None));
            assert_eq!(
                [&condition["status"], &condition["reason"]],
                ["True", reason]
            );
        }
    }

    #[test]
    fn a_stopped_agent_claims_nothing() {
        let written = Written::of(&Status::ready_in("a"), Some(State::AgentStopped));
        assert_eq!(
            condition_patch(&Status::ready_in("a"), &written)["status"],
            "Unknown"
        );
        assert!(!written.annotations[SOURCES].contains("true"));
    }

    #[test]
    fn any_findings_make_a_small_report_that_reads_back_and_needs_no_second_write() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..50 {
            let mut status = Status::ready_in("a");
            for _ in 0..random.usize(..40) {
                let text: String = (0..random.usize(..600)).map(|_| random.char(..)).collect();
                status
                    .findings
                    .push(Finding::new("x", Severity::Error, "pod", text, ""));
            }
            let written = Written::of(&status, None);
            assert!(written.annotations[REPORT].len() < 8 * 1024);
            assert_eq!(written.report(), Some(Report::of(&status, None)));
            assert_eq!(
                written.patch(&Written::of(&status, None), SystemTime::now()),
                None
            );
        }
    }
}
