//! Why a CNI's things must not be removed now. No I/O.

use std::collections::BTreeSet;

use super::{Cni, Item, Leftovers, Observed};
use crate::firewall::{Hook, Packet, Tracer, portmap};

/// How many of the node's listening ports and addresses are tried against the rules that would remain.
const PORTS: usize = 32;
const ADDRESSES: usize = 8;

impl Leftovers {
    /// Each is a sentence for the operator.
    pub fn objections(&self, node: &Observed) -> Vec<String> {
        let mut objections: Vec<_> = node
            .unread
            .iter()
            .map(|unread| format!("nothing is removed on an unknown: {unread}"))
            .collect();
        let daemons = &self.daemons;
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

        let pods = node.pods.iter().filter(|pod| {
            let by_config = self.networks.iter().any(|(network, primary)| {
                pod.network.as_ref() == Some(network) && pod.primary.as_ref() == Some(primary)
            });
            pod.link.is_some_and(|link| self.links.contains(&link)) || by_config
        });
        pods.map(|pod| pod.name.clone()).collect()
    }

    fn lifeline(&self, node: &Observed) -> Option<String> {
        let route = node
            .defaults()
            .find(|route| route.link.is_some_and(|link| self.links.contains(&link)))?;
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
        edited().next()?;
        let remaining: Vec<_> = edited().map(|table| table.after(&edits)).collect();
        let (before, after) = (Tracer::new(edited()), Tracer::new(&remaining));
        let open = node
            .listeners
            .iter()
            .filter(|listener| listener.protocol == "tcp" && !listener.address.ip().is_loopback());
        let ports: BTreeSet<_> = open.map(|listener| listener.address.port()).collect();
        for address in node.own_addresses().take(ADDRESSES) {
            // A rule for one administrator's machine is no way in for the others.
            let routers = node
                .defaults()
                .filter_map(|route| route.gateway)
                .filter(|router| router.is_ipv4() == address.ip().is_ipv4());
            let sources: Vec<_> = routers
                .chain([address.network.network()])
                .map(Some)
                .chain([None])
                .collect();
            for (&port, &source) in ports
                .iter()
                .take(PORTS)
                .flat_map(|port| sources.iter().map(move |source| (port, source)))
            {
                let packet = Packet {
                    source,
                    in_link: Some(node.link_name(address.link)),
                    ..Packet::tcp(address.ip(), port)
                };
                let closing = match (
                    before.possible_drop(Hook::Input, &packet),
                    before.certain_drop(Hook::Input, &packet),
                ) {
                    (None, _) => after.possible_drop(Hook::Input, &packet),
                    (Some(_), None) => after.certain_drop(Hook::Input, &packet),
                    (Some(_), Some(_)) => None,
                };
                if let Some(place) = closing {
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
