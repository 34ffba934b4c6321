//! The kernel's modules and settings.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use berth_dataplane::finding::Severity::{Error, Info, Warning};
use berth_dataplane::netlink::{Link, MAIN_TABLE, Route};
use berth_dataplane::primary::IPIP;

use super::{Case, Code, Outcome, lines, word};
use crate::doctor::snapshot::link_setting;
use crate::host::kernel::Module;
use crate::leftovers::{Cni, bridge_of};

const BRIDGE_NETFILTER: &str = "net/bridge/bridge-nf-call-iptables";
const STRICT: u64 = 1;

pub fn modules(case: &Case<'_>, outcome: &mut Outcome) {
    let modules = match &case.snapshot.modules {
        Ok(modules) => modules,
        Err(error) => return outcome.unknown(error),
    };
    let mut needed = vec![
        ("veth", Error, "pods' links"),
        ("nf_conntrack", Error, "Services and hostPorts"),
        ("nf_nat", Error, "Services and hostPorts"),
    ];
    needed.push(("nf_tables", Warning, "berth and iptables-nft"));
    if case.uses_bridge() {
        needed.push(("bridge", Error, "the pods' bridge"));
    }
    if matches!(case.cni, Some(Cni::Calico | Cni::Canal | Cni::Weave)) {
        needed.push(("ip_set", Error, "network policy"));
    }
    // Which tunnel a primary wants shows only when it fails to come up.
    if case.snapshot.pending.is_some() {
        needed.push(("vxlan", Warning, "a VXLAN overlay"));
        needed.extend((case.cni == Some(Cni::Calico)).then_some((
            "ipip",
            Warning,
            "Calico in IPIP mode",
        )));
    }
    if !case.node.daemons(&Cni::Liqo.parts()).is_empty() {
        needed.push(("geneve", Error, "Liqo's tunnels"));
    }
    // Liqo before 1.0 and Weave bring their own legacy iptables.
    if case.cni == Some(Cni::Weave)
        || case.runs("liqonet")
        || case.node.link_named("liqo.vxlan").is_some()
    {
        needed.push(("ip_tables", Warning, "a pod that brings legacy iptables"));
    }
    for (name, severity, purpose) in needed {
        if let Module::Missing(why) = modules.get(name) {
            let remedy = format!("install or allow the module, then: modprobe {name}");
            outcome.found(
                Code::ModuleMissing,
                severity,
                format!("module {name}"),
                format!("it is needed for {purpose}, but {why}"),
                remedy,
            );
        }
    }
}

impl Case<'_> {
    fn uses_bridge(&self) -> bool {
        self.cni == Some(Cni::Weave) || self.live.and_then(bridge_of).is_some()
    }
}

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

    let mut preferred: HashMap<_, &Route> = HashMap::new();
    let main = || {
        node.routes
            .iter()
            .filter(|route| route.table == MAIN_TABLE && route.destination.is_ipv4())
    };
    for route in main() {
        let best = preferred.entry(route.destination).or_insert(route);
        if route.priority < best.priority {
            *best = route;
        }
    }
    let has_host_ports = node.pods.iter().any(|pod| !pod.mappings.is_empty());
    let is_dead = |link: &Link| {
        case.others
            .iter()
            .any(|other| other.links_removed().any(|dead| dead == link.index))
    };
    for route in main().filter(|route| !route.is_default() || has_host_ports) {
        let best = preferred
            .get(&route.destination)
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
        if is_strict(link)
            && !is_dead(link)
            && !node.link_of(best).is_some_and(is_dead)
            && !by_source()
        {
            let evidence = format!(
                "what arrives on it from {} is dropped, as the answer would take {}",
                route.destination,
                node.describe_route(best)
            );
            dropping.entry(&link.name).or_insert(evidence);
        }
    }
    for link in case
        .liqo_links()
        .filter(|link| is_strict(link) && !is_dead(link))
    {
        if !node
            .routes
            .iter()
            .any(|route| route.link == Some(link.index) && route.gateway.is_some())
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
                    .routes
                    .iter()
                    .any(|route| route.link == Some(link.index) && route.destination.is_ipv4())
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

/// The bytes that a tunnel adds to each packet.
fn overhead(link: &Link) -> Option<u32> {
    let over_v6 = if link.name.contains("v6") { 20 } else { 0 };
    match link.kind.as_str() {
        _ if link.name == IPIP => Some(20),
        // Its VXLAN port takes any size; the bridge sets the limit.
        "bridge" if link.name == "weave" => Some(50),
        "vxlan" if link.controller.is_none() => Some(50 + over_v6),
        "ipip" => Some(20),
        "wireguard" => Some(60 + over_v6),
        _ => None,
    }
}

pub fn mtu(case: &Case<'_>, outcome: &mut Outcome) {
    let node = case.node;
    let uplink = node
        .uplinks()
        .next()
        .and_then(|uplink| node.links.get(&uplink.link));
    let mut narrowest = None;
    for (link, overhead) in case
        .own_links()
        .filter(|link| link.up)
        .filter_map(|link| Some((link, overhead(link)?)))
    {
        let beneath = link
            .peer
            .filter(|peer| peer.netns.is_none())
            .and_then(|peer| node.links.get(&peer.index))
            .filter(|beneath| beneath.index != link.index);
        let Some(beneath) = beneath.or(uplink) else {
            return outcome.unknown(format!(
                "the node has no default route to tell which link carries {}",
                link.name
            ));
        };
        let fitting = beneath.mtu.saturating_sub(overhead);
        if link.mtu > fitting {
            let evidence = format!(
                "its MTU is {} and it adds {overhead} bytes, but {} carries only {}: large packets are lost",
                link.mtu, beneath.name, beneath.mtu
            );
            let remedy = format!(
                "set the primary's MTU to {fitting}, then restart it and the pods; until then: ip link set {} mtu {fitting}",
                word(&link.name)
            );
            return outcome.found(
                Code::MtuTooLarge,
                Error,
                format!("link {}", link.name),
                evidence,
                remedy,
            );
        }
        narrowest = narrowest
            .into_iter()
            .chain([link])
            .min_by_key(|link: &&Link| link.mtu);
    }
    let Some(way_out) = narrowest.or(uplink) else {
        return;
    };
    let pods = node
        .pods
        .iter()
        .filter(|pod| pod.id.is_some())
        .filter_map(|pod| Some((pod, node.links.get(&pod.link?)?)));
    let larger: Vec<_> = pods
        .filter(|(_, link)| link.mtu > way_out.mtu)
        .map(|(pod, link)| format!("{} has {}", pod.name, link.mtu))
        .collect();
    if !larger.is_empty() {
        let summary = format!(
            "its MTU is {}, so these pods depend on path MTU discovery:",
            way_out.mtu
        );
        let remedy = format!(
            "set the primary's pod MTU to {}, then restart those pods",
            way_out.mtu
        );
        outcome.found(
            Code::MtuTooLarge,
            Info,
            format!("link {}", way_out.name),
            lines([summary].into_iter().chain(larger)),
            remedy,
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
