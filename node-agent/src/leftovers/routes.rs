//! Which routes, policy rules and tunnel addresses are one CNI's. No I/O.

use std::collections::{BTreeSet, HashSet};

use berth_conflist::chain::Overview;
use berth_dataplane::netlink::{Address, Link, MAIN_TABLE, Route, RouteKind};
use berth_dataplane::primary::footprint::Routing;
use berth_dataplane::primary::{BIRD_ROUTE, FELIX_ROUTE, IPIP};
use nix::libc::{RTPROT_BOOT, RTPROT_KERNEL};

use super::{Cni, Item, Leftovers, Observed};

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
            .routes
            .iter()
            .filter(|route| route.link == Some(link.index) && route.protocol != RTPROT_KERNEL);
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
        let (protocol, not_used_by): (_, &[Cni]) = if self.routes_like(Routing::Calico) {
            (
                BIRD_ROUTE,
                &[Cni::Flannel, Cni::Canal, Cni::Weave, Cni::Kindnet],
            )
        } else if self.routes_like(Routing::Direct) {
            (RTPROT_BOOT, &[Cni::Calico, Cni::Weave])
        } else {
            return;
        };
        // Any other primary may depend on just such routes, its own or an administrator's.
        let rival =
            staying.filter(|config| !Cni::of(config).is_some_and(|cni| not_used_by.contains(&cni)));
        let tunnel = self.items.iter().filter_map(|item| match item {
            Item::Address(address) => Some(address.ip()),
            _ => None,
        });
        let tunnel: Vec<_> = tunnel.collect();
        let mut doubtful = 0;
        for route in node
            .routes
            .iter()
            .filter(|route| route.protocol == protocol && route.table == MAIN_TABLE)
        {
            let is_block = route.kind == RouteKind::BlackHole;
            let by_uplink = route.gateway.is_some()
                && node
                    .link_of(route)
                    .is_some_and(|link| !links.contains(&link.index) && !is_tunnel(link));
            if route.is_default() || !(is_block || by_uplink) {
                continue;
            }
            let own_block = is_block
                && route.destination.prefix() >= 20
                && tunnel.iter().any(|ip| route.destination.contains(*ip));
            let to_pods = node.cidrs.pods.covering(route.destination).is_some();
            if own_block || (to_pods && rival.is_none()) {
                self.items.push(Item::Route(*route));
            } else if to_pods || protocol == BIRD_ROUTE || node.cidrs.pods.found.is_empty() {
                doubtful += 1;
            }
        }
        if doubtful > 0 {
            let why = match rival {
                Some(config) => format!("the pods of {} may depend on such routes", config.file),
                None => format!(
                    "in no known pod range; if {} had another, give it with --pod-cidr",
                    self.cni
                ),
            };
            let kind = if protocol == BIRD_ROUTE {
                "BIRD route"
            } else {
                "plain route"
            };
            self.spared
                .push(format!("{}: {why}", crate::output::count(doubtful, kind)));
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
