//! portmap's `conditionsV4` and `conditionsV6`, in iptables or nftables words.

use std::iter::Peekable;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::{self, Invalid, excerpt};

const MAX_TESTS: usize = 1024;
/// In all the tests of one family. Each becomes a rule.
const MAX_VALUES: usize = 8192;
const SUPPORTED: &str = "berth matches source, destination and input link";

/// One test that a new connection must pass.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Condition {
    pub negated: bool,
    pub subject: Subject,
}

/// What is tested, and the values of which any one matches.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Subject {
    Source(Vec<IpNetwork>),
    Destination(Vec<IpNetwork>),
    InputLink(Vec<LinkPattern>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LinkPattern {
    pub name: String,
    /// Whether longer names that start this way match too.
    pub prefix: bool,
}

type Words<'a> = Peekable<std::vec::IntoIter<&'a str>>;

pub(super) fn parse(entry: &Value, key: &str, ipv6: bool) -> Result<Vec<Condition>, Invalid> {
    let words = json::list(entry, key, usize::MAX, json::text)?;
    let conditions = match words.first() {
        Some(first) if first.starts_with(['-', '!']) => iptables(words, ipv6),
        // portmap joins these words into one rule, so one string may hold several.
        _ => nftables(&words.join(" "), ipv6),
    };
    conditions.and_then(within_limits).map_err(|problem| {
        Invalid::new(json::get(entry, key).unwrap_or(&Value::Null), problem).within(key)
    })
}

fn within_limits(conditions: Vec<Condition>) -> Result<Vec<Condition>, String> {
    let values = conditions.iter().map(|condition| match &condition.subject {
        Subject::Source(networks) | Subject::Destination(networks) => networks.len(),
        Subject::InputLink(links) => links.len(),
    });
    if conditions.len() > MAX_TESTS {
        Err(format!("the limit is {MAX_TESTS} tests"))
    } else if values.sum::<usize>() > MAX_VALUES {
        Err(format!("the limit is {MAX_VALUES} values"))
    } else {
        Ok(conditions)
    }
}

fn iptables(words: Vec<&str>, ipv6: bool) -> Result<Vec<Condition>, String> {
    let mut words = words.into_iter().peekable();
    let mut conditions = Vec::new();
    while words.peek().is_some() {
        let negated = words.next_if_eq(&"!").is_some();
        let word = next(&mut words)?;
        let (option, attached) = match word.split_once('=') {
            Some((option, value)) if word.starts_with("--") => (option, Some(value)),
            _ => (word, None),
        };
        let mut value = || attached.map_or_else(|| next(&mut words), Ok);
        let subject = match option {
            "-s" | "--src" | "--source" => Subject::Source(networks(value()?.split(','), ipv6)?),
            "-d" | "--dst" | "--destination" => {
                Subject::Destination(networks(value()?.split(','), ipv6)?)
            }
            "-i" | "--in-interface" => Subject::InputLink(vec![link(value()?, '+')?]),
            _ => return Err(unsupported(word)),
        };
        conditions.push(Condition { negated, subject });
    }
    Ok(conditions)
}

fn nftables(rule: &str, ipv6: bool) -> Result<Vec<Condition>, String> {
    let spaced = (["{", "}", ",", "!=", "=="].iter()).fold(rule.to_owned(), |rule, mark| {
        rule.replace(mark, &format!(" {mark} "))
    });
    let words: Vec<_> = spaced.split_whitespace().collect();

    let mut words = words.into_iter().peekable();
    let mut conditions = Vec::new();
    while let Some(first) = words.next() {
        let field = match first {
            "ip" | "ip6" if (first == "ip6") != ipv6 => {
                return Err(format!("{first:?} is the other address family"));
            }
            "ip" | "ip6" | "meta" => next(&mut words)?,
            _ => first,
        };
        let is_address = matches!((first, field), ("ip" | "ip6", "saddr" | "daddr"));
        if !is_address && !matches!(field, "iif" | "iifname") {
            return Err(unsupported(field));
        }
        let operator = words.next_if(|word| ["!=", "ne", "==", "eq"].contains(word));
        let values = operand(&mut words)?.into_iter();
        let subject = match field {
            "saddr" => Subject::Source(networks(values, ipv6)?),
            "daddr" => Subject::Destination(networks(values, ipv6)?),
            _ => {
                let links = values.map(|name| link(name.trim_matches('"'), '*'));
                Subject::InputLink(links.collect::<Result<_, _>>()?)
            }
        };
        let negated = matches!(operator, Some("!=" | "ne"));
        conditions.push(Condition { negated, subject });
    }
    Ok(conditions)
}

/// One value, or the values of `{ a, b }`.
fn operand<'a>(words: &mut Words<'a>) -> Result<Vec<&'a str>, String> {
    if words.next_if_eq(&"{").is_none() {
        return Ok(vec![next(words)?]);
    }
    let mut values = Vec::new();
    loop {
        match next(words)? {
            "}" if values.is_empty() => return Err("the set is empty".to_owned()),
            "}" => return Ok(values),
            "," => {}
            value => values.push(value),
        }
    }
}

fn next<'a>(words: &mut Words<'a>) -> Result<&'a str, String> {
    (words.next()).ok_or_else(|| "it ends in the middle of a match".to_owned())
}

fn networks<'a>(
    values: impl Iterator<Item = &'a str>,
    ipv6: bool,
) -> Result<Vec<IpNetwork>, String> {
    let family = if ipv6 { "IPv6" } else { "IPv4" };
    let networks = values.map(|text| {
        (text.parse::<IpNetwork>().ok())
            .filter(|network| network.is_ipv6() == ipv6)
            .and_then(|network| IpNetwork::new(network.network(), network.prefix()).ok())
            .ok_or_else(|| format!("{:?} is not an {family} address or network", excerpt(text)))
    });
    networks.collect()
}

fn link(text: &str, wildcard: char) -> Result<LinkPattern, String> {
    let stem = text.strip_suffix(wildcard);
    let name = stem.unwrap_or(text);
    // `@name` and `$name` refer to a set or a variable of portmap's own table.
    if !super::is_link_name(name) || name.starts_with(['@', '$']) {
        return Err(format!("{:?} is not a link name", excerpt(text)));
    }
    Ok(LinkPattern {
        name: name.to_owned(),
        prefix: stem.is_some(),
    })
}

fn unsupported(word: &str) -> String {
    format!("{:?} is not supported; {SUPPORTED}", excerpt(word))
}
