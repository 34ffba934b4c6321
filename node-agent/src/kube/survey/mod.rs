//! Every node and its agent, from a workstation.

mod agent;
mod member;

use std::collections::BTreeMap;
use std::fmt::Debug;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::{NamespaceResourceScope, Resource as Kind};
use kube::api::ListParams;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use self::agent::{Agent, node_of};
pub use self::member::{Member, Verdict};
use crate::kube::client::Failure;
use crate::kube::each;

const AGENTS: &str = "app.kubernetes.io/name=berth,app.kubernetes.io/component=agent";

/// Where to look.
pub struct Scope {
    pub client: Client,
    /// The agents' namespace; `None` for all.
    pub namespace: Option<String>,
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

fn shortfall(set: &DaemonSet) -> u32 {
    set.status.as_ref().map_or(0, |status| {
        u32::try_from(status.desired_number_scheduled - status.current_number_scheduled)
            .unwrap_or(0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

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
}
