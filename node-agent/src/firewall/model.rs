//! Other programs' rules, in terms that do not depend on where they are kept.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ipnetwork::IpNetwork;

use super::Edit;

/// The three places where a node keeps rules. Each one's tools are blind to the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Backend {
    IptablesNft,
    IptablesLegacy,
    Nftables,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    Ip,
    Ip6,
    /// Both at once; nftables only.
    Inet,
}

impl Family {
    /// The name that `nft` uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ip => "ip",
            Self::Ip6 => "ip6",
            Self::Inet => "inet",
        }
    }

    /// Whether a table of this family sees packets to `address`.
    pub fn sees(self, address: IpAddr) -> bool {
        self == Self::Inet || (self == Self::Ip) == address.is_ipv4()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TableId {
    pub backend: Backend,
    pub family: Family,
    pub name: String,
}

impl TableId {
    pub fn new(backend: Backend, family: Family, name: &str) -> Self {
        Self {
            backend,
            family,
            name: name.to_owned(),
        }
    }

    /// The command with which an operator edits this table.
    pub fn command(&self) -> &'static str {
        match (self.backend, self.family) {
            (Backend::Nftables, _) => "nft",
            (Backend::IptablesNft, Family::Ip6) => "ip6tables-nft",
            (Backend::IptablesNft, _) => "iptables-nft",
            (Backend::IptablesLegacy, Family::Ip6) => "ip6tables-legacy",
            (Backend::IptablesLegacy, _) => "iptables-legacy",
        }
    }
}

impl fmt::Display for TableId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.backend {
            Backend::Nftables => write!(f, "nft {} {}", self.family.name(), self.name),
            _ => write!(f, "{} {}", self.command(), self.name),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub id: TableId,
    pub chains: Vec<Chain>,
}

impl Table {
    /// Every rule, with the chain that holds it.
    pub fn rules(&self) -> impl Iterator<Item = (&Chain, &Rule)> {
        self.chains
            .iter()
            .flat_map(|chain| chain.rules.iter().map(move |rule| (chain, rule)))
    }

    pub fn chains_by_name(&self) -> HashMap<&str, &Chain> {
        self.chains
            .iter()
            .map(|chain| (chain.name.as_str(), chain))
            .collect()
    }

    /// The table as the deletions among `edits` that concern it would leave it.
    pub fn after(&self, edits: &[&(TableId, Edit)]) -> Self {
        let (mut chains, mut rules) = (HashSet::new(), HashSet::new());
        for (_, edit) in edits.iter().filter(|(id, _)| *id == self.id) {
            match edit {
                Edit::DeleteRule { chain, rule } => _ = rules.insert((chain, &rule.text)),
                Edit::DeleteChain(chain) => _ = chains.insert(chain),
                Edit::InsertRule { .. } => {}
                Edit::DeleteTable => chains.extend(self.chains.iter().map(|chain| &chain.name)),
            }
        }
        let rest = |chain: &Chain| Chain {
            name: chain.name.clone(),
            base: chain.base,
            rules: chain
                .rules
                .iter()
                .filter(|rule| !rules.contains(&(&chain.name, &rule.text)))
                .cloned()
                .collect(),
        };
        Self {
            id: self.id.clone(),
            chains: self
                .chains
                .iter()
                .filter(|chain| !chains.contains(&chain.name))
                .map(rest)
                .collect(),
        }
    }

