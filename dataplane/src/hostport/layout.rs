//! The chains of the table `inet berth`. Their number does not grow with pods or ports.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use berth_conflist::entry::{Condition, LinkPattern, Masquerade, Policy, Subject};
use ipnetwork::{IpNetwork, Ipv4Network};

use super::TABLE;
use super::slot::Role;
use crate::netlink::Family::{self, V4, V6};
use crate::netlink::nft::Field::{self, Destination, DestinationPort, Protocol, Source};
use crate::netlink::nft::HookPoint::{Input, Output, Postrouting, Prerouting};
use crate::netlink::nft::{Chain, Rule, Table, Verdict};

/// Conntrack labels confine masquerade to berth's own flows, with no packet mark to clash over.
const MASQUERADE_IF_NEAR: u8 = 100;
const MASQUERADE: u8 = 101;
/// After kube-proxy, at -100: the first chain to translate wins, and Services must.
const DNAT_PRIORITY: i32 = -95;
const SNAT_PRIORITY: i32 = 95;

const LOOPBACK: IpNetwork =
    IpNetwork::V4(Ipv4Network::new_checked(Ipv4Addr::new(127, 0, 0, 0), 8).unwrap());
pub(super) const GUARD_CHAIN: &str = "lo_guard";

/// How callers on 127.0.0.1 get past the kernel's refusal to route that address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Loopback {
    /// The address is hidden from both route lookups, so a flush opens nothing.
    Hidden,
    /// `route_localnet` behind a guard, for a user namespace, where addresses cannot be rewritten.
    Routed,
}

pub(super) fn table<'a>(
    loopback: Loopback,
    policies: impl IntoIterator<Item = &'a Policy>,
    subnets: &BTreeSet<IpNetwork>,
) -> Table {
    let mut chains = Vec::from(claim_chains());
    chains.extend(masquerade_chains(loopback, subnets));
    chains.extend(loopback_chains(loopback));
    let named: BTreeMap<_, _> = (policies.into_iter())
        .filter_map(|policy| Some((policy_chain(policy)?, policy)))
        .collect();
    chains.extend(
        named
            .iter()
            .flat_map(|(name, policy)| policy_chains(name, policy)),
    );
    let sets = Family::BOTH
        .iter()
        .flat_map(|family| Role::ALL.map(|role| role.set(*family)));
    Table {
        name: TABLE,
        sets: sets.collect(),
        chains,
    }
}

/// The default policy's verdict is `return`, since adding a `goto` makes the kernel walk every
/// element in search of loops.
pub(super) fn verdict(policy: &Policy) -> Verdict {
    policy_chain(policy).map_or(Verdict::Return, Verdict::Goto)
}

fn policy_chain(policy: &Policy) -> Option<String> {
    let digest = || fnv::FnvBuildHasher::default().hash_one(policy);
    (*policy != Policy::default()).then(|| format!("p_{:016x}", digest()))
}

/// From the hooks to the translation. `accept` only ends berth's say: later chains still run.
fn claim_chains() -> [Chain; 5] {
    let accept = |rule: Rule| rule.then(Verdict::Accept);
    let by_address = |family| [Destination(family), Protocol, DestinationPort];
    let by_port = [Protocol, DestinationPort];
    // ::1 cannot be routed to a pod. Left alone it refuses at once, and callers try IPv4.
    let mut lookup = vec![accept(
        Rule::only(V6).within(Destination(V6), IpAddr::from(Ipv6Addr::LOCALHOST).into()),
    )];
    let mut translate = Vec::new();
    for family in Family::BOTH {
        let only = || Rule::only(family);
        lookup.extend([
            accept(only().in_set(&[Destination(family)], Role::Spared.name(family))),
            only().verdict_from(&by_address(family), Role::ByAddress.name(family)),
            only().verdict_from(&by_port, Role::ByPort.name(family)),
        ]);
        translate.extend([
            only().dnat_from(family, &by_address(family), Role::ToAddress.name(family)),
            only().dnat_from(family, &by_port, Role::ToPort.name(family)),
        ]);
    }
    lookup.push(accept(Rule::any()));
    translate.push(accept(Rule::any()));
    let claim = || Rule::any().to_local_address().goto("claims");
    let from_the_wire = [
        accept(Rule::only(V4).within(Destination(V4), LOOPBACK)),
        claim(),
    ];
    [
        Chain::new("pre", from_the_wire).nat(Prerouting, DNAT_PRIORITY),
        Chain::new("out", [claim()]).nat(Output, DNAT_PRIORITY),
        Chain::new(
            "claims",
            [Rule::any().jump("lookup"), Rule::any().goto("p_default")],
        ),
        Chain::new("lookup", lookup),
        Chain::new("translate", translate),
    ]
}

