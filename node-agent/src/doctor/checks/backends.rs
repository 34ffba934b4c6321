//! Rules in both of the iptables backends.

use berth_dataplane::finding::Severity;

use super::{Case, Code, Outcome, lines};
use crate::firewall::{Backend, Family, Table};
use crate::leftovers::Item;

pub fn split(case: &Case<'_>, outcome: &mut Outcome) {
    let stale: Vec<_> = case
        .dead()
        .flat_map(|other| &other.items)
        .filter_map(Item::edit)
        .collect();
    for family in [Family::Ip, Family::Ip6] {
        let summary = |backend| {
            let tables = case
                .node
                .ruleset
                .tables
                .iter()
                .filter(|table| table.id.backend == backend && table.id.family == family);
            let described = tables.filter_map(|table| describe(&table.after(&stale)));
            Some(described.collect::<Vec<_>>()).filter(|described| !described.is_empty())
        };
        if let Some(legacy) = summary(Backend::IptablesLegacy)
            && let Some(nft) = summary(Backend::IptablesNft)
        {
            let program = format!("{}tables", family.name());
            let remedy = format!(
                "a packet must pass both, and each tool shows only its own: compare {program}-nft-save with {program}-legacy-save, \
                 then set the host, kube-proxy and the CNI to one backend"
            );
            outcome.found(
                Code::IptablesSplit,
                Severity::Warning,
                program,
                lines(nft.into_iter().chain(legacy)),
                remedy,
            );
        }
    }
}

fn describe(table: &Table) -> Option<String> {
    let (chain, rule) = table.rules().next()?;
    Some(format!(
        "{} has {}, such as: {} {}",
        table.id,
        crate::output::count(table.rules().count(), "rule"),
        chain.name,
        rule.text
    ))
}