    /// The edits that remove the chosen chains, whatever enters them, and the chosen rules elsewhere.
    pub fn removal(
        &self,
        chains: impl Fn(&str) -> bool,
        rules: impl Fn(&Chain, &Rule) -> bool,
    ) -> Vec<Edit> {
        let (going, staying): (Vec<_>, Vec<_>) = self
            .chains
            .iter()
            .partition(|chain| chain.base.is_none() && chains(&chain.name));
        let names: HashSet<_> = going.iter().map(|chain| chain.name.as_str()).collect();
        let mut edits = Vec::new();
        for chain in staying {
            let chosen = |rule: &&Rule| {
                rule.target().is_some_and(|name| names.contains(name)) || rules(chain, rule)
            };
            let delete = |rule: &Rule| Edit::DeleteRule {
                chain: chain.name.clone(),
                rule: rule.clone(),
            };
            edits.extend(chain.rules.iter().filter(chosen).map(delete));
        }
        edits.extend(
            going
                .iter()
                .map(|chain| Edit::DeleteChain(chain.name.clone())),
        );
        edits
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    pub name: String,
    /// Set where the kernel, and not another rule, enters the chain.
    pub base: Option<Base>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Base {
    pub hook: Hook,
    pub priority: i64,
    /// Whether the policy drops what no rule accepted.
    pub drops: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

impl Hook {
    pub(super) fn named(name: &str) -> Option<Self> {
        Some(match name.to_ascii_lowercase().as_str() {
            "prerouting" => Self::Prerouting,
            "input" => Self::Input,
            "forward" => Self::Forward,
            "output" => Self::Output,
            "postrouting" => Self::Postrouting,
            _ => return None,
        })
    }
}

/// One rule. A rule with an inline verdict map is one `Rule` per entry, all with the same handle.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    /// As the backend's tool lists it, without the chain's name.
    pub text: String,
    /// Native nftables names a rule by this; iptables, by its text.
    pub handle: Option<u64>,
    pub comment: String,
    pub matches: Vec<Match>,
    pub action: Action,
}

impl Rule {
    /// The chain that this rule jumps or goes to.
    pub fn target(&self) -> Option<&str> {
        match &self.action {
            Action::Jump(chain) | Action::Goto(chain) => Some(chain),
            _ => None,
        }
    }

    /// The tests that a packet must pass, leaving out those that it must fail.
    pub fn required(&self) -> impl Iterator<Item = &Test> {
        self.matches
            .iter()
            .filter(|each| !each.negated)
            .map(|each| &each.test)
    }

    /// The one address that the rule requires as destination, if it names one.
    pub fn destination(&self) -> Option<IpAddr> {
        self.required().find_map(|test| match test {
            Test::Destination(ranges) => match ranges.as_slice() {
                [range] if range.start() == range.end() => Some(*range.start()),
                _ => None,
            },
            _ => None,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    pub negated: bool,
    pub test: Test,
}

/// A test passes when the packet has any of the listed values.
#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    Source(Vec<RangeInclusive<IpAddr>>),
    Destination(Vec<RangeInclusive<IpAddr>>),
    /// Link names; a final `*` makes one a prefix.
    InLink(Vec<String>),
    OutLink(Vec<String>),
    /// Lower-case names such as `tcp`.
    Protocol(Vec<String>),
    SourcePort(Vec<RangeInclusive<u16>>),
    Port(Vec<RangeInclusive<u16>>),
    /// Conntrack states and statuses, in lower case: `new`, `established`, `dnat`.
    State(Vec<String>),
    Mark {
        value: u32,
        mask: u32,
    },
    /// The destination is one of the node's addresses.
    LocalDestination,
    Family(Family),
    /// Membership of a named set, whose content is not read.
    Set(String),
    /// Anything else: it may or may not hold.
    Other,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Action {
    /// The next rule is tried: counting, logging, changing a header.
    #[default]
    Continue,
    Accept,
    /// Drop or reject.
    Drop,
    Return,
    Jump(String),
    Goto(String),
    /// Port 0 keeps the packet's own.
    Dnat(SocketAddr),
    Masquerade,
    /// The mark becomes `(mark & !mask) ^ value`.
    SetMark {
        value: u32,
        mask: u32,
    },
    /// Any verdict may follow: a queue, a named verdict map, an extension that is not modelled.
    Other,
}

/// The addresses of `network`, first to last.
pub fn span(network: IpNetwork) -> RangeInclusive<IpAddr> {
    network.network()..=network.broadcast()
}
