//! `nft --json list table`, as the model. What is not understood is kept as "other", not refused.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ipnetwork::IpNetwork;
use serde::Deserialize;
use serde_json::Value;

use crate::firewall::{Action, Base, Chain, Family, Hook, Match, Rule, Table, TableId, Test, span};

#[derive(Deserialize)]
struct Listing {
    nftables: Vec<Object>,
}

#[derive(Deserialize)]
struct Object {
    chain: Option<ListedChain>,
    rule: Option<ListedRule>,
}

#[derive(Deserialize)]
struct ListedChain {
    name: String,
    hook: Option<String>,
    #[serde(default)]
    prio: i64,
    policy: Option<String>,
}

#[derive(Deserialize)]
struct ListedRule {
    chain: String,
    handle: u64,
    #[serde(default)]
    comment: String,
    #[serde(default)]
    expr: Vec<Value>,
}

pub fn table(id: &TableId, json: &str, text: &str) -> serde_json::Result<Table> {
    let texts: HashMap<u64, &str> = text
        .lines()
        .filter_map(|line| line.rsplit_once(" # handle "))
        .filter_map(|(text, handle)| Some((handle.parse().ok()?, text.trim())))
        .collect();
    let mut chains = Vec::new();
    let mut rules: HashMap<String, Vec<Rule>> = HashMap::new();
    // Warnings may follow the document.
    for object in Listing::deserialize(&mut serde_json::Deserializer::from_str(json))?.nftables {
        chains.extend(object.chain);
        if let Some(listed) = object.rule {
            let rule = Rule {
                text: texts
                    .get(&listed.handle)
                    .copied()
                    .unwrap_or_default()
                    .to_owned(),
                handle: Some(listed.handle),
                comment: listed.comment,
                ..Rule::default()
            };
            rules
                .entry(listed.chain)
                .or_default()
                .extend(expand(rule, &listed.expr));
        }
    }
    let chains = chains.into_iter().map(|chain| Chain {
        base: chain
            .hook
            .as_deref()
            .and_then(Hook::named)
            .map(|hook| Base {
                hook,
                priority: chain.prio,
                drops: chain.policy.as_deref() == Some("drop"),
            }),
        rules: rules.remove(&chain.name).unwrap_or_default(),
        name: chain.name,
    });
    Ok(Table {
        id: id.clone(),
        chains: chains.collect(),
    })
}

/// The rule with its statements; one copy per entry if it ends in an inline verdict map.
fn expand(mut rule: Rule, statements: &[Value]) -> Vec<Rule> {
    for statement in statements {
        match tagged(statement) {
            Some(("match", body)) => {
                rule.matches
                    .extend(matches(body["op"].as_str(), &body["left"], &body["right"]))
            }
            Some(("limit" | "quota" | "meter" | "ct count", _)) => rule.matches.push(Match {
                negated: false,
                test: Test::Other,
            }),
            Some(("vmap", body)) if body["data"]["set"].is_array() => {
                let entry = |entry: &Value| {
                    let mut rule = rule.clone();
                    rule.matches
                        .extend(matches(Some("=="), &body["key"], &entry[0]));
                    rule.action = action(&entry[1]).unwrap_or(Action::Other);
                    rule
                };
                return members(&body["data"]).iter().map(entry).collect();
            }
            // nft 1.0.6 does not say whether an iptables extension is a test or a verdict.
            Some(("xt", _)) => {
                rule.matches.push(Match {
                    negated: false,
                    test: Test::Other,
                });
                rule.action = Action::Other;
            }
            _ => match action(statement) {
                Some(Action::Continue) => {}
                other => rule.action = other.unwrap_or(Action::Other),
            },
        }
    }
    vec![rule]
}

/// The key and value of an object such as `{"jump": {...}}`.
fn tagged(value: &Value) -> Option<(&str, &Value)> {
    value
        .as_object()?
        .iter()
        .next()
        .map(|(key, value)| (key.as_str(), value))
}

fn action(statement: &Value) -> Option<Action> {
    let (kind, body) = tagged(statement)?;
    let target = || body["target"].as_str().map(str::to_owned);
    Some(match kind {
        "accept" => Action::Accept,
        "drop" | "reject" => Action::Drop,
        "return" => Action::Return,
        "jump" => Action::Jump(target()?),
        "goto" => Action::Goto(target()?),
        "masquerade" => Action::Masquerade,
        "dnat" => Action::Dnat(SocketAddr::new(
            address(&body["addr"])?,
            number(&body["port"]).unwrap_or(0),
        )),
        "mangle" if is_mark(&body["key"]) => set_mark(&body["value"])?,
        "continue" | "counter" | "log" | "mangle" | "notrack" | "set" | "flow" | "ct helper" => {
            Action::Continue
        }
        _ => return None,
    })
}

fn is_mark(value: &Value) -> bool {
    value["meta"]["key"] == "mark"
}

