//! Taking berth off a whole cluster. Each step can be repeated, so an interrupted run is simply run again.
//!
//! The agents hand their nodes back, then stop, and only then lose the label that keeps them from installing again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::{StreamExt, stream};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::DeleteParams;
use kube::{Api, ResourceExt};
use serde::Serialize;

use super::client::{Failure, NOT_FOUND, Retry, ask};
use super::marks::{DEFAULT_TAINT, Marks, State, Written};
use super::survey::{Member, Scope, Verdict};
use crate::config::Mode;

/// The chart's `startupTaint`, on the agents' pod template.
const TAINT_ANNOTATION: &str = "berth.cni/startup-taint";
const POLL: Duration = Duration::from_millis(500);
/// How long agents may take to stop, beyond the time allowed for handing back.
const STOPPING: Duration = Duration::from_secs(60);
const NODES_AT_ONCE: usize = 16;
const ATTEMPTS: usize = 5;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    /// The nodes whose agents verified that nothing is left.
    pub handed_back: Vec<String>,
    /// The other nodes, with what is left on each, or why that is not known.
    pub left: BTreeMap<String, Vec<String>>,
    /// The same for nodes that an earlier run went past with `--force`. They fail nothing.
    pub skipped: BTreeMap<String, Vec<String>>,
    pub reached: Stage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    /// A node was down, and nothing was changed.
    #[default]
    Refused,
    /// The nodes are labelled, and the agents still run.
    HandingBack,
    /// The agents and the Nodes' marks are gone, but for a note on each node that was not handed back.
    Done,
}

pub struct Removal {
    pub scope: Scope,
    pub timeout: Duration,
    pub force: bool,
}

impl Removal {
    pub async fn run(&self) -> anyhow::Result<Outcome> {
        let members = self.scope.members().await?;
        let mut outcome = Outcome::of(members.iter().filter(|member| member.down));
        if !outcome.left.is_empty() && !self.force {
            return Ok(outcome);
        }
        let mut sets = Vec::new();
        self.scope
            .each_labelled(|set: DaemonSet| sets.push(set))
            .await?;
        // Agents that cannot be stopped would install again as soon as the label went.
        if let Some(member) = members.iter().find(|member| seems_to_run(member)) {
            anyhow::ensure!(
                !sets.is_empty() || self.force,
                "an agent reports from {}, but berth's DaemonSet was not found; check --namespace, or add --force",
                member.name
            );
        }
        let patience = if sets.is_empty() {
            Duration::ZERO
        } else {
            self.timeout
        };
        outcome = self.hand_back(members, patience).await?;
        if !outcome.left.is_empty() && !self.force {
            return Ok(outcome);
        }
        let taint = self
            .delete_daemon_sets(sets)
            .await
            .context("cannot delete the agents' DaemonSet")?;
        let members = self.await_agents_gone().await?;
        // A node may have joined meanwhile. For the others, a stopping agent's last report says less.
        for (node, left) in Outcome::of(&members).left {
            outcome.left.entry(node).or_insert(left);
        }
        outcome
            .handed_back
            .retain(|node| !outcome.left.contains_key(node));
        self.for_each(members.iter(), async |nodes, node, marks| {
            marks.untaint(nodes, node, &taint).await?;
            marks
                .write(nodes, node, &outcome.note_for(node, self.force))
                .await?;
            marks.set_label(nodes, node, None).await
        })
        .await?;
        outcome.reached = Stage::Done;
        Ok(outcome)
    }

    async fn hand_back(
        &self,
        mut members: Vec<Member>,
        patience: Duration,
    ) -> anyhow::Result<Outcome> {
        let began = Instant::now();
        loop {
            let concerned = members
                .iter()
                .filter(|member| member.verdict().0 != Verdict::NotInstalled);
            self.for_each(concerned, async |nodes, node, marks| {
                marks.set_label(nodes, node, Some(Mode::Remove)).await
            })
            .await?;
            members = self.look_again().await?;
            let awaited = |member: &Member| !member.down && left_on(member).is_some();
            if !members.iter().any(awaited) || began.elapsed() > patience {
                return Ok(Outcome {
                    reached: Stage::HandingBack,
                    ..Outcome::of(&members)
                });
            }
        }
    }

    /// Returns the key of the start-up taint, which nobody will remove from now on.
    async fn delete_daemon_sets(&self, sets: Vec<DaemonSet>) -> Result<String, Failure> {
        let mut taint = None;
        for set in sets {
            let api = Api::<DaemonSet>::namespaced(
                self.scope.client.clone(),
                &set.namespace().unwrap_or_default(),
            );
            // In the background: foreground deletion is a finalizer that waits for pods on dead nodes.
            ask(api.delete_opt(&set.name_any(), &DeleteParams::background())).await?;
            taint = set.spec.and_then(|spec| {
                spec.template
                    .metadata?
                    .annotations?
                    .remove(TAINT_ANNOTATION)
            });
        }
        Ok(taint.unwrap_or_else(|| DEFAULT_TAINT.to_owned()))
    }

