//! One thing that a CNI left, and its removal.

use std::fmt;
use std::path::PathBuf;

use berth_dataplane::netlink::{Address, Inventory, Link, PolicyRule, Route, RouteSocket};

use super::Observed;
use super::backup::Backup;
use crate::firewall::{self, Edit, TableId};

/// In the order of removal. What tells an item's owner goes after that item, so that an interrupted
/// removal can be finished.
#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    PolicyRule(PolicyRule),
    Route(Route),
    /// On `tunl0`, with whose last address the kernel removes its routes.
    Address(Address),
    TunnelRoute(Route),
    /// `tunl0` belongs to the kernel, and can only be set down.
    Tunnel(Link),
    Link(Link),
    Firewall((TableId, Edit)),
    Ipset(String),
    File(PathBuf),
    Config(PathBuf),
}

impl Item {
    pub(super) fn rank(&self) -> u8 {
        match self {
            Self::PolicyRule(_) => 0,
            Self::Route(route) => 1 + u8::from(route.link.is_some()),
            Self::Address(_) => 3,
            Self::TunnelRoute(_) => 4,
            Self::Tunnel(_) => 5,
            // A bridge's ports are known by their bridge.
            Self::Link(link) => 6 + u8::from(link.controller.is_none()),
            Self::Firewall(_) => 8,
            Self::Ipset(_) => 9,
            Self::File(_) => 10,
            Self::Config(_) => 11,
        }
    }

    pub fn link(&self) -> Option<&Link> {
        match self {
            Self::Link(link) | Self::Tunnel(link) => Some(link),
            _ => None,
        }
    }

    pub fn route(&self) -> Option<&Route> {
        match self {
            Self::Route(route) | Self::TunnelRoute(route) => Some(route),
            _ => None,
        }
    }

    pub fn edit(&self) -> Option<&(TableId, Edit)> {
        match self {
            Self::Firewall(edit) => Some(edit),
            _ => None,
        }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::PolicyRule(_) => "policy rule",
            Self::Route(_) | Self::TunnelRoute(_) => "route",
            Self::Address(_) => "address",
            Self::Tunnel(_) | Self::Link(_) => "link",
            Self::Firewall((_, Edit::DeleteChain(_))) => "chain",
            Self::Firewall((_, Edit::DeleteTable)) => "table",
            Self::Firewall(_) => "rule",
            Self::Ipset(_) => "ipset",
            Self::File(_) => "file",
            Self::Config(_) => "config",
        }
    }

    /// The item as the usual tools show it.
    pub fn describe(&self, node: &Observed) -> String {
        match self {
            Self::PolicyRule(rule) => rule.to_string(),
            Self::Route(route) | Self::TunnelRoute(route) => node.describe_route(route),
            Self::Address(address) => node.describe_address(address),
            Self::Tunnel(link) => format!("{} (set down: it cannot be deleted)", link.name),
            Self::Link(link) => {
                let addresses = node
                    .addresses_of(link.index)
                    .map(|address| format!(" {}", address.network));
                format!(
                    "{} ({}){}",
                    link.name,
                    link.kind,
                    addresses.collect::<String>()
                )
            }
            Self::Firewall((table, Edit::DeleteRule { chain, rule })) => {
                format!("{table}: {chain} {}", rule.text)
            }
            Self::Firewall((table, Edit::DeleteChain(chain))) => format!("{table}: {chain}"),
            Self::Firewall((table, _)) => table.to_string(),
            Self::Ipset(name) => name.clone(),
            Self::File(path) | Self::Config(path) => path.display().to_string(),
        }
    }
}

/// Removes `items` in their order. A failure ends the work with its own step, since later steps
/// would remove what tells whose the remainder is.
pub fn remove(items: &[Item], backup: &Backup) -> anyhow::Result<()> {
    let (mut routing, mut inventory) = (RouteSocket::open()?, Inventory::open()?);
    for step in items.chunk_by(|one, next| one.rank() == next.rank()) {
        firewall::apply(step.iter().filter_map(Item::edit))?;
        let mut remove = |item: &Item| {
            match item {
                Item::PolicyRule(rule) => routing.delete_policy_rule(rule)?,
                Item::Route(route) | Item::TunnelRoute(route) => routing.delete_route(route)?,
                Item::Address(address) => routing.delete_address(address)?,
                Item::Tunnel(link) => routing.set_link_up(link, false)?,
                Item::Link(link) => routing.delete_link(link)?,
                Item::Firewall(_) => {}
                Item::Ipset(name) => inventory.destroy_ipset(name)?,
                Item::File(path) | Item::Config(path) => backup.take(path)?,
            }
            anyhow::Ok(())
        };
        // An ipset that a later one lists can go only after it.
        let failed: Vec<_> = step.iter().filter(|item| remove(item).is_err()).collect();
        failed.into_iter().try_for_each(remove)?;
    }
    Ok(())
}

/// `2 links, 1 route`.
pub struct Tally<'a>(pub &'a [Item]);

impl fmt::Display for Tally<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut kinds: Vec<_> = self.0.iter().map(Item::kind).collect();
        kinds.sort_unstable();
        let counts = kinds
            .chunk_by(PartialEq::eq)
            .map(|same| crate::output::count(same.len(), same[0]));
        f.write_str(&counts.collect::<Vec<_>>().join(", "))
    }
}
