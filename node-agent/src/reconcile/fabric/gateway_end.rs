//! What a gateway pod holds for the fabrics that it serves.

use std::collections::HashSet;
use std::net::IpAddr;

use berth_dataplane::netlink::nft::Field::{Destination, Ipsec, Source};
use berth_dataplane::netlink::nft::HookPoint::{Input, Postrouting, Prerouting};
use berth_dataplane::netlink::nft::Verdict::{Accept, Drop};
use berth_dataplane::netlink::nft::{Chain, Holds, Rule, Set, Type};
use berth_dataplane::netlink::{Family, Link, Route, Selector};
use ipnetwork::IpNetwork;

use super::end::End;
use super::ids::{GATEWAY, Ids};
use super::input::Peer;
use super::tunnel::{self, Draft, LEAST_MTU, links_of, named, outer};
use crate::host::cidrs::overlap;

pub const TABLE: &str = "berth_gateway";
/// Before any translation that the gateway does.
const RAW_PRIORITY: i32 = -300;
/// After it, since an IPsec policy may select by the translated source.
const LATE_PRIORITY: i32 = 300;

/// A fabric whose gateway is on this node.
pub struct Served<'a> {
    pub name: &'a str,
    pub cidrs: &'a [IpNetwork],
    pub address: IpAddr,
}

pub fn nothing() -> End {
    End::empty(GATEWAY, TABLE)
}

