//! Policy routing rules.

use std::fmt;

use ipnetwork::IpNetwork;
use netlink_packet_core::{DecodeError, NLM_F_DUMP, Parseable};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::rule::{RuleAttribute, RuleFlags, RuleMessage};

use super::{Errno, Family, Result, RouteSocket};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicyRule {
    pub family: Family,
    pub priority: u32,
    pub table: u32,
    pub source: Option<IpNetwork>,
    pub destination: Option<IpNetwork>,
    pub mark: Option<u32>,
    pub inverted: bool,
    /// As the kernel sent it, which names exactly this rule in a deletion.
    message: RuleMessage,
}

impl PolicyRule {
    /// `None` for a family other than IP.
    fn parse(payload: &[u8]) -> std::result::Result<Option<Self>, DecodeError> {
        let message = RuleMessage::parse(payload)?;
        let header = &message.header;
        let Some(family) = Family::BOTH
            .into_iter()
            .find(|&family| header.family == family.into())
        else {
            return Ok(None);
        };
        let mut rule = Self {
            family,
            priority: 0,
            table: header.table.into(),
            source: None,
            destination: None,
            mark: None,
            inverted: header.flags.contains(RuleFlags::Invert),
            message: message.clone(),
        };
        for attribute in &message.attributes {
            match *attribute {
                RuleAttribute::Priority(priority) => rule.priority = priority,
                RuleAttribute::Table(table) => rule.table = table,
                RuleAttribute::FwMark(mark) => rule.mark = Some(mark),
                RuleAttribute::Source(ip) => rule.source = IpNetwork::new(ip, header.src_len).ok(),
                RuleAttribute::Destination(ip) => {
                    rule.destination = IpNetwork::new(ip, header.dst_len).ok()
                }
                _ => {}
            }
        }
        Ok(Some(rule))
    }
}

/// As `ip rule` shows it.
impl fmt::Display for PolicyRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = self
            .source
            .map_or("all".to_owned(), |source| source.to_string());
        write!(
            f,
            "{}: {}from {source}",
            self.priority,
            if self.inverted { "not " } else { "" }
        )?;
        if let Some(destination) = self.destination {
            write!(f, " to {destination}")?;
        }
        if let Some(mark) = self.mark {
            write!(f, " fwmark {mark:#x}")?;
        }
        write!(f, " lookup {}", self.table)
    }
}

impl RouteSocket {
    pub fn policy_rules(&mut self) -> Result<Vec<PolicyRule>> {
        let message = Message::GetRule(RuleMessage::default());
        (self.query("read policy rules", message, NLM_F_DUMP, PolicyRule::parse))
            .or_else(|error| error.or(&[Errno::EOPNOTSUPP], Vec::new()))
    }

    /// Succeeds if the rule is gone already.
    pub fn delete_policy_rule(&mut self, rule: &PolicyRule) -> Result<()> {
        (self.change(
            &format!("delete the rule {rule}"),
            Message::DelRule(rule.message.clone()),
            0,
        ))
        .or_else(|error| error.or(&[Errno::ENOENT], ()))
    }
}
