//! The annotations and the condition that the agent writes, and the patch that leads to them.

use std::collections::BTreeMap;
use std::time::SystemTime;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use serde_json::{Value, json};

use super::report::{Left, Report, State, VERSION, bounded};
use crate::kube::objects::node_condition;
use crate::status::Status;

const PREFIX: &str = "berth.cni/";
const SOURCES: &str = "berth.cni/sources";
const REPORT: &str = "berth.cni/status";
pub const FABRIC: &str = "berth.cni/fabric";
pub const LEFT: &str = "berth.cni/left";
const CONDITION: &str = "BerthReady";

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

impl Written {
    pub(super) fn on(node: &Node) -> Self {
        let mut annotations = node.annotations().clone();
        annotations.retain(|key, _| key.starts_with(PREFIX));
        let condition = node_condition(node, CONDITION).map(|found| Condition {
            status: found.status.clone(),
            reason: found.reason.clone().unwrap_or_default(),
            message: found.message.clone().unwrap_or_default(),
        });
        Self {
            annotations,
            condition,
        }
    }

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
    pub(super) fn patch(&self, observed: &Self, now: SystemTime) -> Option<Value> {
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

#[cfg(test)]
mod tests {
    use berth_dataplane::finding::{Finding, Severity};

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
