//! Policy routing rules.

use std::fmt;

use ipnetwork::IpNetwork;
use netlink_packet_core::{DecodeError, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, Parseable};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage};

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
    /// Who made it, as for a route.
    pub protocol: u8,
    /// As the kernel sent it, which names exactly this rule in a deletion.
    message: RuleMessage,
}

/// Which packets a rule of berth's takes.
#[derive(Clone, Copy, Debug)]
pub enum Selector {
    From(IpNetwork),
    To(IpNetwork),
}

impl PolicyRule {
    /// A rule that looks the selected packets up in `table`.
    pub fn lookup(selector: Selector, table: u32, priority: u32, protocol: u8) -> Self {
        let mut message = RuleMessage::default();
        let (source, destination, network) = match selector {
            Selector::From(network) => {
                message.header.src_len = network.prefix();
                (message.attributes).push(RuleAttribute::Source(network.ip()));
                (Some(network), None, network)
            }
            Selector::To(network) => {
                message.header.dst_len = network.prefix();
                (message.attributes).push(RuleAttribute::Destination(network.ip()));
                (None, Some(network), network)
            }
        };
        let family = Family::of(network.ip());
        message.header.family = family.into();
        message.header.action = RuleAction::ToTable;
        message.attributes.extend([
            RuleAttribute::Priority(priority),
            RuleAttribute::Table(table),
            RuleAttribute::Protocol(protocol.into()),
        ]);
        Self {
            family,
            priority,
            table,
            source,
            destination,
            mark: None,
            inverted: false,
            protocol,
            message,
        }
    }

    /// Whether they agree in every public field. The kernel words a rule in its own way.
    pub fn is_like(&self, other: &Self) -> bool {
        let fields = |rule: &Self| {
            let selectors = (rule.source, rule.destination, rule.mark, rule.inverted);
            (
                rule.family,
                rule.priority,
                rule.table,
                rule.protocol,
                selectors,
            )
        };
        fields(self) == fields(other)
    }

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
            protocol: 0,
            message: message.clone(),
        };
        for attribute in &message.attributes {
            match *attribute {
                RuleAttribute::Priority(priority) => rule.priority = priority,
                RuleAttribute::Table(table) => rule.table = table,
                RuleAttribute::Protocol(protocol) => rule.protocol = protocol.into(),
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

    /// Succeeds if the rule is there already.
    pub fn add_policy_rule(&mut self, rule: &PolicyRule) -> Result<()> {
        let message = Message::NewRule(rule.message.clone());
        (self.change(
            &format!("add the rule {rule}"),
            message,
            NLM_F_CREATE | NLM_F_EXCL,
        ))
        .or_else(|error| error.or(&[Errno::EEXIST], ()))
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