fn masquerade_chains(loopback: Loopback, subnets: &BTreeSet<IpNetwork>) -> [Chain; 3] {
    let from_loopback = Rule::only(V4)
        .within(Source(V4), LOOPBACK)
        .label(MASQUERADE);
    let default = [
        Rule::any().label(MASQUERADE_IF_NEAR),
        match loopback {
            Loopback::Hidden => hide_source(from_loopback),
            Loopback::Routed => from_loopback,
        },
        Rule::any().goto("translate"),
    ];
    let near = || Rule::any().labelled(MASQUERADE_IF_NEAR);
    let mut post = vec![
        Rule::any().labelled(MASQUERADE).masquerade(),
        near().jump("near"),
    ];
    post.extend(Family::BOTH.map(|family| {
        let ends = [Destination(family), Source(family)];
        let near = Rule::only(family).labelled(MASQUERADE_IF_NEAR);
        near.in_set(&ends, Role::Hairpin.name(family)).masquerade()
    }));
    let within = subnets.iter().map(|subnet| {
        let family = Family::of(subnet.ip());
        let to_subnet = Rule::only(family).within(Destination(family), *subnet);
        to_subnet.within(Source(family), *subnet).masquerade()
    });
    [
        Chain::new("p_default", default),
        Chain::new("post", post).nat(Postrouting, SNAT_PRIORITY),
        Chain {
            shared: true,
            ..Chain::new("near", within)
        },
    ]
}

fn loopback_chains(loopback: Loopback) -> Vec<Chain> {
    if loopback == Loopback::Routed {
        let lo = LinkPattern {
            name: "lo".to_owned(),
            prefix: false,
        };
        let guards = [Source(V4), Destination(V4)].map(|field| {
            let from_outside = Rule::only(V4).input_link(&lo).negated();
            from_outside.within(field, LOOPBACK).then(Verdict::Drop)
        });
        return vec![Chain::new(GUARD_CHAIN, guards).filter(Prerouting, -300)];
    }
    let ours =
        |rule: Rule, direction: u8| rule.labelled(MASQUERADE).is(Field::Direction, &[direction]);
    let request = ours(Rule::only(V4).within(Source(V4), LOOPBACK), 0);
    let reply = ours(Rule::only(V4).within(Destination(V4), LOOPBACK), 1);
    let delivered = ours(Rule::only(V4), 1).within(Field::OriginalSource, LOOPBACK);
    // Just before and just after NAT, which routes afresh; then back, once routing is done.
    vec![
        Chain::new("lo_out", [hide_source(request)]).filter(Output, -101),
        Chain::new(
            "lo_pre",
            [reply.copy(Field::ReplyDestination, Destination(V4))],
        )
        .filter(Prerouting, -99),
        Chain::new(
            "lo_in",
            [delivered.copy(Field::OriginalSource, Destination(V4))],
        )
        .filter(Input, -300),
    ]
}

fn hide_source(rule: Rule) -> Rule {
    rule.set(Source(V4), Ipv4Addr::UNSPECIFIED.into())
}

/// The policy's own chain, and one for each condition that any of several values can meet.
fn policy_chains(name: &str, policy: &Policy) -> Vec<Chain> {
    let (mut rules, mut chains) = (Vec::new(), Vec::new());
    for (family, conditions) in [(V4, &policy.conditions_v4), (V6, &policy.conditions_v6)] {
        for Condition { negated, subject } in conditions {
            let tests = tests(family, subject).into_iter();
            if *negated {
                rules.extend(tests.map(|test| test.then(Verdict::Accept)));
                continue;
            }
            let any_of = format!("{name}_{}", chains.len());
            rules.push(Rule::only(family).jump(&any_of));
            let passes = tests.map(|test| test.then(Verdict::Return));
            chains.push(Chain::new(
                any_of,
                passes.chain([Rule::any().then(Verdict::Accept)]),
            ));
        }
    }
    rules.push(match policy.masquerade {
        Masquerade::None => Rule::any().goto("translate"),
        Masquerade::Near => Rule::any().goto("p_default"),
        Masquerade::All => Rule::any().label(MASQUERADE).goto("p_default"),
    });
    chains.push(Chain::new(name, rules));
    chains
}

fn tests(family: Family, subject: &Subject) -> Vec<Rule> {
    let within = |field, networks: &[IpNetwork]| {
        networks
            .iter()
            .map(|network| Rule::only(family).within(field, *network))
            .collect()
    };
    match subject {
        Subject::Source(networks) => within(Source(family), networks),
        Subject::Destination(networks) => within(Destination(family), networks),
        Subject::InputLink(links) => links
            .iter()
            .map(|link| Rule::only(family).input_link(link))
            .collect(),
    }
}
