//! What the portmap plugin wrote, by container, in every backend.
//!
//! Removing rules leaves conntrack alone, so open connections go on as long as the node keeps some
//! NAT rule: write their replacements first.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use super::{
    Action, Backend, Chain, Edit, Error, Hook, Rule, Table, TableId, Test, Unknown, iptables,
    tables,
};

/// The native backend's table, in the families `ip` and `ip6`.
pub const TABLE: &str = "cni_hostport";
/// Its chain that is tried first. Only some releases put the rules that name a hostIP there.
pub const HOST_IP_CHAIN: &str = "hostip_hostports";
/// The iptables chain from which each container's own is entered.
const ENTRY_CHAIN: &str = "CNI-HOSTPORT-DNAT";
/// Up to this many containers' chains are listed one by one, which spares reading kube-proxy's rules.
const FEW: usize = 8;

/// One container's rules in one table; a dual-stack container has two of these.
#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub table: TableId,
    /// portmap cuts its comment at 255 bytes, so after a very long network name this is only a prefix.
    pub id: String,
    /// The native backend does not record it.
    pub network: Option<String>,
    /// The pod's addresses.
    pub targets: BTreeSet<IpAddr>,
    pub ports: Vec<Port>,
    edits: Vec<(TableId, Edit)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    /// `tcp`, `udp` or `sctp`.
    pub protocol: String,
    pub host_ip: Option<IpAddr>,
    pub host_port: u16,
    pub target: SocketAddr,
    /// The translating rule: its chain, its text, and in native nftables its handle.
    pub chain: String,
    pub rule: String,
    pub handle: Option<u64>,
}

#[derive(Debug, Default)]
pub struct Survey {
    /// Within a chain, in the order in which the kernel tries them.
    pub containers: Vec<Container>,
    pub unknown: Vec<Unknown>,
}

/// Lists every container that has rules.
///
/// Where portmap never ran on nftables this starts no program. The legacy backend has no way to
/// list one chain without copying the whole `nat` table out of the kernel.
pub fn survey() -> Survey {
    let (ids, mut unknown) = tables::list();
    let mut found = Vec::new();
    for id in ids.iter().filter(|id| may_hold_rules(id)) {
        match read(id) {
            Ok(tables) => found.extend(tables.iter().flat_map(containers)),
            Err(cause) => unknown.push(Unknown {
                place: id.to_string(),
                cause,
            }),
        }
    }
    Survey {
        containers: found,
        unknown,
    }
}

/// Removes these containers' rules. If another program changed them since the survey, survey again.
pub fn remove<'a>(containers: impl IntoIterator<Item = &'a Container>) -> Result<(), Error> {
    super::apply(
        containers
            .into_iter()
            .flat_map(|container| &container.edits),
    )
}

/// The edits that take everything of portmap's out of `table`, shared chains included.
pub fn removal(table: &Table) -> Vec<Edit> {
    let own = |chain: &str| {
        ["CNI-HOSTPORT-", "CNI-DN-", "CNI-SN-"]
            .iter()
            .any(|prefix| chain.starts_with(prefix))
    };
    match table.id.backend {
        _ if !may_hold_rules(&table.id) => Vec::new(),
        Backend::Nftables => vec![Edit::DeleteTable],
        _ => table.removal(own, |_, _| false),
    }
}

/// Whether packets from outside still reach portmap's chains in `table`.
pub fn is_entered(table: &Table) -> bool {
    let entries = table
        .chains
        .iter()
        .filter(|chain| chain.base.is_some_and(|base| base.hook == Hook::Prerouting));
    let mut targets = entries
        .flat_map(|chain| &chain.rules)
        .filter_map(Rule::target);
    targets.any(|target| target == ENTRY_CHAIN || table.id.name == TABLE)
}

fn may_hold_rules(id: &TableId) -> bool {
    id.name
        == if id.backend == Backend::Nftables {
            TABLE
        } else {
            "nat"
        }
}

