//! Where berth's rules can stand in a FORWARD chain without overriding a rule that judges packets.

use std::collections::HashSet;

use super::ids::NODE;
use crate::firewall::{Accept, Action, Chain, Place, Rule, Table, Test};

pub const COMMENT: &str = "berth fabric";
const DEPTH: usize = 16;

/// Where a pair of rules belongs: before the rule with this index, or at the chain's end.
pub struct Gap<'a> {
    pub chain: &'a Chain,
    pub at: usize,
    /// They only leave the chain, so that its caller's later rules still apply.
    pub returns: bool,
}

pub fn pair(returns: bool) -> [Accept; 2] {
    [true, false].map(|inbound| Accept {
        link_prefix: NODE.link_prefix,
        inbound,
        returns,
        comment: COMMENT,
    })
}

/// The gaps that lead past every catch-all drop from `entry` on, or the rule that has no safe one.
pub fn find<'a>(table: &'a Table, entry: &'a Chain) -> Result<Vec<Gap<'a>>, Place<'a>> {
    scan(table, entry, entry.base.is_some_and(|base| base.drops), 0)
}

/// With `falls`, what leaves `chain` without a verdict meets a policy that drops it.
fn scan<'a>(
    table: &'a Table,
    chain: &'a Chain,
    falls: bool,
    depth: usize,
) -> Result<Vec<Gap<'a>>, Place<'a>> {
    let returns = chain.base.is_none() && !falls;
    let gap = |at| Gap { chain, at, returns };
    let (mut gaps, mut end) = (Vec::new(), chain.rules.len());
    let rules = chain.rules.iter().enumerate();
    for (at, rule) in rules.filter(|(_, rule)| is_catch_all(rule)) {
        let (before, rest) = chain.rules.split_at(at);
        let is_certain = rule.matches.is_empty();
        match rule.action {
            _ if is_opened(before) => return Ok(gaps),
            Action::Accept if is_certain => return Ok(gaps),
            Action::Return if is_certain => {
                end = at;
                break;
            }
            Action::Drop if is_certain => {
                gaps.push(gap(at));
                return Ok(gaps);
            }
            Action::Drop => {}
            _ => {
                let Some(next) = target(table, rule).filter(|_| depth < DEPTH) else {
                    continue;
                };
                let is_goto = matches!(rule.action, Action::Goto(_));
                let within = scan(table, next, is_goto && falls, depth + 1);
                // A rule in a chain that INPUT shares would open the node itself.
                let entries = table.rules().filter(|(_, by)| by.target() == rule.target());
                let is_own = entries.count() == 1 && (is_certain || !is_goto);
                if is_own || within.as_ref().is_ok_and(Vec::is_empty) {
                    gaps.extend(within?);
                    if is_goto && is_certain {
                        return Ok(gaps);
                    }
                    continue;
                }
            }
        }
        if judges(table, rest) {
            return Err(Place {
                table: &table.id,
                chain,
                rule: Some(rule),
            });
        }
        gaps.push(gap(at));
        return Ok(gaps);
    }
    gaps.extend(falls.then(|| gap(end)));
    Ok(gaps)
}

fn is_catch_all(rule: &Rule) -> bool {
    (rule.matches.iter()).all(|each| matches!(each.test, Test::Family(_)))
}

fn target<'a>(table: &'a Table, rule: &Rule) -> Option<&'a Chain> {
    let name = rule.target()?;
    table.chains.iter().find(|chain| chain.name == name)
}

/// Whether the administrator's own rules let the fabrics' packets out of the chain.
fn is_opened(rules: &[Rule]) -> bool {
    pair(false).iter().all(|accept| {
        rules.iter().any(|rule| {
            matches!(rule.action, Action::Accept | Action::Return)
                && rule.comment != COMMENT
                && accept.has_matches_of(rule)
        })
    })
}

/// Whether `rules`, or a chain that they enter, can drop a packet other than by a catch-all.
fn judges(table: &Table, rules: &[Rule]) -> bool {
    let chains = table.chains_by_name();
    let (mut pending, mut seen) = (vec![(rules, true)], HashSet::new());
    while let Some((rules, takes_all)) = pending.pop() {
        for rule in rules {
            let takes_all = takes_all && is_catch_all(rule);
            match (
                &rule.action,
                rule.target().and_then(|name| chains.get(name).copied()),
            ) {
                (Action::Drop, _) if !takes_all => return true,
                (Action::Other, _) | (Action::Jump(_) | Action::Goto(_), None) => return true,
                (_, Some(next)) if seen.insert((&next.name, takes_all)) => {
                    pending.push((&next.rules, takes_all));
                }
                _ => {}
            }
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::firewall::{Backend, Base, Family, Hook, Match, TableId};

    /// A chain is `name: rule rule`, FORWARD first. A rule is a target, after `?` if it has a test.
    fn placed(drops: bool, chains: &str) -> String {
        let rule = |word: &str| Rule {
            matches: Vec::from_iter(word.starts_with('?').then_some(Match {
                negated: false,
                test: Test::Other,
            })),
            action: match word.trim_start_matches('?') {
                "DROP" => Action::Drop,
                "RETURN" => Action::Return,
                "QUEUE" => Action::Other,
                name => match name.strip_prefix('>') {
                    Some(name) => Action::Goto(name.to_owned()),
                    None => Action::Jump(name.to_owned()),
                },
            },
            ..Rule::default()
        };
        let chain = |text: &str| {
            let (name, rules) = text.split_once(':').unwrap();
            Chain {
                name: name.to_owned(),
                base: (name == "F").then_some(Base {
                    hook: Hook::Forward,
                    priority: 0,
                    drops,
                }),
                rules: rules.split_whitespace().map(rule).collect(),
            }
        };
        let table = Table {
            id: TableId::new(Backend::IptablesNft, Family::Ip, "filter"),
            chains: chains.split("; ").map(chain).collect(),
        };
        let show = |gap: &Gap<'_>| {
            let verdict = if gap.returns { "return" } else { "accept" };
            format!("{} {} {verdict}", gap.chain.name, gap.at)
        };
        find(&table, &table.chains[0]).map_or("nowhere".to_owned(), |gaps| {
            Vec::from_iter(gaps.iter().map(show)).join(", ")
        })
    }

    #[test]
    fn no_gap_comes_before_a_rule_that_judges() {
        for (drops, chains, wanted) in [
            (false, "F: ?DROP", ""),
            (false, "F: ?DROP DROP", "F 1 accept"),
            (true, "F: p; p: ?DROP", "F 1 accept"),
            (true, "F: ?DROP RETURN ?DROP", "F 1 accept"),
            (false, "F: s p; s: ?RETURN DROP; p: ?DROP", "s 1 return"),
            (true, "F: s ?DROP; s: DROP", "s 0 return, F 2 accept"),
            (true, "F: >p; p: ?DROP", "p 1 accept"),
            (false, "F: s DROP; I: s; s: ?RETURN DROP", "F 0 accept"),
            (false, "F: a ?DROP; I: s; a: s; s: DROP", "a 0 return"),
            (false, "F: s p; I: s; s: ?RETURN DROP; p: ?DROP", "nowhere"),
            (false, "F: s ?p; I: s; s: ?RETURN DROP; p: DROP", "nowhere"),
            (false, "F: s; I: s; s: ?DROP DROP", "nowhere"),
            (false, "F: s; I: s; s: QUEUE DROP", "nowhere"),
            (true, "F: >p; I: p; p: ?DROP", "nowhere"),
        ] {
            assert_eq!(placed(drops, chains), wanted, "{chains}");
        }
    }
}
