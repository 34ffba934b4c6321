//! An agent's pod, as its kubelet describes it.

use std::fmt::Debug;

use k8s_openapi::api::core::v1::{ContainerStateTerminated, Pod};
use kube::ResourceExt;

use crate::config::Mode;
use crate::kube::marks::MODE_LABEL;
use crate::kube::objects::is_ready;

/// An agent's pod.
#[derive(Clone, Debug, Default)]
pub struct Agent {
    pub namespace: String,
    pub name: String,
    pub terminating: bool,
    pub has_run: bool,
    /// Why its container is not running.
    pub halted: Option<String>,
    pub ready: bool,
    /// The chart's `mode` is `remove`.
    pub removes: bool,
}

/// Until it is scheduled, a DaemonSet's pod names its node only in its affinity.
pub fn node_of(pod: &Pod) -> Option<String> {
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
    pub fn of(pod: &Pod) -> Self {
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
            ready: is_ready(pod),
            removes: pod
                .annotations()
                .get(MODE_LABEL)
                .is_some_and(|mode| mode == Mode::Remove.as_str()),
        }
    }

    pub fn logs(&self) -> String {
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
