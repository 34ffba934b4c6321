//! Why a CNI's things must not be removed now. No I/O.

use std::collections::BTreeSet;

use super::{Cni, Item, Leftovers, Observed};
use crate::firewall::{Hook, Packet, Ruleset, portmap};

/// How many of the node's listening ports are tried against the rules that would remain.
const PORTS: usize = 32;

impl Leftovers {
    /// Each is a sentence for the operator.
    pub fn objections(&self, node: &Observed) -> Vec<String> {
        let mut objections: Vec<_> = node
            .unread
            .iter()
            .map(|unread| format!("nothing is removed on an unknown: {unread}"))
            .collect();
        let daemons = node.daemons(&self.parts);
        if !daemons.is_empty() {
            objections.push(format!(
                "{} still runs here: {}. Remove its DaemonSet or stop it first",
                self.cni,
                daemons.join(", ")
            ));
        }
        let users = self.users(node);
        if !users.is_empty() {
            objections.push(format!(
                "pods still use {}: {}. Delete them first",
                self.cni,
                Vec::from_iter(users).join(", ")
            ));
        }
        objections.extend(self.lifeline(node));
        objections.extend(self.lockout(node));
        objections
    }

    /// The live pods that depend on some item.
    pub fn users(&self, node: &Observed) -> BTreeSet<String> {
        if self.cni == Cni::Portmap {
            let containers = node.ruleset.tables.iter().flat_map(portmap::containers);
            return containers
                .filter_map(|container| node.pod_of(&container))
                .map(|pod| pod.name.clone())
                .collect();
        }
        let links: BTreeSet<_> = self.links_removed().collect();
        let networks: Vec<_> = node
            .configs
            .iter()
            .filter(|config| {
                self.items
                    .contains(&Item::Config(node.folders.conf.join(&config.file)))
            })
            .collect();
        let pods = node.pods.iter().filter(|pod| {
            let by_config = networks.iter().any(|config| {
                pod.network.as_ref() == Some(&config.network)
                    && config.kinds().next() == pod.primary.as_deref()
            });
            pod.link.is_some_and(|link| links.contains(&link)) || by_config
        });
        pods.map(|pod| pod.name.clone()).collect()
    }

    pub fn links_removed(&self) -> impl Iterator<Item = u32> {
        self.items
            .iter()
            .filter_map(Item::link)
            .map(|link| link.index)
    }

    fn lifeline(&self, node: &Observed) -> Option<String> {
        let route = node
            .defaults()
            .find(|route| self.links_removed().any(|link| route.link == Some(link)))?;
        Some(format!(
            "the node itself depends on a link that would go: {}",
            node.describe_route(route)
        ))
    }

    /// Calico's failsafe rules can be all that lets SSH past a firewall.
    fn lockout(&self, node: &Observed) -> Option<String> {
        let edits: Vec<_> = self
            .items
            .iter()
            .filter_map(Item::edit)
            .filter(|(table, _)| table.name != "nat")
            .collect();
        let edited = || {
            node.ruleset
                .tables
                .iter()
                .filter(|table| edits.iter().any(|(id, _)| *id == table.id))
        };
        let before = Ruleset {
            tables: edited().cloned().collect(),
            unknown: Vec::new(),
        };
        let after = Ruleset {
            tables: edited().map(|table| table.after(&edits)).collect(),
            unknown: Vec::new(),
        };
        let open = node
            .listeners
            .iter()
            .filter(|listener| listener.protocol == "tcp" && !listener.address.ip().is_loopback());
        let ports: BTreeSet<_> = open.map(|listener| listener.address.port()).collect();
        for uplink in node.uplinks() {
            for &port in ports.iter().take(PORTS) {
                let packet = Packet {
                    in_link: Some(node.link_name(uplink.link)),
                    ..Packet::tcp(uplink.ip(), port)
                };
                if let (None, Some(place)) = (
                    before.certain_drop(Hook::Input, &packet),
                    after.certain_drop(Hook::Input, &packet),
                ) {
                    return Some(format!(
                        "without {}'s rules, this node's TCP port {port} would be closed by {place}. Allow it first",
                        self.cni
                    ));
                }
            }
        }
        None
    }
}