/// Reads as little of a table as shows all of portmap's containers.
fn read(id: &TableId) -> Result<Vec<Table>, Error> {
    match id.backend {
        Backend::Nftables => return super::read_table(id),
        Backend::IptablesNft if !tables::has_rules(id, ENTRY_CHAIN)? => return Ok(Vec::new()),
        _ => {}
    }
    let mut table = iptables::read_chain(id, ENTRY_CHAIN)?;
    let own: BTreeSet<_> = table
        .rules()
        .filter_map(|(_, rule)| rule.target().map(str::to_owned))
        .collect();
    if own.len()
        > if id.backend == Backend::IptablesNft {
            FEW
        } else {
            0
        }
    {
        return super::read_table(id);
    }
    for chain in own.iter().filter(|chain| chain.starts_with("CNI-DN-")) {
        table.chains.extend(iptables::read_chain(id, chain)?.chains);
    }
    Ok(vec![table])
}

/// The containers that have rules in `table`.
pub fn containers(table: &Table) -> Vec<Container> {
    if !may_hold_rules(&table.id) {
        return Vec::new();
    }
    let chains = table.chains_by_name();
    let mut found = Vec::<Container>::new();
    let mut positions = BTreeMap::new();
    for (chain, rule) in table.rules() {
        let Some((key, network, id)) = owner(&table.id, chain, rule) else {
            continue;
        };
        let at = *positions.entry(key).or_insert(found.len());
        if at == found.len() {
            let mut container = Container {
                table: table.id.clone(),
                id: id.to_owned(),
                network: network.map(str::to_owned),
                targets: BTreeSet::new(),
                ports: Vec::new(),
                edits: Vec::new(),
            };
            if let Some(own) = rule.target().and_then(|name| chains.get(name)) {
                own.rules.iter().for_each(|rule| container.learn(own, rule));
                container
                    .edits
                    .push((table.id.clone(), Edit::DeleteChain(own.name.clone())));
            }
            found.push(container);
        }
        if let Some(container) = found.get_mut(at) {
            container.learn(chain, rule);
            let edit = Edit::DeleteRule {
                chain: chain.name.clone(),
                rule: rule.clone(),
            };
            container.edits.push((table.id.clone(), edit));
        }
    }
    found
}

/// If a rule in a shared chain is one container's: what groups its rules, its network and its id.
fn owner<'a>(
    table: &TableId,
    chain: &Chain,
    rule: &'a Rule,
) -> Option<(&'a str, Option<&'a str>, &'a str)> {
    if table.backend == Backend::Nftables {
        let own =
            !rule.comment.is_empty() && matches!(rule.action, Action::Dnat(_) | Action::Masquerade);
        return own.then_some((&rule.comment, None, &rule.comment));
    }
    let own = rule
        .target()
        .filter(|own| chain.name == ENTRY_CHAIN && own.starts_with("CNI-DN-"))?;
    let named = rule
        .comment
        .strip_prefix("dnat name: \"")
        .and_then(|rest| rest.split_once("\" id: \""));
    Some(match named {
        Some((network, id)) => (own, Some(network), id.trim_end_matches(['"', '.'])),
        None => (own, None, own),
    })
}

impl Container {
    fn learn(&mut self, chain: &Chain, rule: &Rule) {
        match rule.action {
            Action::Dnat(target) => {
                self.targets.insert(target.ip());
                self.ports.extend(port(chain, rule, target));
            }
            Action::Masquerade => self.targets.extend(rule.destination()),
            _ => {}
        }
    }
}

fn port(chain: &Chain, rule: &Rule, target: SocketAddr) -> Option<Port> {
    let (mut protocol, mut host_port) = (None, None);
    for test in rule.required() {
        match test {
            Test::Protocol(names) => protocol = names.first().cloned(),
            Test::Port(ranges) => host_port = ranges.first().map(|range| *range.start()),
            _ => {}
        }
    }
    Some(Port {
        protocol: protocol?,
        host_ip: rule.destination(),
        host_port: host_port?,
        target,
        chain: chain.name.clone(),
        rule: rule.text.clone(),
        handle: rule.handle,
    })
}
