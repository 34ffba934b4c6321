//! Reading one table. Only names, hooks, comments and elements are decoded.

use std::cell::RefCell;

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, NfTablesMessage as Message, RuleAttribute, RuleMessage,
    SetAttribute, SetMessage, TableFlags,
};
use nix::libc;

use super::commit::{element_list, request, table_named};
use super::{Element, Extent, Layout, Table, Value, Verdict};
use crate::netlink::netfilter::read_number;
use crate::netlink::{Errno, NetfilterSocket, Result, attribute, attributes, text};

// From linux/netfilter/nf_tables.h.
pub(super) const ANY_TABLE: u16 = 1;
const TABLE_FLAGS: u16 = 2;
pub(super) const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const HOOK_POINT: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
const RULE_CHAIN: u16 = 2;
const RULE_USER_DATA: u16 = 7;
const SET_NAME: u16 = 2;
const SET_FLAGS: u16 = 3;
const LIST_ELEMENTS: u16 = 3;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_EXPIRATION: u16 = 5;
const ELEMENT_USER_DATA: u16 = 6;
const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;
const VERDICT_CODE: u16 = 1;
const VERDICT_CHAIN: u16 = 2;

/// Each key has a reply of its own, and they must all fit the socket's buffer.
const KEYS_PER_REQUEST: usize = 32;

impl NetfilterSocket {
    pub fn has_table(&mut self, table: &str) -> Result<bool> {
        Ok(self.table_flags(table)?.is_some())
    }

    /// As much of the table as a plan toward `wanted` needs; `None` if there is no such table.
    pub fn layout(&mut self, wanted: &Table, extent: Extent) -> Result<Option<Layout>> {
        let table = wanted.name;
        let Some(flags) = self.table_flags(table)? else {
            return Ok(None);
        };
        let mut layout = Layout {
            dormant: flags.contains(TableFlags::Dormant),
            ..Layout::default()
        };
        let rules = Message::GetRule(RuleMessage {
            attributes: vec![RuleAttribute::Table(table.into())],
        });
        let rules = self.dump(table, rules, |rule| {
            Some((
                text(attribute(rule, RULE_CHAIN)?),
                comment(rule, RULE_USER_DATA),
            ))
        })?;
        for (chain, comment) in rules {
            layout
                .rules
                .entry(chain)
                .or_default()
                .push(comment.unwrap_or_default());
        }
        // Listing chains lists every other program's too, so it is left out where rules prove them.
        if extent == Extent::AtLeast && layout.assume_declared(wanted) {
            layout.suffices = true;
            return Ok(Some(layout));
        }
        let chains = Message::GetChain(ChainMessage {
            attributes: vec![ChainAttribute::Table(table.into())],
        });
        let chains = self.dump(table, chains, |chain| {
            let hook = attribute(chain, CHAIN_HOOK).and_then(|hook| {
                Some((
                    read_number(hook, HOOK_POINT)?,
                    read_number(hook, HOOK_PRIORITY)?.cast_signed(),
                    read_number(chain, CHAIN_POLICY)?.cast_signed(),
                ))
            });
            Some((text(attribute(chain, CHAIN_NAME)?), hook))
        })?;
        let sets = Message::GetSet(SetMessage {
            attributes: vec![SetAttribute::Table(table.into())],
        });
        let sets = self.dump(table, sets, |set| {
            // An anonymous set goes with its rule.
            let anonymous =
                read_number(set, SET_FLAGS).unwrap_or(0) & libc::NFT_SET_ANONYMOUS as u32 != 0;
            attribute(set, SET_NAME).filter(|_| !anonymous).map(text)
        })?;
        layout.chains.extend(chains);
        layout.sets.extend(sets);
        Ok(Some(layout))
    }

    /// A set's elements by key. While the kernel resizes the set, some may be missed.
    pub fn elements(&mut self, table: &str, set: &str) -> Result<Vec<(Vec<u8>, Element)>> {
        let lists = self.dump(
            table,
            Message::GetSetElement(element_list(table, set, [])),
            read_elements,
        )?;
        Ok(lists.into_iter().flatten().collect())
    }

