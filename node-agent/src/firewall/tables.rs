//! Which tables exist, from the kernel alone: no tool runs, and no table comes into being.

use berth_dataplane::netlink::Inventory;
use nix::libc::{NFPROTO_INET, NFPROTO_IPV4, NFPROTO_IPV6};

use super::{Backend, Error, Family, TableId, Unknown, iptables};

/// The tables of every backend, and the backends that would not say.
pub fn list() -> (Vec<TableId>, Vec<Unknown>) {
    let answers = [
        ("nftables", in_nftables()),
        ("iptables-legacy", iptables::legacy_tables(Family::Ip)),
        ("ip6tables-legacy", iptables::legacy_tables(Family::Ip6)),
    ];
    let (mut ids, mut unknown) = (Vec::new(), Vec::new());
    for (place, answer) in answers {
        match answer {
            Ok(found) => ids.extend(found),
            Err(cause) => unknown.push(Unknown {
                place: place.to_owned(),
                cause,
            }),
        }
    }
    ids.sort();
    (ids, unknown)
}

/// Whether a chain in nftables, iptables-nft's included, exists and holds a rule.
pub fn has_rules(table: &TableId, chain: &str) -> Result<bool, Error> {
    Ok(Inventory::open()?.has_rules(number(table.family), &table.name, chain)?)
}

/// False only if no rule of the table has `comment`. Of a legacy table the kernel does not tell.
pub fn may_have_comment(table: &TableId, comment: &str) -> bool {
    let ask = || Inventory::open()?.mentions(number(table.family), &table.name, comment);
    table.backend == Backend::IptablesLegacy || ask().unwrap_or(true)
}

fn in_nftables() -> Result<Vec<TableId>, Error> {
    let ids = Inventory::open()?
        .tables()?
        .into_iter()
        .filter_map(|(family, name)| {
            let family = [Family::Ip, Family::Ip6, Family::Inet]
                .into_iter()
                .find(|&each| number(each) == family)?;
            let emulated = family != Family::Inet && iptables::TABLES.contains(&name.as_str());
            let backend = if emulated {
                Backend::IptablesNft
            } else {
                Backend::Nftables
            };
            Some(TableId {
                backend,
                family,
                name,
            })
        });
    Ok(ids.collect())
}

fn number(family: Family) -> i32 {
    match family {
        Family::Ip => NFPROTO_IPV4,
        Family::Ip6 => NFPROTO_IPV6,
        Family::Inet => NFPROTO_INET,
    }
}
