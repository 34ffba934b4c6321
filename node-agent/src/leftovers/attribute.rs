//! Which of a node's things are one CNI's. No I/O.

use std::collections::{BTreeSet, HashSet};

use berth_conflist::chain::Overview;
use berth_dataplane::netlink::{Address, Link, MAIN_TABLE, Route, RouteKind};
use berth_dataplane::primary::footprint::{self, Footprint, Routing, fits};
use berth_dataplane::primary::{BIRD_ROUTE, FELIX_ROUTE, IPIP};
use nix::libc::{RTPROT_BOOT, RTPROT_KERNEL};

use super::cni::{self, Cni};
use super::{Item, Observed};
use crate::firewall::{self, Action, Backend, Edit, Rule, Table, Test, portmap};

const WIREGUARD_RULE_PRIORITY: u32 = 99;
/// Liqo numbers its tables from here up.
const LIQO_TABLES: u32 = 256;

/// What one CNI has on the node, apart from what the primary that stays shares with it.
pub struct Leftovers {
    pub cni: Cni,
    pub parts: Vec<&'static Footprint>,
    /// In the order of removal.
    pub items: Vec<Item>,
    /// Some item bears this CNI's own mark. Routes known only by their destination do not.
    pub certain: bool,
    /// What might be this CNI's too, and why it is left alone.
    pub spared: Vec<String>,
}

impl Leftovers {
    pub fn find(cni: Cni, node: &Observed, staying: Option<&Overview>) -> Self {
        Self::of_parts(cni, cni.parts(), node, staying)
    }

    pub fn of_parts(
        cni: Cni,
        mut parts: Vec<&'static Footprint>,
        node: &Observed,
        staying: Option<&Overview>,
    ) -> Self {
        let kept: Vec<_> = node
            .configs
            .iter()
            .filter(|config| cni::is_standalone(config))
            .chain(staying)
            .collect();
        let shared: Vec<_> = kept
            .iter()
            .flat_map(|config| cni::parts_used_by(config))
            .collect();
        parts.retain(|part| !shared.contains(part));
        let mut found = Self {
            cni,
            parts,
            items: Vec::new(),
            certain: false,
            spared: Vec::new(),
        };
        let own = |config: &&Overview| {
            Cni::of(config) == Some(cni) && !kept.iter().any(|kept| kept.file == config.file)
        };
        let configs: Vec<_> = node.configs.iter().filter(own).collect();

        let links = found.links(node, &configs, &kept);
        found.marked_routes(node, &links);
        found.tunnel(node);
        found.firewall(node);
        found.files(node, &configs, &kept);
        found.certain = !found.items.is_empty();
        found.unmarked_routes(node, &links, staying);
        if cni == Cni::Bridge {
            found.masquerades(node);
        }
        found.items.sort_by_key(Item::rank);
        found
    }