    /// The elements with these keys, however large the set.
    pub fn elements_at(
        &mut self,
        table: &str,
        set: &str,
        mut keys: &[Vec<u8>],
    ) -> Result<Vec<(Vec<u8>, Element)>> {
        let found = RefCell::new(Vec::new());
        let mut stride = 1;
        while let Some((asked, _)) = keys.split_at_checked(stride.min(keys.len()).max(1)) {
            let earlier = found.borrow().len();
            let list = element_list(table, set, asked.iter().map(|key| (key.as_slice(), None)));
            self.read(table, Message::GetSetElement(list), 0, |reply| {
                read_elements(reply).map(|elements| found.borrow_mut().extend(elements))
            })?;
            // The kernel stops at the first key that it lacks.
            let answered = found.borrow().len() - earlier;
            let lacks = answered < asked.len();
            keys = keys
                .get(answered + usize::from(lacks)..)
                .unwrap_or_default();
            stride = if lacks { 1 } else { KEYS_PER_REQUEST };
        }
        Ok(found.into_inner())
    }

    fn table_flags(&mut self, table: &str) -> Result<Option<TableFlags>> {
        let message = Message::GetTable(table_named(table));
        let flags = self.read(table, message, 0, |table| read_number(table, TABLE_FLAGS))?;
        Ok(flags.first().copied().map(TableFlags::from_bits_retain))
    }

    fn dump<T>(
        &mut self,
        table: &str,
        message: Message,
        read: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>> {
        self.read(table, message, NLM_F_DUMP, read)
    }

    /// What does not exist reads as empty.
    fn read<T>(
        &mut self,
        table: &str,
        message: Message,
        flags: u16,
        read: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>> {
        let in_table =
            |reply: &[u8]| attribute(reply, ANY_TABLE).is_some_and(|name| text(name) == table);
        let read = |reply: &[u8]| in_table(reply).then(|| read(reply)).flatten();
        (self.ask("read nftables", &request(message, flags), read))
            .or_else(|error| error.or(&[Errno::ENOENT], Vec::new()))
    }
}

/// The elements in one of the kernel's replies.
pub fn read_elements(list: &[u8]) -> Option<Vec<(Vec<u8>, Element)>> {
    let elements = attributes(attribute(list, LIST_ELEMENTS)?).filter_map(|(_, element)| {
        let key = attribute(attribute(element, ELEMENT_KEY)?, DATA_VALUE)?;
        let value = attribute(element, ELEMENT_DATA)
            .and_then(read_value)
            .unwrap_or(Value::Nothing);
        Some((
            key.to_vec(),
            Element {
                value,
                comment: comment(element, ELEMENT_USER_DATA),
                expiring: attribute(element, ELEMENT_EXPIRATION).is_some(),
            },
        ))
    });
    Some(elements.collect())
}

fn read_value(data: &[u8]) -> Option<Value> {
    let Some(verdict) = attribute(data, DATA_VERDICT) else {
        return Some(Value::Data(attribute(data, DATA_VALUE)?.to_vec()));
    };
    let chain = attribute(verdict, VERDICT_CHAIN).map(text);
    Some(Value::Verdict(
        match read_number(verdict, VERDICT_CODE)?.cast_signed() {
            libc::NF_ACCEPT => Verdict::Accept,
            libc::NF_DROP => Verdict::Drop,
            libc::NFT_RETURN => Verdict::Return,
            libc::NFT_JUMP => Verdict::Jump(chain?),
            libc::NFT_GOTO => Verdict::Goto(chain?),
            _ => return None,
        },
    ))
}

fn comment(object: &[u8], user_data: u16) -> Option<String> {
    match attribute(object, user_data)? {
        [0, _length, comment @ ..] => Some(text(comment)),
        _ => None,
    }
}
