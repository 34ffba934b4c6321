//! What the rules would do to the first packet of a connection.
//!
//! A test that cannot be decided is followed both ways, so a fate is certain only if every way ends in it.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use berth_dataplane::primary::footprint::fits;
use ipnetwork::IpNetwork;

use super::{Action, Chain, Hook, Rule, Table, TableId, Test, span};

/// IP in IP, and its other names in tools' listings.
pub const IPIP: &str = "ipencap";
const IPIP_ALIASES: [&str; 2] = ["4", "ipv4"];
/// How many values of the packet mark are followed at once before giving up on a chain.
const MARKS: usize = 64;
/// The kernel refuses loops, but a listing taken during a change could show one.
const DEPTH: usize = 64;

/// `None` stands for a value that is not known.
#[derive(Clone, Debug)]
pub struct Packet {
    pub source: Option<IpAddr>,
    /// Where a source that is not known lies.
    pub source_within: Option<IpNetwork>,
    pub destination: IpAddr,
    pub in_link: Option<String>,
    pub out_link: Option<String>,
    pub protocol: String,
    pub port: u16,
    /// Its destination was translated on the way in.
    pub translated: bool,
}

impl Packet {
    /// From anywhere, by any link.
    pub fn tcp(destination: IpAddr, port: u16) -> Self {
        Self {
            source: None,
            source_within: None,
            destination,
            in_link: None,
            out_link: None,
            protocol: "tcp".to_owned(),
            port,
            translated: false,
        }
    }
}

/// A rule, or without one the chain's policy.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub table: &'a TableId,
    pub chain: &'a Chain,
    pub rule: Option<&'a Rule>,
}

/// Two rules with the same text are two places.
impl PartialEq for Place<'_> {
    fn eq(&self, other: &Self) -> bool {
        let address = |place: &Self| place.rule.map(std::ptr::from_ref);
        std::ptr::eq(self.chain, other.chain) && address(self) == address(other)
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.rule.map_or("policy drop", |rule| &rule.text);
        write!(f, "{}, chain {}: {text}", self.table, self.chain.name)
    }
}

/// The ways in which a packet can leave one base chain.
#[derive(Clone, Debug, Default)]
pub struct Fate<'a> {
    pub may_pass: bool,
    /// The last place that can drop it.
    pub dropped: Option<Place<'a>>,
    /// The first place that can translate it.
    pub translated: Option<(Place<'a>, SocketAddr)>,
    /// The first rule that may or may not apply.
    pub doubt: Option<Place<'a>>,
}

/// Tables that are ready for many packets.
pub struct Tracer<'a>(Vec<Indexed<'a>>);

struct Indexed<'a> {
    id: &'a TableId,
    chains: HashMap<&'a str, &'a Chain>,
    entries: Vec<&'a Chain>,
}

impl<'a> Tracer<'a> {
    pub fn new(tables: impl IntoIterator<Item = &'a Table>) -> Self {
        let index = |table: &'a Table| Indexed {
            id: &table.id,
            chains: table.chains_by_name(),
            entries: table
                .chains
                .iter()
                .filter(|chain| chain.base.is_some())
                .collect(),
        };
        Self(tables.into_iter().map(index).collect())
    }

    /// The first place at `hook` that drops the packet on some way.
    pub fn possible_drop(&self, hook: Hook, packet: &Packet) -> Option<Place<'a>> {
        self.trace(hook, packet)
            .into_iter()
            .find_map(|(_, fate)| fate.dropped)
    }

    /// The first place at `hook` that drops the packet whichever way it goes.
    pub fn certain_drop(&self, hook: Hook, packet: &Packet) -> Option<Place<'a>> {
        let mut fates = self.trace(hook, packet).into_iter();
        fates.find_map(|(_, fate)| {
            fate.dropped
                .filter(|_| !fate.may_pass && fate.translated.is_none())
        })
    }

    /// The packet's fate in each chain at `hook`, with that chain, in the order in which it meets them.
    pub fn trace(&self, hook: Hook, packet: &Packet) -> Vec<(Place<'a>, Fate<'a>)> {
        let mut fates = Vec::new();
        for table in self
            .0
            .iter()
            .filter(|table| table.id.family.sees(packet.destination))
        {
            for &chain in &table.entries {
                let Some(base) = chain.base.filter(|base| base.hook == hook) else {
                    continue;
                };
                let mut walk = Walk::new(table, hook, packet);
                let entry = Place {
                    table: table.id,
                    chain,
                    rule: None,
                };
                if !walk.chain(chain, 0, 0).is_empty() {
                    match base.drops {
                        true => walk.fate.dropped = Some(entry),
                        false => walk.fate.may_pass = true,
                    }
                }
                fates.push((base.priority, entry, walk.fate));
            }
        }
        fates.sort_by_key(|(priority, ..)| *priority);
        fates
            .into_iter()
            .map(|(_, entry, fate)| (entry, fate))
            .collect()
    }
}

