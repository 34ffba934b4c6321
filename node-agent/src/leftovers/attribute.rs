//! Which of a node's things are one CNI's. No I/O.

use std::collections::{BTreeSet, HashSet};

use berth_conflist::chain::Overview;
use berth_dataplane::netlink::{Address, Link};
use berth_dataplane::primary::footprint::{self, Footprint, fits};

use super::cni::{self, Cni};
use super::{Item, Observed};
use crate::firewall::{self, Action, Backend, Edit, Rule, Table, Test, portmap};

/// What one CNI has on the node, apart from what the primary that stays shares with it.
pub struct Leftovers {
    pub cni: Cni,
    pub parts: Vec<&'static Footprint>,
    /// The running programs that keep those parts going, and are not the staying primary's too.
    pub daemons: Vec<String>,
    /// The network name and first plugin of each of its configs, by which a pod's record tells them.
    pub(super) networks: Vec<(String, String)>,
    /// In the order of removal.
    pub items: Vec<Item>,
    /// Some item bears this CNI's own mark. Routes known only by their destination do not.
    pub certain: bool,
    /// What might be this CNI's too, and why it is left alone.
    pub spared: Vec<String>,
    /// Some of that is routes which only the CNI's pod range can settle, and none was given.
    pub undecided: bool,
    /// The indexes of the links among the items.
    pub links: BTreeSet<u32>,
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
        // A config that is itself a leftover explains no daemon.
        let daemons = if node.live(None).and_then(Cni::of) == Some(cni) {
            node.daemons(&cni.parts())
        } else {
            let others = node.daemons(&shared);
            Vec::from_iter(
                node.daemons(&parts)
                    .into_iter()
                    .filter(|daemon| !others.contains(daemon)),
            )
        };
        let mut found = Self {
            daemons,
            networks: Vec::new(),
            cni,
            parts,
            items: Vec::new(),
            certain: false,
            spared: Vec::new(),
            undecided: false,
            links: BTreeSet::new(),
        };
        let own = |config: &&Overview| {
            Cni::of(config) == Some(cni) && !kept.iter().any(|kept| kept.file == config.file)
        };
        let configs: Vec<_> = node.configs.iter().filter(own).collect();

        // Calico's and Canal's are alike.
        let network = |config: &&Overview| {
            (
                config.network.clone(),
                config.kinds().next().unwrap_or_default().to_owned(),
            )
        };
        found.networks = configs
            .iter()
            .map(network)
            .filter(|own| !kept.iter().map(network).any(|kept| kept == *own))
            .collect();

        let links = found.add_links(node, &configs, &kept);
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
        found.links = found
            .items
            .iter()
            .filter_map(Item::link)
            .map(|link| link.index)
            .collect();
        found
    }

    pub(super) fn names(
        &self,
        list: fn(&Footprint) -> &'static [&'static str],
        name: &str,
    ) -> bool {
        self.parts
            .iter()
            .flat_map(|part| list(part))
            .any(|pattern| fits(pattern, name))
    }

    /// Adds its links, and returns their indexes.
    fn add_links(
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
        let is_named = |link: &Link| self.parts.iter().any(|part| part.has(link));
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
            let is_assigned = |address: &&Address| {
                configs
                    .iter()
                    .any(|config| cni::assigns(config, address.ip()))
            };
            if let Some(address) = node
                .addresses_of(link.index)
                .find(|address| !is_named(link) && !is_assigned(address))
            {
                spared.push(format!(
                    "{} has {}, which {} did not give it",
                    link.name, address.network, self.cni
                ));
                continue;
            }
            let ports = || node.ports_of(link.index);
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