/// `uplink` is the pod's link to its node.
pub fn wanted(fabrics: &[Served<'_>], uplink: &Link, peers: &[Peer]) -> End {
    let mut end = nothing();
    for fabric in fabrics {
        let ids = Ids::of(fabric.name);
        let networks = tunnel::remote_side(ids, fabric.cidrs);
        // A node's source may lie among its pods, so in the main table these routes would loop.
        let from = |network: &IpNetwork| tunnel::rule(ids, GATEWAY, Selector::From(*network));
        end.net.rules.extend(networks.iter().map(from));
        let mtu = tunnel::mtu(uplink.mtu, fabric.address);
        let mut draft = Draft::new(ids, GATEWAY, ids.gateway_mac(), fabric.address, mtu);
        draft.tunnel.addresses = networks.into_iter().skip(fabric.cidrs.len()).collect();
        let mut claimed = HashSet::new();
        for peer in peers {
            end.admitted
                .extend(join(&mut draft, fabric, peer, &mut claimed));
        }
        end.net.tunnels.push(draft.tunnel);
    }
    let set = |family| Set {
        timed: false,
        name: End::admitted_set(family),
        key: vec![Type::address(family)],
        holds: Holds::Nothing,
    };
    end.table.sets = Family::BOTH.map(set).into();
    end.table.chains = chains(&uplink.name, fabrics);
    end
}

/// Adds a peer, and returns its source. Whatever it claims that cannot be a node's is left out, so
/// that one node's annotation cannot fail the others.
fn join(
    draft: &mut Draft,
    fabric: &Served<'_>,
    peer: &Peer,
    claimed: &mut HashSet<IpNetwork>,
) -> Option<IpAddr> {
    let own = peer.member.ends.get(fabric.name)?;
    let mut claim = |network: IpNetwork| {
        let ip = network.ip();
        let is_plain = !(ip.is_unspecified() || ip.is_loopback() || ip.is_multicast());
        (is_plain && ip == network.network() && network != fabric.address.into())
            && !fabric.cidrs.iter().any(|&cidr| overlap(cidr, network))
            && claimed.insert(network)
    };
    if own.source.is_ipv4() != fabric.address.is_ipv4() || !claim(own.source.into()) {
        return None;
    }
    let second = own
        .second
        .filter(|second| second.is_ipv4() != own.source.is_ipv4());
    let second = second.filter(|second| claim((*second).into()));
    let mac = Ids::of(fabric.name).node_mac(&peer.node);
    draft.remote(mac, own.source);
    let mtu = Some(own.mtu.max(LEAST_MTU)).filter(|mtu| *mtu < draft.tunnel.mtu);
    for source in [own.source].into_iter().chain(second) {
        let is_alike = |network: &IpNetwork| network.is_ipv4() == source.is_ipv4();
        if fabric.cidrs.iter().any(is_alike) {
            let prefixes = peer.member.prefixes.iter().copied().filter(is_alike);
            let networks = [source.into()]
                .into_iter()
                .chain(prefixes.filter(|each| claim(*each)));
            draft.lead((mac, source), networks, |route| Route { mtu, ..route });
        }
    }
    Some(own.source)
}

fn chains(uplink: &str, fabrics: &[Served<'_>]) -> Vec<Chain> {
    let from_nodes = Family::BOTH.map(|family| {
        let arrived = Rule::only(family).input_link(&named(uplink));
        arrived
            .in_set(&[Source(family)], End::admitted_set(family))
            .then(Accept)
    });
    let stray = Rule::any()
        .input_link(&links_of(GATEWAY))
        .off_reverse_path();
    // With no route onward they take the default one, and the node would tunnel them here again.
    let returning = fabrics.iter().flat_map(|fabric| fabric.cidrs).map(|&cidr| {
        let family = Family::of(cidr.ip());
        let leaving = Rule::only(family).output_link(&named(uplink));
        leaving
            .within(Destination(family), cidr)
            .is(Ipsec, &[0])
            .then(Drop)
    });
    vec![
        Chain::new("post", returning).filter(Postrouting, LATE_PRIORITY),
        Chain::new("pre", [stray.then(Drop)]).filter(Prerouting, RAW_PRIORITY),
        Chain::new("in", [outer(Rule::any()).goto("nodes")]).filter(Input, 0),
        Chain::new(
            "nodes",
            from_nodes.into_iter().chain([Rule::any().then(Drop)]),
        ),
    ]
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::*;
    use crate::reconcile::fabric::Member;

    const ADDRESSES: [&str; 10] = [
        "10.244.1.0",
        "10.244.2.0",
        "10.244.2.9",
        "192.0.2.11",
        "10.71.0.0",
        "0.0.0.0",
        "224.0.0.0",
        "fd00:1::",
        "fd00:2::",
        "::1",
    ];

    #[test]
    fn no_claims_make_two_routes_or_neighbours_clash_or_divert_the_remote_side() {
        let mut random = fastrand::Rng::with_seed(7);
        let cidrs = ["10.71.0.0/16", "fd71::/48"].map(|cidr| cidr.parse().unwrap());
        let address = "10.244.2.9".parse().unwrap();
        for _ in 0..500 {
            let peer = |number| {
                let lengths = [0, 8, 24, 32].map(|_| random.choice([0, 8, 24, 32]).unwrap());
                let mut any = || random.choice(ADDRESSES).unwrap();
                let prefixes = lengths.map(|length| format!("{}/{length}", any()));
                let end = json!({"source": any(), "second": any(), "mtu": number * 400});
                let text = json!({"version": 1, "prefixes": prefixes, "ends": {"a": end}});
                Peer {
                    node: format!("n{number}"),
                    member: Arc::new(Member::parse(&text.to_string()).unwrap()),
                }
            };
            let peers: Vec<_> = (0..5).map(peer).collect();
            let (name, cidrs) = ("a", &cidrs[..]);
            let end = wanted(
                &[Served {
                    name,
                    cidrs,
                    address,
                }],
                &Link::default(),
                &peers,
            );
            let tunnel = &end.net.tunnels[0];
            let (mut routes, mut neighbours) = (HashSet::new(), HashSet::new());
            assert!(
                tunnel
                    .neighbours
                    .iter()
                    .all(|entry| neighbours.insert(entry.key()))
            );
            for route in &tunnel.routes {
                assert!(routes.insert(route.destination) && !route.is_default());
                assert!(!cidrs.iter().any(|&cidr| overlap(cidr, route.destination)));
                assert!(neighbours.contains(&(route.gateway, None)));
                assert_ne!(route.gateway, Some(address));
            }
        }
    }
}
