//! Which routes, policy rules and tunnel addresses are one CNI's. No I/O.

use std::collections::{BTreeSet, HashSet};

use berth_conflist::chain::Overview;
use berth_dataplane::netlink::{Address, Link, MAIN_TABLE, Route, RouteKind};
use berth_dataplane::primary::footprint::{self, Routing};
use berth_dataplane::primary::{BIRD_ROUTE, FELIX_ROUTE, IPIP};
use nix::libc::{RTPROT_BOOT, RTPROT_KERNEL};

use super::{Cni, Item, Leftovers, Observed};
use crate::output::count;

/// The shortest prefix that one of Calico's address blocks can have.
const WIDEST_BLOCK: u8 = 20;
const WIREGUARD_RULE_PRIORITY: u32 = 99;
/// Liqo numbers its tables from here up.
const LIQO_TABLES: u32 = 256;

impl Leftovers {
    fn routes_like(&self, routing: Routing) -> bool {
        self.parts.iter().any(|part| part.routing == routing)
    }

    /// Routes over its links or with its protocol number, and its own tables with their rules.
    pub(super) fn marked_routes(&mut self, node: &Observed, links: &HashSet<u32>) {
        let calico = self.routes_like(Routing::Calico);
        let is_own = |route: &Route| {
            route.link.is_some_and(|link| links.contains(&link))
                || (calico && route.protocol == FELIX_ROUTE)
        };
        let (mut used, mut foreign) = (BTreeSet::new(), BTreeSet::from([MAIN_TABLE]));
        for route in node
            .routes
            .iter()
            .filter(|route| route.kind != RouteKind::Throw || is_own(route))
        {
            if is_own(route) {
                &mut used
            } else {
                &mut foreign
            }
            .insert(route.table);
        }
        let tables = &used - &foreign;
        for rule in node
            .policy_rules
            .iter()
            .filter(|rule| tables.contains(&rule.table))
        {
            let wireguard = calico && rule.priority == WIREGUARD_RULE_PRIORITY;
            if wireguard || (self.routes_like(Routing::Liqo) && rule.table >= LIQO_TABLES) {
                self.items.push(Item::PolicyRule(rule.clone()));
            }
        }
        for route in node
            .routes
            .iter()
            .filter(|route| route.protocol != RTPROT_KERNEL && !node.is_on(route, IPIP))
        {
            if is_own(route)
                || (calico && route.kind == RouteKind::Throw && tables.contains(&route.table))
            {
                self.items.push(Item::Route(*route));
            }
        }
    }

    /// `tunl0` is the kernel's, and load balancers use it too.
    pub(super) fn tunnel(&mut self, node: &Observed) {
        let Some(link) = node
            .link_named(IPIP)
            .filter(|_| self.routes_like(Routing::Calico))
        else {
            return;
        };
        let routes = node
            .routes_over(link.index)
            .filter(|route| route.protocol != RTPROT_KERNEL);
        let (routes, other_routes): (Vec<&Route>, Vec<_>) = routes.partition(|route| {
            route.protocol == FELIX_ROUTE || (route.protocol == BIRD_ROUTE && route.onlink)
        });
        let addresses: Vec<_> = node.addresses_of(link.index).collect();
        let only = addresses.len() == 1 && !routes.is_empty() && other_routes.is_empty();
        let was_here = !routes.is_empty()
            || node
                .files
                .iter()
                .any(|file| self.names(|part| part.files, &file.to_string_lossy()));
        let (own, others): (Vec<&Address>, Vec<_>) = addresses.into_iter().partition(|address| {
            only || (was_here && node.cidrs.pods.covering(address.network).is_some())
        });
        self.items
            .extend(routes.into_iter().copied().map(Item::TunnelRoute));
        if !other_routes.is_empty() && others.is_empty() {
            self.spared.extend(own.iter().map(|address| {
                format!(
                    "{} stays, as other routes over {IPIP} would go with it",
                    address.network
                )
            }));
            return;
        }
        self.items
            .extend(own.into_iter().copied().map(Item::Address));
        if was_here && link.up && others.is_empty() {
            self.items.push(Item::Tunnel(link.clone()));
        } else if was_here {
            self.spared.extend(
                others.iter().map(|address| {
                    format!("{} on {IPIP} is in no known pod range", address.network)
                }),
            );
        }
    }