fn set_mark(value: &Value) -> Option<Action> {
    if let Some(value) = number(value) {
        return Some(Action::SetMark {
            value,
            mask: u32::MAX,
        });
    }
    let (operator, operands) = tagged(value).filter(|(_, operands)| is_mark(&operands[0]))?;
    let bits: u32 = number(&operands[1])?;
    Some(match operator {
        "|" => Action::SetMark {
            value: bits,
            mask: bits,
        },
        "^" => Action::SetMark {
            value: bits,
            mask: 0,
        },
        "&" => Action::SetMark {
            value: 0,
            mask: !bits,
        },
        _ => return None,
    })
}

/// A comparison, preceded by what it implies: `tcp dport 80` also tests for TCP.
fn matches(operator: Option<&str>, left: &Value, right: &Value) -> impl Iterator<Item = Match> {
    let implied = left["payload"]["protocol"]
        .as_str()
        .and_then(|protocol| match protocol {
            "ip" => Some(Test::Family(Family::Ip)),
            "ip6" => Some(Test::Family(Family::Ip6)),
            "th" | "ether" | "vlan" => None,
            _ => Some(Test::Protocol(vec![protocol.to_owned()])),
        });
    let test = matches!(operator, Some("==" | "!=" | "in"))
        .then(|| test(left, right))
        .flatten();
    let stated = Match {
        negated: operator == Some("!="),
        test: test.unwrap_or(Test::Other),
    };
    implied
        .map(|test| Match {
            negated: false,
            test,
        })
        .into_iter()
        .chain([stated])
}

fn test(left: &Value, right: &Value) -> Option<Test> {
    if let Some(set) = right.as_str().and_then(|name| name.strip_prefix('@')) {
        return Some(Test::Set(set.to_owned()));
    }
    let values = members(right).iter();
    let names = || {
        values
            .clone()
            .map(|name| name.as_str().map(str::to_owned))
            .collect::<Option<_>>()
    };
    let addresses = || values.clone().map(addresses).collect::<Option<_>>();
    let ports = || {
        values
            .clone()
            .map(|value| range(value, number))
            .collect::<Option<_>>()
    };
    let (kind, body) = tagged(left)?;
    if kind == "&" && is_mark(&body[0]) {
        return Some(Test::Mark {
            value: number(right)?,
            mask: number(&body[1])?,
        });
    }
    let field = body["field"]
        .as_str()
        .or(body["key"].as_str())
        .or(body["result"].as_str())?;
    Some(match (kind, field) {
        ("payload", "saddr") => Test::Source(addresses()?),
        ("payload", "daddr") => Test::Destination(addresses()?),
        ("payload", "sport") => Test::SourcePort(ports()?),
        ("payload", "dport") => Test::Port(ports()?),
        ("payload", "protocol" | "nexthdr") | ("meta", "l4proto") => Test::Protocol(names()?),
        ("meta", "iif" | "iifname") => Test::InLink(names()?),
        ("meta", "oif" | "oifname") => Test::OutLink(names()?),
        ("meta", "mark") => Test::Mark {
            value: number(right)?,
            mask: u32::MAX,
        },
        ("meta", "nfproto") if right == "ipv4" => Test::Family(Family::Ip),
        ("meta", "nfproto") if right == "ipv6" => Test::Family(Family::Ip6),
        ("ct", "state" | "status") => Test::State(names()?),
        ("fib", "type") if right == "local" && members(&body["flags"]) == ["daddr"] => {
            Test::LocalDestination
        }
        _ => return None,
    })
}

/// The members of an inline set or list, or the lone value.
fn members(value: &Value) -> &[Value] {
    value["set"]
        .as_array()
        .or(value.as_array())
        .map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn number<T: TryFrom<u64>>(value: &Value) -> Option<T> {
    value.as_u64()?.try_into().ok()
}

fn address(value: &Value) -> Option<IpAddr> {
    value.as_str()?.parse().ok()
}

fn addresses(value: &Value) -> Option<RangeInclusive<IpAddr>> {
    match value.get("prefix") {
        Some(prefix) => IpNetwork::new(address(&prefix["addr"])?, number(&prefix["len"])?)
            .ok()
            .map(span),
        None => range(value, address),
    }
}

fn range<T>(value: &Value, one: fn(&Value) -> Option<T>) -> Option<RangeInclusive<T>> {
    match value.get("range") {
        Some(ends) => Some(one(&ends[0])?..=one(&ends[1])?),
        None => Some(one(value)?..=one(value)?),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_verdict_map_becomes_a_rule_per_entry() {
        let entries =
            json!([["invalid", {"drop": null}], ["established", {"goto": {"target": "a"}}]]);
        let map = json!({"vmap": {"key": {"ct": {"key": "state"}}, "data": {"set": entries}}});
        let rules = expand(Rule::default(), &[map]);
        assert!(
            rules[0]
                .required()
                .eq(&[Test::State(vec!["invalid".into()])])
        );
        assert_eq!(
            [&rules[0].action, &rules[1].action],
            [&Action::Drop, &Action::Goto("a".into())]
        );
    }

    #[test]
    fn what_is_not_understood_may_do_anything() {
        let statements = [
            json!({"match": {"op": "<", "left": 1, "right": []}}),
            json!({"teleport": 7}),
        ];
        let rules = expand(Rule::default(), &statements);
        assert!(rules[0].required().eq(&[Test::Other]));
        assert_eq!(rules[0].action, Action::Other);
    }
}
