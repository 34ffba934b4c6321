//! Other CNIs on the node: running beside the primary, or gone but for what they left.

use berth_conflist::chain::Overview;
use berth_dataplane::finding::Severity::{Error, Info, Warning};
use ipnetwork::IpNetwork;

use super::{Case, Code, Outcome, filter, lines, name_of, overlap, set_aside};
use crate::leftovers::{Cni, Item, Leftovers, Tally, is_standalone};

impl Case<'_> {
    /// The config that the runtime takes its pod network from, if that is not the live primary's.
    pub(super) fn intruder(&self) -> Option<&Overview> {
        let source = &self.node.active.as_ref()?.source;
        let first = self
            .node
            .configs
            .iter()
            .find(|config| config.file == *source)?;
        self.live
            .is_some_and(|live| {
                live.file != first.file
                    && (!first.auxiliary
                        || first
                            .primary
                            .is_some_and(|wrapped| Some(wrapped) != live.primary))
            })
            .then_some(first)
    }
}

pub fn by_owner(case: &Case<'_>, outcome: &mut Outcome) {
    let node = case.node;
    let live = case.live.map(name_of).unwrap_or_default();
    let intruder = case.intruder();
    if let Some(first) = intruder {
        let path = node.folders.conf.join(&first.file).display().to_string();
        let owner = case
            .others
            .iter()
            .find(|other| Cni::of(first) == Some(other.cni) && !is_standalone(first));
        let summary = format!(
            "it sorts before {live}'s config, so new pods get {}, which does not run this node",
            name_of(first)
        );
        let evidence = lines(
            [summary]
                .into_iter()
                .chain(owner.into_iter().flat_map(|owner| listing(case, owner))),
        );
        let remedy = owner.map_or_else(|| set_aside(&path), |owner| reset(case, owner));
        outcome.found(Code::LeftoverConfigFirst, Error, path, evidence, remedy);
    }
    for other in case
        .others
        .iter()
        .filter(|other| intruder.and_then(Cni::of) != Some(other.cni))
    {
        let daemons = &other.daemons;
        if daemons.is_empty() {
            dead(case, other, outcome);
            continue;
        }
        // Felix alone is a policy engine, flannel can route for a plain bridge, and Liqo is no primary.
        let has_config = other
            .items
            .iter()
            .any(|item| matches!(item, Item::Config(_)));
        let has_tunnel = other
            .items
            .iter()
            .filter_map(Item::link)
            .any(|link| link.kind != "veth");
        let self_sufficient = case.cni.is_some_and(|cni| cni != Cni::Bridge);
        if case.live.is_some()
            && other.cni != Cni::Liqo
            && (has_config || (has_tunnel && self_sufficient))
        {
            let summary = format!(
                "pods get {live}, but {} runs too: {}",
                other.cni,
                daemons.join(", ")
            );
            let remedy = format!(
                "remove the one that you do not want from the cluster; if that is {}, then: {}",
                other.cni,
                reset(case, other)
            );
            outcome.found(
                Code::TwoCnis,
                Error,
                format!("{live} and {}", other.cni),
                lines([summary].into_iter().chain(listing(case, other))),
                remedy,
            );
        }
    }
}

fn dead(case: &Case<'_>, other: &Leftovers, outcome: &mut Outcome) {
    let harms = harms(case, other);
    let only_files = other
        .items
        .iter()
        .all(|item| matches!(item, Item::File(_) | Item::Config(_)));
    let (code, severity) = match () {
        () if !harms.is_empty() => (Code::LeftoversHarmful, Error),
        () if only_files => (Code::Leftovers, Info),
        () => (Code::Leftovers, Warning),
    };
    let summary = format!(
        "{} does not run here, but left {}",
        other.cni,
        Tally(&other.items)
    );
    let evidence = lines(
        [summary]
            .into_iter()
            .chain(harms)
            .chain(listing(case, other)),
    );
    outcome.found(
        code,
        severity,
        other.cni.to_string(),
        evidence,
        reset(case, other),
    );
}

/// How the leftovers get in the way of the live primary's traffic.
fn harms(case: &Case<'_>, other: &Leftovers) -> Vec<String> {
    let node = case.node;
    let on_links = other.links.iter().flat_map(|&link| node.addresses_of(link));
    let addresses = on_links.map(|address| (address.network, node.describe_address(address)));
    let routes = other
        .items
        .iter()
        .filter_map(Item::route)
        .map(|route| (route.destination, node.describe_route(route)));
    let overlapping = |(network, shown): (IpNetwork, String)| {
        let (kind, range) = overlap::hit(&node.cidrs, network).filter(|_| case.live.is_some())?;
        Some(format!(
            "{shown} takes traffic from the {kind} range {}",
            range.cidr
        ))
    };
    let drops = filter::blocked(case)
        .0
        .into_iter()
        .filter(|block| block.is_among(&other.items));
    let drops = drops.map(|block| format!("{} drops {}", block.place, block.traffic.join(", ")));
    addresses
        .chain(routes)
        .filter_map(overlapping)
        .take(3)
        .chain(drops)
        .collect()
}

/// The first few items of each kind.
fn listing(case: &Case<'_>, other: &Leftovers) -> Vec<String> {
    let kinds = other.items.chunk_by(|one, next| one.kind() == next.kind());
    kinds
        .flat_map(|same| same.iter().take(2))
        .map(|item| format!("{}: {}", item.kind(), item.describe(case.node)))
        .collect()
}

fn reset(case: &Case<'_>, other: &Leftovers) -> String {
    if other.cni == Cni::Cilium {
        return crate::leftovers::CILIUM_CLEANUP.to_owned();
    }
    // `reset` does not ask the API server, so it is given the ranges that decided a route.
    let ranges = case.node.cidrs.pods.found.iter().filter(|range| {
        let mut routes = other.items.iter().filter_map(Item::route);
        routes.any(|route| range.cidr.contains(route.destination.ip()))
    });
    let flags: String = ranges
        .map(|range| format!(" --pod-cidr {}", range.cidr))
        .collect();
    let users = Vec::from_iter(other.users(case.node));
    let first = match users.is_empty() {
        true => String::new(),
        false => format!(
            "delete the pods that still use it ({}), then: ",
            users.join(", ")
        ),
    };
    format!("{first}berth-agent reset --cni {}{flags}", other.cni)
}
