//! The addresses that this node and its cluster use: which are its pods', and which a fabric may not take.

use std::collections::BTreeSet;
use std::env;
use std::net::IpAddr;

use berth_conflist::entry::PrimaryName;
use berth_dataplane::attachment::Record;
use berth_dataplane::netlink::{
    MAIN_TABLE, NeighbourTable, Result, Route, RouteFilter, RouteKind, RouteSocket,
};
use berth_dataplane::primary::{Lease, calico_blocks};
use ipnetwork::IpNetwork;

use super::ids::NODE;
use super::input::{Input, MAX_PREFIXES, Range};
use crate::host::cidrs::{covers, overlap};
use crate::status::Chain;

/// Where kube-proxy in IPVS mode puts Services' addresses, external ones too.
const IPVS_LINK: &str = "kube-ipvs0";

/// Where this node's pods have their addresses: the blocks that the primary gave it, and each pod
/// outside them, as under Weave or with an address that Calico borrowed from another node.
pub fn pod_prefixes(
    chain: &Chain,
    pod_cidrs: &[IpNetwork],
    records: &[Record],
    socket: &mut RouteSocket,
) -> Result<Vec<IpNetwork>> {
    let pods: BTreeSet<_> = records
        .iter()
        .flat_map(|record| record.sandbox.ips())
        .collect();
    let is_used = |cidr: &IpNetwork| pods.iter().any(|pod| cidr.contains(*pod));
    let blocks = match chain.primary {
        Some(PrimaryName::Flannel | PrimaryName::Canal) => Lease::read(chain.subnet_file()).subnets,
        Some(PrimaryName::Calico) => calico_blocks(socket)?,
        Some(PrimaryName::Weave) => Vec::new(),
        // Not every primary goes by the Node's ranges; a pod in one shows that this one does.
        _ => pod_cidrs.iter().copied().filter(is_used).collect(),
    };
    let blocks = blocks
        .iter()
        .flat_map(|block| IpNetwork::new(block.network(), block.prefix()));
    let blocks: BTreeSet<_> = blocks.collect();
    let outside = pods
        .iter()
        .filter(|pod| !blocks.iter().any(|block| block.contains(**pod)));
    let outside = outside.map(|pod| IpNetwork::from(*pod));
    Ok(blocks
        .iter()
        .copied()
        .chain(outside)
        .take(MAX_PREFIXES)
        .collect())
}

/// What is in use already.
pub struct Taken {
    ranges: Vec<Range>,
    routes: Vec<Route>,
}

impl Taken {
    pub fn observe(input: &Input, chain: &Chain, socket: &mut RouteSocket) -> Result<Self> {
        let mut ranges = input.ranges.clone().unwrap_or_default();
        let mut add = |cidrs: Vec<IpNetwork>, what: &str| {
            let what = what.to_owned();
            ranges.extend(cidrs.into_iter().map(|cidr| Range {
                cidr,
                what: what.clone(),
            }));
        };
        add(
            Lease::read(chain.subnet_file()).networks,
            "flannel's pod network",
        );
        add(
            input.pod_cidrs.clone().unwrap_or_default(),
            "the Node's pod range",
        );
        // All that a cluster before 1.33 tells of its service range.
        let api = env::var("KUBERNETES_SERVICE_HOST")
            .ok()
            .and_then(|host| host.parse::<IpAddr>().ok());
        add(
            Vec::from_iter(api.map(IpNetwork::from)),
            "the API server's address",
        );
        let ipvs = socket.link_by_name(IPVS_LINK)?.map(|link| link.index);
        let held = socket.addresses()?.into_iter();
        let held = held.filter(|address| Some(address.link) != ipvs);
        add(
            held.map(|address| address.network).collect(),
            "the node's address",
        );
        let blocks = calico_blocks(socket)?;
        let mut routes = socket.routes(RouteFilter {
            table: Some(MAIN_TABLE),
            ..RouteFilter::default()
        })?;
        // A route that leads nowhere is an operator's guard against leaks, unless it marks a block.
        routes.retain(|route| match route.kind {
            RouteKind::Unicast => ipvs.is_none() || route.link != ipvs,
            _ => blocks.contains(&route.destination),
        });
        // Other nodes may lie behind the default route, where nothing else shows them.
        let hops = routes.iter().filter_map(|route| route.gateway);
        add(hops.map(IpNetwork::from).collect(), "a route's next hop");
        for link in socket.links_of_kind("vxlan")? {
            if !link.name.starts_with(NODE.link_prefix) {
                let entries = socket.neighbours_of(link.index)?.into_iter();
                let remotes = entries.filter(|entry| entry.table == NeighbourTable::Forwarding);
                let remotes = remotes.map(|entry| entry.address.into());
                add(remotes.collect(), &format!("a peer of {}", link.name));
            }
        }
        Ok(Self { ranges, routes })
    }

    /// The first of `cidrs` that is in use, and by what. A wider route, like the default one, is no use.
    pub fn clash(&self, cidrs: &[IpNetwork]) -> Option<String> {
        cidrs.iter().find_map(|&cidr| {
            let range = self.ranges.iter().find(|range| overlap(cidr, range.cidr));
            let range = range.map(|range| format!("{}, {}", range.what, range.cidr));
            let route = || {
                self.routes
                    .iter()
                    .find(|route| covers(cidr, route.destination))
            };
            let user =
                range.or_else(|| route().map(|route| format!("the node's route {route}")))?;
            Some(format!("{cidr} overlaps {user}"))
        })
    }
}