struct Walk<'a, 'p> {
    table: &'p Indexed<'a>,
    hook: Hook,
    packet: &'p Packet,
    fate: Fate<'a>,
    walked: HashMap<(&'a str, u32), BTreeSet<u32>>,
}

impl<'a, 'p> Walk<'a, 'p> {
    fn new(table: &'p Indexed<'a>, hook: Hook, packet: &'p Packet) -> Self {
        Self {
            table,
            hook,
            packet,
            fate: Fate::default(),
            walked: HashMap::new(),
        }
    }

    /// Notes the verdicts that `chain` can reach, and returns the marks with which it can return.
    fn chain(&mut self, chain: &'a Chain, mark: u32, depth: usize) -> BTreeSet<u32> {
        if let Some(returned) = self.walked.get(&(chain.name.as_str(), mark)) {
            return returned.clone();
        }
        let (mut marks, mut returned) = (BTreeSet::from([mark]), BTreeSet::new());
        for rule in chain
            .rules
            .iter()
            .filter(|rule| rule.action != Action::Continue)
        {
            let place = Place {
                table: self.table.id,
                chain,
                rule: Some(rule),
            };
            if marks
                .iter()
                .all(|&mark| self.applies(rule, mark) == Some(false))
            {
                continue;
            }
            let mut next = BTreeSet::new();
            for mark in marks {
                let applies = self.applies(rule, mark);
                if applies.is_none() {
                    self.fate.doubt.get_or_insert(place);
                }
                if applies != Some(true) {
                    next.insert(mark);
                }
                if applies == Some(false) {
                    continue;
                }
                match &rule.action {
                    Action::Accept | Action::Masquerade => self.fate.may_pass = true,
                    Action::Drop => self.fate.dropped = Some(place),
                    Action::Dnat(target) => {
                        _ = self.fate.translated.get_or_insert((place, *target))
                    }
                    Action::Return => _ = returned.insert(mark),
                    Action::SetMark { value, mask } => _ = next.insert((mark & !mask) ^ value),
                    Action::Jump(name) => next.extend(self.enter(name, place, mark, depth)),
                    Action::Goto(name) => returned.extend(self.enter(name, place, mark, depth)),
                    Action::Continue | Action::Other => next.extend(self.anything(place, mark)),
                }
            }
            marks = if next.len() > MARKS {
                self.anything(place, mark)
            } else {
                next
            };
        }
        returned.extend(marks);
        self.walked.insert((&chain.name, mark), returned.clone());
        returned
    }

    fn enter(&mut self, name: &str, from: Place<'a>, mark: u32, depth: usize) -> BTreeSet<u32> {
        match self.table.chains.get(name) {
            Some(chain) if depth < DEPTH => self.chain(chain, mark, depth + 1),
            _ => self.anything(from, mark),
        }
    }

    /// What happens at `place` is not known: the packet may be accepted, or go on.
    fn anything(&mut self, place: Place<'a>, mark: u32) -> BTreeSet<u32> {
        self.fate.may_pass = true;
        self.fate.doubt.get_or_insert(place);
        BTreeSet::from([mark])
    }

    fn applies(&self, rule: &Rule, mark: u32) -> Option<bool> {
        let mut applies = Some(true);
        for each in &rule.matches {
            match self.holds(&each.test, mark) {
                Some(holds) if holds == each.negated => return Some(false),
                Some(_) => {}
                None => applies = None,
            }
        }
        applies
    }

    fn holds(&self, test: &Test, mark: u32) -> Option<bool> {
        let packet = self.packet;
        let named = |patterns: &[String], link: &Option<String>| {
            link.as_ref()
                .map(|link| patterns.iter().any(|pattern| fits(pattern, link)))
        };
        Some(match test {
            Test::Source(ranges) => {
                let source = span(
                    packet
                        .source
                        .map(IpNetwork::from)
                        .or(packet.source_within)?,
                );
                let all = ranges
                    .iter()
                    .any(|range| range.contains(source.start()) && range.contains(source.end()));
                let some = ranges
                    .iter()
                    .any(|range| range.start() <= source.end() && source.start() <= range.end());
                (all || !some).then_some(all)?
            }
            Test::Destination(ranges) => ranges
                .iter()
                .any(|range| range.contains(&packet.destination)),
            // Nothing that is traced comes from or goes to the loopback link.
            Test::InLink(names) | Test::OutLink(names) if names == &["lo"] => false,
            Test::InLink(patterns) => named(patterns, &packet.in_link)?,
            Test::OutLink(patterns) => named(patterns, &packet.out_link)?,
            Test::Protocol(names) => names.iter().any(|name| {
                *name == packet.protocol
                    || (packet.protocol == IPIP && IPIP_ALIASES.contains(&name.as_str()))
            }),
            // A client's port is ephemeral, so a rule for a server's replies does not apply.
            Test::SourcePort(ranges) if ranges.iter().all(|range| *range.end() < 32768) => false,
            Test::Port(ranges) => ranges.iter().any(|range| range.contains(&packet.port)),
            Test::State(states) => states
                .iter()
                .any(|state| state == "new" || (state == "dnat" && packet.translated)),
            Test::Mark { value, mask } => mark & mask == *value,
            Test::LocalDestination => self.hook != Hook::Forward,
            Test::Family(family) => family.sees(packet.destination),
            Test::SourcePort(_) | Test::Set(_) | Test::Other => return None,
        })
    }
}
