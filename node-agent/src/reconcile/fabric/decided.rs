//! Which of the configured networks the node takes on.

use std::collections::BTreeMap;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

use super::health::Obstacle;
use super::input::{Input, Member};
use super::intent::Intent;
use super::ranges::Taken;
use crate::config::Fabric;
use crate::reconcile::Pass;

/// What was last decided, kept so that an agent that restarts changes nothing before it knows better.
#[derive(Default, Serialize, Deserialize)]
pub struct Decided {
    pub fabrics: BTreeMap<String, Intent>,
    pub prefixes: Vec<IpNetwork>,
}

impl Decided {
    pub fn member(&self) -> Option<Member> {
        let ends = (self.fabrics.iter()).filter_map(|(name, intent)| {
            Some((name.clone(), intent.end.as_ref()?.endpoint.clone()))
        });
        Member::new(self.prefixes.clone(), ends.collect())
    }
}

/// Takes the configured networks if they are free. Otherwise the fabric stays as it was.
pub fn vet(
    fabric: &Fabric,
    earlier: Option<&Intent>,
    input: &Input,
    taken: &Taken,
    pass: &Pass<'_>,
) -> (Option<Intent>, Option<Obstacle>) {
    if input.node.is_empty() {
        let remedy = "run the agent with --node-name, or take the fabric out of the config";
        let obstacle = Obstacle::new("fabric-refused", "fabrics need Kubernetes", remedy);
        return (earlier.cloned(), Some(obstacle));
    }
    if let Some(clash) = taken.clash(&fabric.cidrs) {
        let remedy = "take that network out of the fabric's cidrs, or have the gateway translate it to a free one";
        let obstacle = Obstacle::new("fabric-refused", clash, remedy);
        return (
            earlier.filter(|earlier| earlier.vetted).cloned(),
            Some(obstacle),
        );
    }
    let same = earlier.filter(|earlier| earlier.cidrs == fabric.cidrs);
    if input.ranges.is_none() && same.is_none() {
        let reason = "its networks have not been checked against the cluster's yet".to_owned();
        return (
            earlier.cloned(),
            Some(Obstacle {
                reason,
                finding: None,
            }),
        );
    }
    let intent = Intent {
        cidrs: fabric.cidrs.clone(),
        vetted: pass.facts.primary.ready || same.is_some_and(|same| same.vetted),
        ..earlier.cloned().unwrap_or_default()
    };
    (Some(intent), None)
}
