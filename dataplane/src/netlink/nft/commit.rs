//! Changes to one table, made all at once or not at all.

use std::fmt;

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_netfilter::nftables::{
    self as nft, ChainAttribute, ChainMessage, DataAttribute, HookNumber, ListAttribute,
    NfTablesMessage as Message, RuleAttribute, RuleMessage, SetAttribute, SetElementAttribute,
    SetElementList, SetElementMessage, SetFlags, SetMessage, TableAttribute, TableFlags,
    TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterProtoFamily, NetfilterSubsystem,
};

use super::{Element, Holds, Hook, Rule, Set, Type, Value};
use crate::netlink::socket::Request;
use crate::netlink::{self, NetfilterSocket, Result, netfilter};

/// Keeps a list of elements under the 64 KiB that one attribute holds.
const ELEMENTS_PER_MESSAGE: usize = 256;
/// The kernel rounds it up to one tick.
const SHORTEST_MS: u64 = 1;
const VERDICT_TYPE: u32 = 0xffff_ff00;
/// The bits that `nft` gives each part in the number of a concatenated type.
const TYPE_BITS: u32 = 6;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// Also wakes a dormant table.
    AddTable,
    DeleteTable,
    AddSet(Set),
    DeleteSet(String),
    AddChain(String, Option<Hook>),
    FlushChain(String),
    DeleteChain(String),
    AddRule {
        chain: String,
        rule: Rule,
        comment: String,
    },
    /// Adding an `expiring` twin of an element makes that one expire, from Linux 6.12.
    AddElements(&'static str, Vec<(Vec<u8>, Element)>),
    DeleteElements(&'static str, Vec<Vec<u8>>),
}

impl NetfilterSocket {
    pub fn commit(&mut self, table: &str, changes: &[Change]) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let mut requests = vec![boundary(ControlMessage::BatchBegin)];
        let mut causes = vec![None];
        for change in changes {
            change.encode(table, &mut requests);
            causes.resize(requests.len(), Some(change));
        }
        requests.push(boundary(ControlMessage::BatchEnd));
        self.0
            .call_silent(&requests, |index| match causes.get(index) {
                Some(Some(change)) => format!("{change} in the nftables table inet {table}"),
                _ => format!("change the nftables table inet {table}"),
            })
    }
}

impl Change {
    fn encode(&self, table: &str, requests: &mut Vec<Request>) {
        let mut send = |message, flags| requests.push(request(message, flags));
        let in_chain = |chain: &str| {
            vec![
                RuleAttribute::Table(table.into()),
                RuleAttribute::Chain(chain.into()),
            ]
        };
        let chain_named = |name: &str| {
            vec![
                ChainAttribute::Table(table.into()),
                ChainAttribute::Name(name.into()),
            ]
        };
        match self {
            Self::AddTable => {
                let mut message = table_named(table);
                message
                    .attributes
                    .push(TableAttribute::Flags(TableFlags::empty()));
                send(Message::NewTable(message), NLM_F_CREATE);
            }
            Self::DeleteTable => send(Message::DeleteTable(table_named(table)), 0),
            Self::AddSet(set) => send(Message::NewSet(set.declaration(table)), NLM_F_CREATE),
            Self::DeleteSet(name) => send(Message::DeleteSet(set_named(table, name)), 0),
            Self::AddChain(name, hook) => {
                let mut attributes = chain_named(name);
                attributes.extend(hook.iter().flat_map(Hook::attributes));
                send(Message::NewChain(ChainMessage { attributes }), NLM_F_CREATE);
            }
            Self::FlushChain(name) => send(
                Message::DeleteRule(RuleMessage {
                    attributes: in_chain(name),
                }),
                0,
            ),
            Self::DeleteChain(name) => {
                send(
                    Message::DeleteChain(ChainMessage {
                        attributes: chain_named(name),
                    }),
                    0,
                );
            }
            Self::AddRule {
                chain,
                rule,
                comment,
            } => {
                let mut attributes = in_chain(chain);
                attributes.push(RuleAttribute::Expressions(
                    rule.expressions().map(Into::into).collect(),
                ));
                attributes.push(RuleAttribute::UserData(user_data(comment)));
                send(
                    Message::NewRule(RuleMessage { attributes }),
                    NLM_F_CREATE | NLM_F_APPEND,
                );
            }
            Self::AddElements(set, elements) => {
                for some in elements.chunks(ELEMENTS_PER_MESSAGE) {
                    let some = some
                        .iter()
                        .map(|(key, element)| (key.as_slice(), Some(element)));
                    send(
                        Message::NewSetElement(element_list(table, set, some)),
                        NLM_F_CREATE,
                    );
                }
            }
            Self::DeleteElements(set, keys) => {
                for some in keys.chunks(ELEMENTS_PER_MESSAGE) {
                    let some = some.iter().map(|key| (key.as_slice(), None));
                    send(Message::DeleteSetElement(element_list(table, set, some)), 0);
                }
            }
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AddTable => write!(f, "start"),
            Self::DeleteTable => write!(f, "delete everything"),
            Self::AddSet(set) => write!(f, "add the set {}", set.name),
            Self::DeleteSet(name) => write!(f, "delete the set {name}"),
            Self::AddChain(name, _) => write!(f, "add the chain {name}"),
            Self::FlushChain(name) => write!(f, "empty the chain {name}"),
            Self::DeleteChain(name) => write!(f, "delete the chain {name}"),
            Self::AddRule { chain, .. } => write!(f, "add a rule to the chain {chain}"),
            Self::AddElements(set, _) => write!(f, "add to the set {set}"),
            Self::DeleteElements(set, _) => write!(f, "delete from the set {set}"),
        }
    }
}

