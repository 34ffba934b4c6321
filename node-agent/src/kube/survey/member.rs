//! One node's state.
//!
//! An idle agent writes nothing, so its report is believed only while kubelet vouches for the agent and the boot.

use std::fmt::{self, Debug};

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde::Serialize;

use super::agent::Agent;
use crate::config::Mode;
use crate::kube::marks::{Left, MODE_LABEL, Marks, Report, State};
use crate::kube::objects::node_condition;

/// A node and its agent.
#[derive(Clone, Debug, Default)]
pub struct Member {
    pub name: String,
    pub marks: Marks,
    pub agent: Option<Agent>,
    /// kubelet has stopped reporting.
    pub down: bool,
    boot_id: String,
}

/// A node's state: what its agent says, or why that cannot be believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Verdict {
    NodeDown,
    AgentDead,
    /// The agent runs, but its report is missing or out of date.
    Unknown,
    /// The agents were removed before this node was handed back.
    LeftBehind,
    /// There is no agent pod, and no sign that there ever was.
    NotInstalled,
    #[serde(untagged)]
    Reported(State),
}

impl Member {
    pub(super) fn of(node: &Node, agent: Option<Agent>) -> Self {
        let status = node.status.as_ref();

        Self {
            name: node.name_any(),
            marks: Marks::of(node),
            agent,
            down: node_condition(node, "Ready").is_some_and(|ready| ready.status == "Unknown"),
            boot_id: status
                .and_then(|status| Some(status.node_info.as_ref()?.boot_id.clone()))
                .unwrap_or_default(),
        }
    }

    pub fn report(&self) -> Option<Report> {
        self.marks.written.report()
    }

    /// What an earlier removal left here, unless an agent has run since.
    pub fn left(&self) -> Option<Left> {
        self.marks.written.left().filter(|_| !self.agent_has_run())
    }

    pub fn agent_has_run(&self) -> bool {
        self.agent.as_ref().is_some_and(|agent| agent.has_run)
    }

    /// The node is as its mode asks, and has proven every path.
    pub fn is_good(&self) -> bool {
        let unproven = |report: Report| report.paths_ready < report.paths;
        self.verdict().0.is_good() && !self.report().is_some_and(unproven)
    }

    /// The node's state, and the reasons for it.
    pub fn verdict(&self) -> (Verdict, Vec<String>) {
        let because = |verdict, reason: String| (verdict, vec![reason]);
        if self.agent.is_none() && self.marks.written.is_empty() {
            return (Verdict::NotInstalled, Vec::new());
        }
        if let Some(left) = self.left().filter(|_| self.agent.is_none()) {
            return (Verdict::LeftBehind, left.reasons);
        }
        if self.down {
            return because(
                Verdict::NodeDown,
                "kubelet has stopped reporting".to_owned(),
            );
        }
        let Some(agent) = &self.agent else {
            return because(
                Verdict::AgentDead,
                "berth has run here, but there is no agent pod now".to_owned(),
            );
        };
        if let Some(cause) = &agent.halted {
            return because(
                Verdict::AgentDead,
                format!("pod {} is not running: {cause}", agent.name),
            );
        }
        let unknown =
            |what: &str| because(Verdict::Unknown, format!("{what}; see {}", agent.logs()));
        let Some(report) = self.report() else {
            if agent.removes
                && agent.ready
                && self.marks.written.is_empty()
                && self.marks.label.is_none()
            {
                return (Verdict::Reported(State::Removed), Vec::new());
            }
            return unknown("the agent has made no report that this berth-agent can read");
        };
        let labelled = self
            .marks
            .label
            .as_ref()
            .and_then(|label| label.parse::<Mode>().ok());
        let verdict = Verdict::Reported(report.state);
        if report.boot_id != self.boot_id {
            unknown("the agent's last report is from another boot")
        } else if report.state == State::AgentStopped && !agent.terminating {
            unknown("the new agent has not reported yet")
        } else if labelled.is_some_and(|mode| mode != report.mode) {
            unknown(&format!(
                "the agent has not yet followed the label {MODE_LABEL}"
            ))
        } else if verdict.is_good() && !agent.ready {
            unknown(
                "the agent does not pass its readiness probe: it is starting, hangs, or cannot update its Node",
            )
        } else {
            (verdict, report.reasons)
        }
    }
}

impl Verdict {
    /// The node is as its mode asks.
    fn is_good(self) -> bool {
        use State::{Degraded, Observing, Ready, Removed};
        matches!(
            self,
            Self::NotInstalled | Self::Reported(Ready | Degraded | Observing | Removed)
        )
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reported(state) => Debug::fmt(state, f),
            other => Debug::fmt(other, f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::marks::Written;
    use crate::status::{Path, Status};

    fn healthy() -> Member {
        reporting(&Status::ready_in("now"))
    }

    fn reporting(status: &Status) -> Member {
        let mut member = Member {
            agent: Some(Agent {
                ready: true,
                ..Agent::default()
            }),
            boot_id: "now".to_owned(),
            ..Member::default()
        };
        member.marks.written = Written::of(status, None);
        member
    }

    #[test]
    fn a_ready_node_is_not_good_without_its_primary_or_a_path() {
        assert!(healthy().is_good());
        let mut expired = Status::ready_in("now");
        expired.facts.primary.ready = false;
        expired.facts.primary.hold_expired = true;
        assert!(!reporting(&expired).is_good());
        for ready in [true, false] {
            let mut status = Status::ready_in("now");
            status.facts.paths.push(Path {
                ready,
                ..Path::default()
            });
            assert_eq!(reporting(&status).is_good(), ready);
        }
    }

    #[test]
    fn a_ready_report_is_believed_only_while_everything_vouches_for_it() {
        assert_eq!(healthy().verdict().0, Verdict::Reported(State::Ready));
        type Doubt = fn(&mut Member);
        let doubts: [(Doubt, Verdict); 7] = [
            (|member| member.down = true, Verdict::NodeDown),
            (|member| member.agent = None, Verdict::AgentDead),
            (
                |member| member.agent.as_mut().unwrap().halted = Some("killed".into()),
                Verdict::AgentDead,
            ),
            (
                |member| member.agent.as_mut().unwrap().ready = false,
                Verdict::Unknown,
            ),
            (|member| member.boot_id = "next".into(), Verdict::Unknown),
            (
                |member| member.marks.label = Some("remove".into()),
                Verdict::Unknown,
            ),
            (
                |member| {
                    member
                        .marks
                        .written
                        .annotations
                        .values_mut()
                        .for_each(String::clear)
                },
                Verdict::Unknown,
            ),
        ];
        for (doubt, expected) in doubts {
            let mut member = healthy();
            doubt(&mut member);
            let (verdict, reasons) = member.verdict();
            assert_eq!(
                (verdict, verdict.is_good(), reasons.len()),
                (expected, false, 1)
            );
        }
    }
}
