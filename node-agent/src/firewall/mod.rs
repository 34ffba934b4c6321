//! Other programs' firewall rules: one model, read from and edited in every backend.
//!
//! Looking changes nothing: the kernel is asked which tables exist, and only those are listed.
//! Every call blocks, and may start the host's `nft` or iptables.

mod edit;
mod iptables;
mod model;
mod nftables;
pub mod portmap;
mod tables;
mod trace;
pub mod variant;

use std::collections::{BTreeMap, HashSet};
use std::{fmt, io};

pub use iptables::TABLES as IPTABLES_TABLES;
pub use iptables::parse::table as parse_iptables;
pub use nftables::parse::table as parse_nftables;
pub use tables::may_have_comment;
pub use trace::{Fate, IPIP as IPIP_PROTOCOL, Packet, Place, Tracer};

use crate::host::tool;

pub use edit::{Accept, Edit};
pub use model::{
    Action, Backend, Base, Chain, Family, Hook, Match, Rule, Table, TableId, Test, span,
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Tool(#[from] tool::Error),
    #[error("cannot read {path}: {cause}")]
    File { path: String, cause: io::Error },
    #[error(transparent)]
    Netlink(#[from] berth_dataplane::netlink::Error),
    #[error("nft's listing is not understood: {0}")]
    Listing(#[from] serde_json::Error),
    #[error("nft cannot be given this table's name")]
    TableName,
    #[error("{table} has no command for {edit:?}")]
    Inexpressible { table: TableId, edit: Box<Edit> },
}

/// A part of the firewall that could not be read. It may hold anything.
#[derive(Debug)]
pub struct Unknown {
    pub place: String,
    pub cause: Error,
}

impl fmt::Display for Unknown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.cause)
    }
}

/// What could be read, and what could not.
#[derive(Debug, Default)]
pub struct Ruleset {
    pub tables: Vec<Table>,
    pub unknown: Vec<Unknown>,
}

impl Ruleset {
    /// Reads the tables that `wanted` picks, in every backend. Bridge, ARP and netdev tables are left out.
    pub fn read(wanted: impl Fn(&TableId) -> bool) -> Self {
        let (ids, mut unknown) = tables::list();
        let mut tables = Vec::new();
        for id in ids.iter().filter(|id| wanted(id)) {
            match read_table(id) {
                Ok(read) => tables.extend(read),
                Err(cause) => unknown.push(Unknown {
                    place: id.to_string(),
                    cause,
                }),
            }
        }
        Self { tables, unknown }
    }
}

/// Reads a table. One that iptables-nft and `nft` share by name comes back as a part for each.
fn read_table(id: &TableId) -> Result<Vec<Table>, Error> {
    let native = || {
        nftables::read(&TableId {
            backend: Backend::Nftables,
            ..id.clone()
        })
    };
    if id.backend == Backend::Nftables {
        return Ok(vec![native()?]);
    }
    let iptables::Listing { mut table, partial } = iptables::read(id)?;
    if !partial {
        return Ok(vec![table]);
    }
    let mut native = native()?;
    let shown: HashSet<_> = table
        .chains
        .iter()
        .map(|chain| chain.name.clone())
        .collect();
    let mut hidden: HashSet<_> = native
        .chains
        .iter()
        .map(|chain| chain.name.clone())
        .filter(|name| !shown.contains(name))
        .collect();
    loop {
        let entered = native
            .rules()
            .filter(|(chain, _)| hidden.contains(&chain.name));
        let entered: Vec<_> = entered
            .filter_map(|(_, rule)| rule.target())
            .filter(|name| !hidden.contains(*name))
            .collect();
        if entered.is_empty() {
            break;
        }
        hidden.extend(entered.into_iter().map(str::to_owned));
    }
    native.chains.retain(|chain| hidden.contains(&chain.name));
    table.chains.retain(|chain| !hidden.contains(&chain.name));
    Ok(vec![table, native])
}

/// Makes `edits`: native nftables in one transaction, and each iptables table in one commit.
///
/// A commit that fails changes nothing and does not stop the others. The first failure is returned.
pub fn apply<'a>(edits: impl IntoIterator<Item = &'a (TableId, Edit)>) -> Result<(), Error> {
    let mut native = Vec::new();
    let mut by_table: BTreeMap<&TableId, Vec<Edit>> = BTreeMap::new();
    for (id, edit) in edits {
        match id.backend {
            Backend::Nftables => native.push((id, edit)),
            _ => by_table.entry(id).or_default().push(edit.clone()),
        }
    }
    let mut outcomes: Vec<_> = by_table
        .iter()
        .map(|(id, edits)| iptables::apply(id, edits))
        .collect();
    if !native.is_empty() {
        outcomes.push(nftables::apply(&native));
    }
    outcomes.into_iter().collect()
}