impl Hook {
    fn attributes(&self) -> [ChainAttribute; 2] {
        let hook = vec![
            nft::Hook::Number(HookNumber::Other(self.point as u32)),
            nft::Hook::Priority(self.priority.cast_unsigned()),
        ];
        let kind = if self.nat { "nat" } else { "filter" };
        [
            ChainAttribute::Hook(hook),
            ChainAttribute::Type(kind.to_owned()),
        ]
    }
}

impl Set {
    fn declaration(&self, table: &str) -> SetMessage {
        let number = |parts: &[Type]| {
            parts
                .iter()
                .fold(0, |sum, part| sum << TYPE_BITS | *part as u32)
        };
        let length = |parts: &[Type]| {
            let each = |part: &Type| if *part == Type::Ipv6Address { 16 } else { 4 };
            parts.iter().map(each).sum()
        };
        let mut message = set_named(table, self.name);
        message.attributes.extend([
            // The kernel insists on an id, although rules here refer to sets by name.
            SetAttribute::Id(0),
            SetAttribute::KeyType(number(&self.key)),
            SetAttribute::KeyLen(length(&self.key)),
        ]);
        let mut flags = SetFlags::empty();
        flags.set(SetFlags::Map, self.holds != Holds::Nothing);
        flags.set(SetFlags::Timeout, self.timed);
        message.attributes.push(SetAttribute::Flags(flags));
        message.attributes.extend(match &self.holds {
            Holds::Nothing => vec![],
            Holds::Verdict => vec![SetAttribute::DataType(VERDICT_TYPE)],
            Holds::Data(parts) => {
                vec![
                    SetAttribute::DataType(number(parts)),
                    SetAttribute::DataLen(length(parts)),
                ]
            }
        });
        message
    }
}

pub(super) fn request(message: Message, flags: u16) -> Request {
    netfilter::request(NetfilterProtoFamily::Inet, message, flags)
}

pub(super) fn table_named(table: &str) -> TableMessage {
    TableMessage {
        attributes: vec![TableAttribute::Name(table.into())],
    }
}

fn set_named(table: &str, name: &str) -> SetMessage {
    SetMessage {
        attributes: vec![
            SetAttribute::Table(table.into()),
            SetAttribute::Name(name.into()),
        ],
    }
}

pub(super) fn element_list<'a>(
    table: &str,
    set: &str,
    elements: impl IntoIterator<Item = (&'a [u8], Option<&'a Element>)>,
) -> SetElementMessage {
    let elements = elements.into_iter().map(|(key, element)| {
        let mut attributes = vec![SetElementAttribute::Key(DataAttribute::Value(key.into()))];
        if let Some(Element {
            value,
            comment,
            expiring,
        }) = element
        {
            attributes.extend(expiring.then_some(SetElementAttribute::Timeout(SHORTEST_MS)));
            let data = match value {
                Value::Nothing => None,
                Value::Verdict(verdict) => Some(verdict.data()),
                Value::Data(bytes) => Some(DataAttribute::Value(bytes.clone())),
            };
            attributes.extend(data.map(SetElementAttribute::Data));
            attributes.extend(
                comment
                    .as_deref()
                    .map(user_data)
                    .map(SetElementAttribute::UserData),
            );
        }
        ListAttribute::Element(attributes)
    });
    let elements: Vec<_> = elements.collect();
    let mut attributes = vec![
        SetElementList::Table(table.into()),
        SetElementList::Set(set.into()),
    ];
    if !elements.is_empty() {
        attributes.push(SetElementList::Elements(elements));
    }
    SetElementMessage { attributes }
}

/// A comment as `nft` stores one: type 0, a length, and a C string.
fn user_data(comment: &str) -> Vec<u8> {
    [&[0, comment.len() as u8 + 1], comment.as_bytes(), &[0]].concat()
}

fn boundary(message: ControlMessage) -> Request {
    let subsystem = u8::from(NetfilterSubsystem::NfTables).into();
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, subsystem);
    netlink::request(&NetfilterMessage::new(header, message), 0)
}
