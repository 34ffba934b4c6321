//! What the checks share.

use std::collections::BTreeSet;

use berth_conflist::chain::Overview;
use berth_dataplane::netlink::{Link, Route};

use crate::doctor::snapshot::Snapshot;
use crate::firewall::Tracer;
use crate::leftovers::{Cni, Item, Leftovers, Observed, Pod};

/// A snapshot, sorted by owner. The checks share it, so that one cause gives one finding.
pub struct Case<'a> {
    pub snapshot: &'a Snapshot,
    pub node: &'a Observed,
    /// The config of the primary that is meant to serve the node.
    pub live: Option<&'a Overview>,
    pub cni: Option<Cni>,
    /// The live primary's things.
    pub own: Vec<Item>,
    /// The things of each other CNI that has some, whether or not it still runs.
    pub others: Vec<Leftovers>,
    pub tracer: Tracer<'a>,
    own_link_indexes: BTreeSet<u32>,
}

impl<'a> Case<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let node = &snapshot.node;
        let live = node.live(None);
        let cni = live.and_then(Cni::of);
        let has_config = |cni| node.candidates().any(|config| Cni::of(config) == Some(cni));
        let mut others: Vec<Leftovers> = Vec::new();
        for other in [
            Cni::Canal,
            Cni::Calico,
            Cni::Flannel,
            Cni::Weave,
            Cni::Kindnet,
            Cni::Cilium,
            Cni::Liqo,
            Cni::Bridge,
        ] {
            // Only its config tells Canal from Calico beside flannel.
            if Some(other) == cni || (other == Cni::Canal && !has_config(other)) {
                continue;
            }
            let mut parts = other.parts();
            parts.retain(|part| others.iter().all(|earlier| !earlier.parts.contains(part)));
            let found = Leftovers::of_parts(other, parts, node, live);
            // A bare cni0 is no sign of flannel.
            let only_bridge = |item: &Item| matches!(item, Item::Link(link) if link.name == "cni0" || link.controller.is_some());
            if found.certain
                && !found
                    .items
                    .iter()
                    .all(|item| other == Cni::Flannel && only_bridge(item))
            {
                others.push(found);
            }
        }
        let found = cni.map(|cni| Leftovers::find(cni, node, None));
        let (own, own_link_indexes) = found.map(|own| (own.items, own.links)).unwrap_or_default();
        Self {
            snapshot,
            node,
            live,
            cni,
            own,
            others,
            tracer: Tracer::new(&node.ruleset.tables),
            own_link_indexes,
        }
    }

    /// Those of the other CNIs that no daemon keeps going.
    pub fn dead(&self) -> impl Iterator<Item = &Leftovers> {
        self.others.iter().filter(|other| other.daemons.is_empty())
    }

    /// Whether the pod is the cluster's: the runtime has a record of it, or it is behind a link of the primary's.
    pub fn is_own(&self, pod: &Pod) -> bool {
        pod.id.is_some()
            || pod
                .link
                .is_some_and(|link| self.own_link_indexes.contains(&link))
    }

    /// Whether the link is another CNI's than the live primary's.
    pub fn is_others(&self, link: u32) -> bool {
        self.others.iter().any(|other| other.links.contains(&link))
    }

    pub fn own_links(&self) -> impl Iterator<Item = &Link> {
        self.own.iter().filter_map(Item::link)
    }

    pub fn own_routes(&self) -> impl Iterator<Item = &Route> {
        self.own.iter().filter_map(Item::route)
    }

    /// The links that wrap pod traffic for other nodes.
    pub fn tunnels(&self) -> impl Iterator<Item = &Link> {
        self.own_links()
            .filter(|link| link.up && crate::leftovers::is_tunnel(link))
    }

    pub fn liqo_links(&self) -> impl Iterator<Item = &Link> {
        self.node
            .links
            .values()
            .filter(|link| link.name.starts_with("liqo."))
    }
}

/// A config's CNI, or else the type of its first plugin.
pub fn name_of(config: &Overview) -> String {
    Cni::of(config).map_or_else(
        || config.kinds().next().unwrap_or_default().to_owned(),
        |cni| cni.to_string(),
    )
}
