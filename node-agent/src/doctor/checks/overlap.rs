//! Routes and addresses in the cluster's ranges that are no CNI's.

use std::collections::{BTreeMap, HashSet};

use berth_dataplane::finding::Severity;
use berth_dataplane::netlink::{MAIN_TABLE, Route, RouteKind};
use berth_dataplane::primary::BIRD_ROUTE;
use ipnetwork::IpNetwork;
use nix::libc::RTPROT_KERNEL;

use super::{Case, Code, Outcome, lines, word};
use crate::host::cidrs::{Cidrs, Range, covers, overlap};
use crate::leftovers::{Cni, Item};

/// The priority of the policy rule for the main table.
const MAIN_RULE: u32 = 32766;
/// Links on which kube-proxy, kube-router and NodeLocal DNSCache put service addresses.
const SERVICE_LINKS: [&str; 3] = ["kube-ipvs0", "kube-dummy-if", "nodelocaldns"];

/// The first range that shares addresses with `network`, and its kind.
pub fn hit(cidrs: &Cidrs, network: IpNetwork) -> Option<(&'static str, &Range)> {
    let pods = cidrs.pods.found.iter().map(|range| ("pod", range));
    let mut ranges = pods.chain(cidrs.services.found.iter().map(|range| ("service", range)));
    ranges.find(|(_, range)| overlap(range.cidr, network))
}

pub fn ranges(case: &Case<'_>, outcome: &mut Outcome) {
    let node = case.node;
    let mut cidrs = node.cidrs.clone();
    for (kind, ranges) in [("pod", &cidrs.pods), ("service", &cidrs.services)] {
        if ranges.found.is_empty() {
            outcome.unknown(format!(
                "the {kind} range was not found on this node; pass --{kind}-cidr"
            ));
        }
    }
    if !cidrs.pods.found.is_empty() && case.live.is_some() && case.cni.is_none() {
        outcome.unknown("this primary's own routes in the pod range cannot be told from others");
        cidrs.pods.found.clear();
    }

    let items = || {
        case.own
            .iter()
            .chain(case.others.iter().flat_map(|other| &other.items))
    };
    let uplinks: Vec<_> = node.uplinks().map(|address| address.link).collect();
    let to_namespaces = node
        .links
        .values()
        .filter(|link| link.kind == "veth" && link.peer.is_some_and(|peer| peer.netns.is_some()));
    let to_pods = to_namespaces.filter(|link| !uplinks.contains(&link.index));
    let for_services = node
        .links
        .values()
        .filter(|link| SERVICE_LINKS.contains(&link.name.as_str()));
    let known: HashSet<_> = items()
        .filter_map(Item::link)
        .chain(to_pods)
        .chain(for_services)
        .map(|link| link.index)
        .collect();
    let key = |route: &Route| (route.destination, route.gateway, route.link, route.protocol);
    let claimed: HashSet<_> = items().filter_map(Item::route).map(key).collect();
    // A VPN's table can be consulted for every packet before the main one.
    let first = node
        .policy_rules
        .iter()
        .filter(|rule| rule.priority < MAIN_RULE && rule.mark.is_none() && rule.source.is_none());
    let first = first.filter(|rule| {
        rule.destination
            .is_none_or(|destination| hit(&cidrs, destination).is_some())
    });
    let tables: HashSet<_> = first.map(|rule| rule.table).chain([MAIN_TABLE]).collect();

    let has_own_bird = node.has_own_bird();
    let mut by_link: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for address in node
        .addresses
        .iter()
        .filter(|address| !known.contains(&address.link))
    {
        if let Some((kind, range)) = hit(&cidrs, address.network) {
            let name = node.link_name(address.link);
            let remedy = match uplinks.contains(&address.link) {
                true => {
                    format!("give the cluster a {kind} range that the node's network does not use")
                }
                false => format!(
                    "renumber that network, or if nothing uses it: ip address del {} dev {}",
                    address.network,
                    word(&name)
                ),
            };
            let shown = format!("address {}", node.describe_address(address));
            by_link.entry(format!("link {name}")).or_default().push((
                Severity::Error,
                shown,
                kind,
                range,
                remedy,
            ));
        }
    }
    for route in node
        .routes
        .iter()
        .filter(|route| tables.contains(&route.table) && route.protocol != RTPROT_KERNEL)
    {
        // A VPN's two halves of the default route are no more specific than it.
        if route.destination.prefix() < 8
            || route.kind == RouteKind::Throw
            || route.link.is_some_and(|link| known.contains(&link))
            || claimed.contains(&key(route))
        {
            continue;
        }
        let Some((kind, range)) = hit(&cidrs, route.destination)
            .filter(|(kind, _)| !case.expects(route, kind, has_own_bird))
        else {
            continue;
        };
        let shown = node.describe_route(route);
        let (severity, remedy) =
            match covers(range.cidr, route.destination) || route.table != MAIN_TABLE {
                true => (
                    Severity::Error,
                    format!("unless it is meant: ip route del {route}"),
                ),
                false => (
                    Severity::Info,
                    format!(
                        "nothing, unless hosts behind that route have addresses in {}",
                        range.cidr
                    ),
                ),
            };
        let object = route.link.map_or("routes".to_owned(), |link| {
            format!("link {}", node.link_name(link))
        });
        by_link.entry(object).or_default().push((
            severity,
            format!("route {shown}"),
            kind,
            range,
            remedy,
        ));
    }
    for (object, mut overlaps) in by_link {
        overlaps.sort_by_key(|(severity, ..)| std::cmp::Reverse(*severity));
        let evidence = overlaps.iter().map(|(_, shown, kind, range, _)| {
            format!(
                "{shown} overlaps the {kind} range {} (from {})",
                range.cidr, range.source
            )
        });
        if let Some((severity, .., remedy)) = overlaps.first() {
            outcome.found(
                Code::CidrOverlap,
                *severity,
                object,
                lines(evidence),
                remedy,
            );
        }
    }
}

impl Case<'_> {
    /// Whether the live primary works with routes like this one, though it does not mark them.
    fn expects(&self, route: &Route, kind: &str, has_own_bird: bool) -> bool {
        match self.cni {
            // A plain bridge relies on an administrator's routes to the other nodes.
            Some(Cni::Bridge | Cni::Cilium) => {
                kind == "pod" && (route.protocol != BIRD_ROUTE || has_own_bird)
            }
            // Calico advertises the service range from such a route.
            Some(Cni::Calico) => route.protocol == BIRD_ROUTE && route.kind == RouteKind::BlackHole,
            _ => false,
        }
    }
}