    fn names(&self, list: fn(&Footprint) -> &'static [&'static str], name: &str) -> bool {
        self.parts
            .iter()
            .flat_map(|part| list(part))
            .any(|pattern| fits(pattern, name))
    }

    fn routes_like(&self, routing: Routing) -> bool {
        self.parts.iter().any(|part| part.routing == routing)
    }

    /// Adds its links, and returns their indexes.
    fn links(
        &mut self,
        node: &Observed,
        configs: &[&Overview],
        kept: &[&Overview],
    ) -> HashSet<u32> {
        let is_in = |configs: &[&Overview], link: &Link| {
            link.kind == "bridge"
                && configs
                    .iter()
                    .any(|config| cni::bridge_of(config) == Some(&link.name))
        };
        let is_named = |link: &Link| {
            let mut named = self.parts.iter().flat_map(|part| part.links);
            named.any(|(name, kind)| fits(name, &link.name) && fits(kind, &link.kind))
        };
        let is_others = |link: &Link| {
            ["docker*", "br-*", "virbr*"]
                .iter()
                .any(|name| fits(name, &link.name))
        };
        let (mut own, mut spared) = (HashSet::new(), Vec::new());
        for link in node.links.values() {
            if !(is_named(link) || is_in(configs, link)) || is_in(kept, link) || is_others(link) {
                continue;
            }
            let ports = || {
                node.links
                    .values()
                    .filter(|port| port.controller == Some(link.index))
            };
            match ports().find(|port| port.kind != "veth" && !is_named(port)) {
                Some(port) => spared.push(format!(
                    "{} has {} as a port, which is not {}'s",
                    link.name, port.name, self.cni
                )),
                None => own.extend(ports().chain([link]).map(|link| link.index)),
            }
        }
        self.spared.extend(spared);
        self.items.extend(
            node.links
                .values()
                .filter(|link| own.contains(&link.index))
                .cloned()
                .map(Item::Link),
        );
        own
    }

    /// Routes over its links or with its protocol number, and its own tables with their rules.
    fn marked_routes(&mut self, node: &Observed, links: &HashSet<u32>) {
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
    fn tunnel(&mut self, node: &Observed) {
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
    fn unmarked_routes(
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

    fn firewall(&mut self, node: &Observed) {
        for table in &node.ruleset.tables {
            let edits = if self.cni == Cni::Portmap {
                portmap::removal(table)
            } else if firewall::IPTABLES_TABLES.contains(&table.id.name.as_str()) {
                let own = |_: &_, rule: &Rule| {
                    self.names(|part| part.comments, &rule.comment)
                        || self.names(|part| part.rules, &rule.text)
                };
                table.removal(|chain| self.names(|part| part.chains, chain), own)
            } else {
                Vec::from_iter(
                    self.names(|part| part.tables, &table.id.name)
                        .then_some(Edit::DeleteTable),
                )
            };
            self.add_edits(table, edits);
        }
        let sets: Vec<_> = node
            .ipsets
            .iter()
            .filter(|name| self.names(|part| part.ipsets, name))
            .cloned()
            .collect();
        self.items.extend(sets.into_iter().map(Item::Ipset));
    }

    /// What the bridge and ptp plugins' `ipMasq` wrote for addresses that no pod has now.
    fn masquerades(&mut self, node: &Observed) {
        let is_dead = |rule: &Rule| {
            let dead = |test: &Test| matches!(test, Test::Source(ranges) if ranges.iter().all(|range| node.pod_at(*range.start()).is_none()));
            rule.required().any(dead)
        };
        for table in &node.ruleset.tables {
            let edits = match (table.id.backend, table.id.name.as_str()) {
                (Backend::Nftables, "cni_plugins_masquerade") => table.removal(
                    |_| false,
                    |_, rule| rule.action == Action::Masquerade && is_dead(rule),
                ),
                (_, "nat") => {
                    let entries = table
                        .rules()
                        .filter(|(_, rule)| rule.comment.starts_with("name: \"") && is_dead(rule));
                    let chains: HashSet<_> =
                        entries.filter_map(|(_, rule)| rule.target()).collect();
                    table.removal(
                        |chain| chain.starts_with("CNI-") && chains.contains(chain),
                        |_, _| false,
                    )
                }
                _ => Vec::new(),
            };
            self.add_edits(table, edits);
        }
    }

    fn add_edits(&mut self, table: &Table, edits: Vec<Edit>) {
        self.items.extend(
            edits
                .into_iter()
                .map(|edit| Item::Firewall((table.id.clone(), edit))),
        );
    }

    fn files(&mut self, node: &Observed, configs: &[&Overview], kept: &[&Overview]) {
        let mut files: BTreeSet<_> = self
            .parts
            .iter()
            .flat_map(|part| part.files)
            .map(|path| node.folders.conf.join(path))
            .collect();
        let usual = (self.parts.contains(&&footprint::FLANNEL) && self.cni == Cni::Flannel)
            .then_some(super::FLANNEL_NETWORK);
        files.extend(
            configs
                .iter()
                .map(|config| config.network.as_str())
                .chain(usual)
                .filter_map(super::leases),
        );
        for leases in kept
            .iter()
            .filter_map(|config| super::leases(&config.network))
        {
            files.remove(&leases);
        }
        self.items
            .extend(files.intersection(&node.files).cloned().map(Item::File));
        // berth's copy goes before its source, as it would be nobody's after.
        self.items.extend(
            configs
                .iter()
                .map(|config| Item::Config(node.folders.conf.join(&config.file))),
        );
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