    async fn await_agents_gone(&self) -> anyhow::Result<Vec<Member>> {
        let began = Instant::now();
        loop {
            let members = self.look_again().await?;
            let late = began.elapsed() > STOPPING;
            let mut lingering = members
                .iter()
                .filter_map(|member| Some((member, member.agent.as_ref()?)));
            if !late && lingering.clone().any(|(member, _)| !member.down) {
                continue;
            }
            if self.force {
                // No kubelet will confirm these, and they would hold up their namespace's deletion.
                for (_, agent) in lingering {
                    let pods = Api::<Pod>::namespaced(self.scope.client.clone(), &agent.namespace);
                    ask(pods.delete_opt(&agent.name, &DeleteParams::default().grace_period(0)))
                        .await?;
                }
            } else if let Some((member, agent)) = lingering.next() {
                anyhow::bail!(
                    "every node is handed back, but pod {} on {} has not stopped; run this again, or add --force",
                    agent.name,
                    member.name
                );
            }
            return Ok(members);
        }
    }

    async fn look_again(&self) -> Result<Vec<Member>, Failure> {
        tokio::time::sleep(POLL).await;
        self.scope.members().await
    }

    /// Changes some Nodes, several at once, reading one again when a write to it fails.
    async fn for_each(
        &self,
        members: impl Iterator<Item = &Member>,
        change: impl AsyncFn(&Api<Node>, &str, &mut Marks) -> Result<(), Failure>,
    ) -> anyhow::Result<()> {
        let nodes = Api::<Node>::all(self.scope.client.clone());
        let one = async |member: &Member| {
            let (mut marks, mut retry) = (member.marks.clone(), Retry::default());
            for attempt in 1.. {
                match change(&nodes, &member.name, &mut marks).await {
                    Err(failure) if failure.code() == Some(NOT_FOUND) => break,
                    Err(failure) if attempt == ATTEMPTS => {
                        return Err(failure)
                            .with_context(|| format!("cannot update node {}", member.name));
                    }
                    Err(_) => retry.pause().await,
                    Ok(()) => break,
                }
                if let Ok(node) = ask(nodes.get(&member.name)).await {
                    marks = Marks::of(&node);
                }
            }
            Ok(())
        };
        let mut changes = stream::iter(members)
            .map(one)
            .buffer_unordered(NODES_AT_ONCE);
        while changes.next().await.transpose()?.is_some() {}
        Ok(())
    }
}

impl Outcome {
    fn of<'a>(members: impl IntoIterator<Item = &'a Member>) -> Self {
        let mut outcome = Self::default();
        for member in members {
            if let Some(left) = member.left().filter(|left| left.forced) {
                outcome.skipped.insert(member.name.clone(), left.reasons);
                continue;
            }
            match left_on(member) {
                Some(left) => drop(outcome.left.insert(member.name.clone(), left)),
                None if member.report().is_some() => outcome.handed_back.push(member.name.clone()),
                None => {}
            }
        }
        outcome
    }

    /// What stays on a Node, so that a later run does not take it for clean.
    fn note_for(&self, node: &str, force: bool) -> Written {
        match (self.left.get(node), self.skipped.get(node)) {
            (Some(left), _) => Written::left_behind(left, force),
            (None, Some(left)) => Written::left_behind(left, true),
            (None, None) => Written::default(),
        }
    }
}

fn seems_to_run(member: &Member) -> bool {
    let state = member.report().map(|report| report.state);
    !matches!(state, None | Some(State::Removed | State::AgentStopped))
}

/// `None` when the node holds nothing of berth's.
fn left_on(member: &Member) -> Option<Vec<String>> {
    if let Some(left) = member.left() {
        return Some(left.reasons);
    }
    let never_ran = member.marks.written.is_empty() && !member.agent_has_run();
    // While the label stands nothing installs again, so this holds whatever became of the agent.
    let labelled = member.marks.label.as_deref() == Some(Mode::Remove.as_str());
    let removed = labelled
        && member
            .report()
            .is_some_and(|report| report.state == State::Removed);
    if never_ran || removed {
        return None;
    }
    Some(match member.verdict() {
        (Verdict::Reported(State::Removing), left) if !left.is_empty() => left,
        (verdict, mut reasons) => {
            reasons.insert(
                0,
                format!("{verdict}: berth's chain, plugin and rules may all remain"),
            );
            reasons
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::Status;

    #[test]
    fn a_node_that_was_not_handed_back_is_named_by_every_later_run() {
        let mut member = Member::default();
        member.marks.written = Written::of(&Status::ready_in("a"), None);
        let first = Outcome::of([&member]).left;
        assert_eq!(first.len(), 1);
        for (force, accepted) in [(false, false), (true, true), (false, true)] {
            member.marks.written = Outcome::of([&member]).note_for(&member.name, force);
            let Outcome { left, skipped, .. } = Outcome::of([&member]);
            let (named, other) = if accepted {
                (skipped, left)
            } else {
                (left, skipped)
            };
            assert_eq!((&named, other.len()), (&first, 0));
            assert_eq!(
                (member.verdict().0, member.is_good()),
                (Verdict::LeftBehind, false)
            );
        }
    }
}
