//! The kernel's settings.

use std::collections::{BTreeMap, BTreeSet};

use berth_dataplane::finding::Severity::{Error, Warning};
use berth_dataplane::netlink::{Link, MAIN_TABLE};

use super::{Case, Code, Outcome, word};
use crate::doctor::snapshot::link_setting;
use crate::leftovers::Cni;

const BRIDGE_NETFILTER: &str = "net/bridge/bridge-nf-call-iptables";
const STRICT: u64 = 1;

/// In the form with slashes, as a link's name may hold dots.
fn sysctl(path: &str, value: u64) -> String {
    format!(
        "sysctl -w {}={value}, and keep it in /etc/sysctl.d",
        word(path)
    )
}

pub fn forwarding(case: &Case<'_>, outcome: &mut Outcome) {
    let (node, snapshot) = (case.node, case.snapshot);
    let own = |pod: &&crate::leftovers::Pod| pod.id.is_some();
    let in_use = || {
        node.cidrs
            .pods
            .found
            .iter()
            .map(|range| range.cidr.ip())
            .chain(
                node.pods
                    .iter()
                    .filter(own)
                    .flat_map(|pod| pod.addresses.iter().copied()),
            )
    };
    let has_v6 = in_use().any(|address| address.is_ipv6());
    let has_v4 = !has_v6 || in_use().any(|address| address.is_ipv4());
    let mut switches = Vec::from_iter(has_v6.then(|| "net/ipv6/conf/all/forwarding".to_owned()));
    if has_v4 && snapshot.setting("net/ipv4/ip_forward") != Some(1) {
        switches.push("net/ipv4/ip_forward".to_owned());
    } else if has_v4 {
        let uplinks = node
            .uplinks()
            .filter_map(|uplink| node.links.get(&uplink.link));
        let routed = case
            .own_links()
            .chain(uplinks)
            .filter(|link| link.controller.is_none() && link.up);
        switches.extend(BTreeSet::from_iter(
            routed.map(|link| link_setting(&link.name, "forwarding")),
        ));
    }
    for path in switches
        .into_iter()
        .filter(|path| snapshot.setting(path) == Some(0))
    {
        outcome.found(
            Code::ForwardingOff,
            Error,
            &path,
            "it is 0, so the node routes nothing for its pods there",
            sysctl(&path, 1),
        );
    }

    let has_services = node.ruleset.tables.iter().any(|table| {
        table.id.name == "kube-proxy"
            || table
                .chains
                .iter()
                .any(|chain| chain.name == "KUBE-SERVICES")
    });
    if case.uses_bridge() && has_services && snapshot.setting(BRIDGE_NETFILTER) != Some(1) {
        let state = if snapshot.setting(BRIDGE_NETFILTER).is_some() {
            "it is 0"
        } else {
            "br_netfilter is not loaded"
        };
        let evidence =
            format!("{state}, so a Service fails whenever its pod is on the caller's node");
        outcome.found(
            Code::BridgeNetfilterOff,
            Error,
            BRIDGE_NETFILTER,
            evidence,
            format!("modprobe br_netfilter && {}", sysctl(BRIDGE_NETFILTER, 1)),
        );
    }
}

/// Strict filtering drops a packet that arrives by another link than its answer would leave by.
pub fn reverse_path(case: &Case<'_>, outcome: &mut Outcome) {
    let (node, snapshot) = (case.node, case.snapshot);
    let all = snapshot.setting("net/ipv4/conf/all/rp_filter");
    let is_strict =
        |link: &Link| snapshot.link_setting(&link.name, "rp_filter").max(all) == Some(STRICT);
    let mut dropping = BTreeMap::new();

    let main = (node.routes.iter())
        .filter(|route| route.table == MAIN_TABLE && route.destination.is_ipv4());
    let has_host_ports = node.pods.iter().any(|pod| !pod.mappings.is_empty());
    let is_dead = |link: &Link| case.is_others(link.index);
    for route in main.filter(|route| !route.is_default() || has_host_ports) {
        let best = node
            .preferred_route(route.destination)
            .filter(|best| best.link != route.link);
        let (Some(best), Some(link)) = (best, node.link_of(route)) else {
            continue;
        };
        // A rule that routes by source address gives each link its own way back.
        let by_source = || {
            node.policy_rules
                .iter()
                .filter_map(|rule| rule.source)
                .any(|source| {
                    node.addresses_of(link.index)
                        .any(|own| source.contains(own.ip()))
                })
        };
        if !dropping.contains_key(&link.name)
            && is_strict(link)
            && !is_dead(link)
            && !node.link_of(best).is_some_and(is_dead)
            && !by_source()
        {
            let evidence = format!(
                "what arrives on it from {} is dropped, as the answer would take {}",
                route.destination,
                node.describe_route(best)
            );
            dropping.insert(&link.name, evidence);
        }
    }
    for link in case
        .liqo_links()
        .filter(|link| is_strict(link) && !is_dead(link))
    {
        if !node
            .routes_over(link.index)
            .any(|route| route.gateway.is_some())
        {
            dropping.insert(
                &link.name,
                "no route leads back over it, so what remote pods send is dropped".to_owned(),
            );
        }
    }
    if case.cni == Some(Cni::Cilium) {
        let unrouted = |link: &&Link| {
            link.name.starts_with("lxc")
                && is_strict(link)
                && !node
                    .routes_over(link.index)
                    .any(|route| route.destination.is_ipv4())
        };
        let first = node.links.values().find(unrouted);
        dropping.extend(first.map(|link| (&link.name, "Cilium routes its pods over cilium_host, so what they send on their own links is dropped".to_owned())));
    }
    for (link, evidence) in dropping {
        outcome.found(
            Code::RpFilterStrict,
            Warning,
            format!("link {link}"),
            format!("rp_filter is strict: {evidence}"),
            sysctl(&link_setting(link, "rp_filter"), 2),
        );
    }
}

pub fn conntrack(case: &Case<'_>, outcome: &mut Outcome) {
    const LIMIT: &str = "net/netfilter/nf_conntrack_max";
    let (Some(count), Some(limit)) = (
        case.snapshot.setting("net/netfilter/nf_conntrack_count"),
        case.snapshot.setting(LIMIT),
    ) else {
        return outcome.unknown("connection tracking is not loaded");
    };
    // A limit of 0 is none.
    if let Some(percent @ 90..) = count.saturating_mul(100).checked_div(limit) {
        let evidence = format!(
            "it holds {count} of {limit} connections; once it is full, new ones are dropped"
        );
        let remedy = format!(
            "{}; kube-proxy resets it to its conntrack.maxPerCore",
            sysctl(LIMIT, limit.saturating_mul(2))
        );
        outcome.found(
            Code::ConntrackFull,
            if percent >= 99 { Error } else { Warning },
            "the conntrack table",
            evidence,
            remedy,
        );
    }
}
