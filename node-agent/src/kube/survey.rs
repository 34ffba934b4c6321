//! Every node's state, from a workstation.
//!
//! An idle agent writes nothing, so its report is believed only while kubelet vouches for the agent and the boot.

use std::collections::BTreeMap;
use std::fmt::{self, Debug};

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, Node, Pod};
use k8s_openapi::{NamespaceResourceScope, Resource as Kind};
use kube::api::ListParams;
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::client::{Failure, ask};
use super::marks::{Left, MODE_LABEL, Marks, Report, State};
use crate::config::Mode;

const AGENTS: &str = "app.kubernetes.io/name=berth,app.kubernetes.io/component=agent";
const PAGE: u32 = 250;

/// Where to look.
pub struct Scope {
    pub client: Client,
    /// The agents' namespace; `None` for all.
    pub namespace: Option<String>,
}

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

/// An agent's pod.
#[derive(Clone, Debug, Default)]
pub struct Agent {
    pub namespace: String,
    pub name: String,
    pub terminating: bool,
    pub has_run: bool,
    /// Why its container is not running.
    halted: Option<String>,
    ready: bool,
    /// The chart's `mode` is `remove`.
    removes: bool,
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

impl Scope {
    pub async fn members(&self) -> Result<Vec<Member>, Failure> {
        let mut agents: BTreeMap<String, Agent> = BTreeMap::new();
        self.each_labelled(|pod: Pod| {
            let agent = Agent::of(&pod);
            // During a rollout, a node's next pod counts before its last.
            if let Some(node) =
                node_of(&pod).filter(|node| !agent.terminating || !agents.contains_key(node))
            {
                agents.insert(node, agent);
            }
        })
        .await?;
        let mut members = Vec::new();
        each(
            Api::all(self.client.clone()),
            ListParams::default(),
            |node: Node| {
                members.push(Member::of(&node, agents.remove(&node.name_any())));
            },
        )
        .await?;
        Ok(members)
    }

    /// How many nodes the DaemonSet selects and has no pod for.
    pub async fn agents_missing(&self) -> Result<u32, Failure> {
        let mut missing = 0;
        self.each_labelled(|set: DaemonSet| missing += shortfall(&set))
            .await?;
        Ok(missing)
    }

    /// Visits the objects that carry the agents' labels.
    pub(super) async fn each_labelled<K>(&self, visit: impl FnMut(K)) -> Result<(), Failure>
    where
        K: Kind<Scope = NamespaceResourceScope>
            + Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
        K: Clone + DeserializeOwned + Debug,
    {
        let api = match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        };
        each(api, ListParams::default().labels(AGENTS), visit).await
    }
}

/// Visits a list a page at a time.
pub async fn each<K>(
    api: Api<K>,
    params: ListParams,
    mut visit: impl FnMut(K),
) -> Result<(), Failure>
where
    K: Clone + DeserializeOwned + Debug,
{
    let mut params = params.limit(PAGE);
    loop {
        let page = ask(api.list(&params)).await?;
        page.items.into_iter().for_each(&mut visit);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}

fn shortfall(set: &DaemonSet) -> u32 {
    set.status.as_ref().map_or(0, |status| {
        u32::try_from(status.desired_number_scheduled - status.current_number_scheduled)
            .unwrap_or(0)
    })
}

/// Until it is scheduled, a DaemonSet's pod names its node only in its affinity.
fn node_of(pod: &Pod) -> Option<String> {
    let spec = pod.spec.as_ref()?;
    spec.node_name.clone().or_else(|| {
        let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
        let terms = &affinity
            .required_during_scheduling_ignored_during_execution
            .as_ref()?
            .node_selector_terms;
        terms
            .first()?
            .match_fields
            .as_ref()?
            .first()?
            .values
            .as_ref()?
            .first()
            .cloned()
    })
}

impl Agent {
    fn of(pod: &Pod) -> Self {
        let status = pod.status.clone().unwrap_or_default();
        let conditions = status.conditions.unwrap_or_default();
        let container = status
            .container_statuses
            .into_iter()
            .flatten()
            .find(|each| each.name == "agent");
        let container = container.unwrap_or_default();
        let state = container.state.unwrap_or_default();
        let ended = state
            .terminated
            .or(container.last_state.and_then(|last| last.terminated));
        let waiting = state
            .waiting
            .map(|waiting| words([waiting.reason, waiting.message]));
        let unscheduled = conditions.iter().find(|each| each.type_ == "PodScheduled");
        let cause = (ended.as_ref().map(last_words))
            .or(waiting)
            .or_else(|| unscheduled?.message.clone())
            .unwrap_or_else(|| words([status.phase, status.message]));
        Self {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            terminating: pod.metadata.deletion_timestamp.is_some(),
            has_run: state.running.is_some() || ended.is_some(),
            halted: state.running.is_none().then_some(cause),
            ready: conditions
                .iter()
                .any(|each| each.type_ == "Ready" && each.status == "True"),
            removes: pod
                .annotations()
                .get(MODE_LABEL)
                .is_some_and(|mode| mode == Mode::Remove.as_str()),
        }
    }

    fn logs(&self) -> String {
        format!("kubectl -n {} logs {}", self.namespace, self.name)
    }
}

fn last_words(ended: &ContainerStateTerminated) -> String {
    let last_line = ended
        .message
        .as_deref()
        .and_then(|log| log.trim_end().lines().last());
    words([
        Some(format!("exit code {}", ended.exit_code)),
        ended.reason.clone(),
        last_line.map(str::to_owned),
    ])
}

fn words<const N: usize>(parts: [Option<String>; N]) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join(": ")
}

impl Member {
    fn of(node: &Node, agent: Option<Agent>) -> Self {
        let status = node.status.as_ref();
        let mut conditions = status
            .into_iter()
            .flat_map(|status| &status.conditions)
            .flatten();
        Self {
            name: node.name_any(),
            marks: Marks::of(node),
            agent,
            down: conditions.any(|each| each.type_ == "Ready" && each.status == "Unknown"),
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
    fn selected_nodes_without_a_pod_are_counted() {
        for (desired, current, missing) in [(3, 3, 0), (3, 1, 2), (1, 2, 0)] {
            let mut set = DaemonSet::default();
            let status = set.status.insert(Default::default());
            status.desired_number_scheduled = desired;
            status.current_number_scheduled = current;
            assert_eq!(shortfall(&set), missing);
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