    /// Routes that look like any other, but lead to pods.
    pub(super) fn unmarked_routes(
        &mut self,
        node: &Observed,
        links: &HashSet<u32>,
        staying: Option<&Overview>,
    ) {
        let routers: Vec<_> = node.defaults().filter_map(|route| route.gateway).collect();
        let routes = node.routes.iter().filter(|route| {
            let by_uplink = node
                .link_of(route)
                .is_some_and(|link| !links.contains(&link.index) && !is_tunnel(link));
            route.table == MAIN_TABLE
                && !route.is_default()
                && (route.kind == RouteKind::BlackHole || (by_uplink && route.gateway.is_some()))
        });
        let (kind, routes, obstacle): (_, Vec<_>, _) = if self.routes_like(Routing::Calico) {
            let obstacle = match () {
                () if node.has_own_bird() => Some("the host's own BIRD runs".to_owned()),
                () if !self.certain && !node.cidrs.pods.given => Some("nothing else here is Calico's; to remove them, give their range with --pod-cidr".to_owned()),
                () => None,
            };
            (
                "BIRD route",
                routes
                    .filter(|route| route.protocol == BIRD_ROUTE)
                    .collect(),
                obstacle,
            )
        } else if self.routes_like(Routing::Direct) && self.certain {
            // Any other primary may depend on just such routes, its own or an administrator's.
            let rival =
                staying.filter(|config| !matches!(Cni::of(config), Some(Cni::Calico | Cni::Weave)));
            let obstacle = rival
                .map(|config| format!("the pods of {} may depend on such routes", config.file));
            let to_peer = |route: &&Route| {
                route
                    .gateway
                    .is_none_or(|gateway| !routers.contains(&gateway))
            };
            (
                "plain route",
                routes
                    .filter(to_peer)
                    .filter(|route| self.is_shaped_as_direct(node, route))
                    .collect(),
                obstacle,
            )
        } else {
            return;
        };
        let tunnel = self.items.iter().filter_map(|item| match item {
            Item::Address(address) => Some(address.ip()),
            _ => None,
        });
        let tunnel: Vec<_> = tunnel.collect();
        let leads_to_pods = |route: &&Route| {
            let is_block =
                route.kind == RouteKind::BlackHole && route.destination.prefix() >= WIDEST_BLOCK;
            node.cidrs.pods.covering(route.destination).is_some()
                || (is_block && tunnel.iter().any(|ip| route.destination.contains(*ip)))
        };
        let (to_pods, elsewhere): (Vec<_>, Vec<_>) = routes.into_iter().partition(leads_to_pods);
        let has_own_bird = node.has_own_bird();
        let can_be_told = !node.cidrs.pods.given && !has_own_bird;
        match obstacle {
            None => self
                .items
                .extend(to_pods.into_iter().copied().map(Item::Route)),
            Some(_) if to_pods.is_empty() => {}
            Some(why) => {
                self.undecided |= !self.certain && can_be_told;
                self.spared.push(format!(
                    "{} in the pod range: {why}",
                    count(to_pods.len(), kind)
                ));
            }
        }
        if let Some(first) = elsewhere.first().filter(|_| self.certain && !has_own_bird) {
            // An administrator's routes look like plain ones, but with no BIRD nobody makes BIRD's.
            self.undecided |=
                can_be_told && (first.protocol == BIRD_ROUTE || node.cidrs.pods.found.is_empty());
            let routes = count(elsewhere.len(), kind);
            self.spared.push(format!(
                "{routes} in no known pod range, such as {}; if {} had another, give it with --pod-cidr", node.describe_route(first), self.cni
            ));
        }
    }

    /// flannel and kindnet route a subnet to each peer, and flannel may blackhole the whole range.
    fn is_shaped_as_direct(&self, node: &Observed, route: &Route) -> bool {
        let (destination, is_flannel) =
            (route.destination, self.parts.contains(&&footprint::FLANNEL));
        let is_whole = node
            .cidrs
            .pods
            .found
            .iter()
            .any(|range| range.cidr == destination);
        let lease = node
            .lease
            .subnets
            .iter()
            .find(|subnet| is_flannel && subnet.is_ipv4() == destination.is_ipv4());
        route.protocol == RTPROT_BOOT
            && match route.kind {
                RouteKind::BlackHole => is_flannel && is_whole,
                _ => {
                    !is_whole && lease.is_none_or(|subnet| subnet.prefix() == destination.prefix())
                }
            }
    }
}

/// Whether the link wraps what is routed over it in other packets.
pub fn is_tunnel(link: &Link) -> bool {
    [
        "vxlan",
        "geneve",
        "ipip",
        "wireguard",
        "tun",
        "gre",
        "sit",
        "ip6tnl",
    ]
    .contains(&link.kind.as_str())
}
