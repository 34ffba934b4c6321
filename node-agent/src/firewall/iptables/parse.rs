//! The output of `iptables-save` and `iptables -S`, as the model.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use crate::firewall::{Action, Base, Chain, Hook, Match, Rule, Table, TableId, Test, span};

/// Targets after which the next rule is tried.
const PASSIVE: [&str; 18] = [
    "AUDIT",
    "CHECKSUM",
    "CLASSIFY",
    "CONNMARK",
    "CONNSECMARK",
    "CT",
    "DSCP",
    "ECN",
    "HL",
    "LOG",
    "NFLOG",
    "NOTRACK",
    "SECMARK",
    "SET",
    "TCPMSS",
    "TOS",
    "TRACE",
    "TTL",
];

pub fn table(id: &TableId, text: &str) -> Table {
    let mut table = Table {
        id: id.clone(),
        chains: Vec::new(),
    };
    let mut positions = HashMap::new();
    for line in lines(text) {
        let (verb, rest) = match line.strip_prefix(':') {
            Some(rest) => ("-N", rest),
            None => line.split_once(' ').unwrap_or_default(),
        };
        let (name, rest) = rest.split_once(' ').unwrap_or((rest, ""));
        match verb {
            "-N" | "-P" => {
                positions.insert(name, table.chains.len());
                let base = base(&id.name, name, rest);
                table.chains.push(Chain {
                    name: name.to_owned(),
                    base,
                    rules: Vec::new(),
                });
            }
            "-A" => {
                if let Some(chain) = positions.get(name).and_then(|&at| table.chains.get_mut(at)) {
                    chain.rules.push(rule(rest));
                }
            }
            _ => {}
        }
    }
    table
}

/// Splits at line breaks, except those inside a rule's quoted text.
fn lines(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let end = match text.starts_with("-A") {
            true => unquoted(text, b'\n'),
            false => text.find('\n'),
        };
        let (line, rest) = split(text, end)?;
        text = rest;
        Some(line)
    })
}

/// Splits at spaces outside quotes. A quoted word keeps its quotes, so it is never taken for an option.
fn words(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let (word, rest) = split(text, unquoted(text, b' '))?;
        text = rest;
        Some(word)
    })
    .filter(|word| !word.is_empty())
}

fn split(text: &str, separator: Option<usize>) -> Option<(&str, &str)> {
    match separator {
        Some(at) => Some((text.get(..at)?, text.get(at + 1..)?)),
        None => (!text.is_empty()).then_some((text, "")),
    }
}

/// The position of the first `wanted` outside a quoted word.
fn unquoted(text: &str, wanted: u8) -> Option<usize> {
    let (mut quoted, mut escaped, mut previous) = (false, false, b' ');
    for (at, &byte) in text.as_bytes().iter().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if quoted => escaped = true,
            b'"' if quoted || previous == b' ' => quoted = !quoted,
            _ if byte == wanted && !quoted => return Some(at),
            _ => {}
        }
        previous = byte;
    }
    None
}

fn unquote(word: &str) -> String {
    let Some(inner) = word
        .strip_prefix('"')
        .and_then(|word| word.strip_suffix('"'))
    else {
        return word.to_owned();
    };
    let mut characters = inner.chars();
    std::iter::from_fn(|| {
        characters.next().and_then(|c| {
            if c == '\\' {
                characters.next()
            } else {
                Some(c)
            }
        })
    })
    .collect()
}

fn base(table: &str, chain: &str, policy: &str) -> Option<Base> {
    let drops = policy.starts_with("DROP");
    let hook = Hook::named(chain).filter(|_| drops || policy.starts_with("ACCEPT"))?;
    let priority = match (table, hook) {
        ("raw", _) => -300,
        ("mangle", _) => -150,
        ("nat", Hook::Prerouting | Hook::Output) => -100,
        ("nat", _) => 100,
        ("security", _) => 50,
        _ => 0,
    };
    Some(Base {
        hook,
        priority,
        drops,
    })
}

fn rule(text: &str) -> Rule {
    let mut rule = Rule {
        text: text.to_owned(),
        ..Rule::default()
    };
    let mut words = words(text).peekable();
    while let Some(mut option) = words.next() {
        let negated = option == "!";
        if negated {
            option = words.next().unwrap_or_default();
        }
        if option == "--comment" {
            // A rule's writer puts its own comment first.
            let comment = words.next().unwrap_or_default();
            if rule.comment.is_empty() {
                rule.comment = unquote(comment);
            }
            continue;
        }
        let mut value = || words.next_if(|word| !word.starts_with('-') && *word != "!");
        let first = value().unwrap_or_default();
        while value().is_some() {}
        match option {
            "-j" => rule.action = action(first, &words.by_ref().collect::<Vec<_>>()),
            "-g" => rule.action = Action::Goto(first.to_owned()),
            // Naming an extension tests nothing, but for the few that need no option.
            "-m" if !["rpfilter", "socket", "limit"].contains(&first) => {}
            _ => rule.matches.push(Match {
                negated,
                test: test(option, first).unwrap_or(Test::Other),
            }),
        }
    }
    rule
}

fn test(option: &str, value: &str) -> Option<Test> {
    let link = || {
        vec![
            value
                .strip_suffix('+')
                .map_or(value.to_owned(), |prefix| format!("{prefix}*")),
        ]
    };
    let names = || value.split(',').map(str::to_ascii_lowercase).collect();
    Some(match option {
        "-s" => Test::Source(vec![span(value.parse().ok()?)]),
        "-d" => Test::Destination(vec![span(value.parse().ok()?)]),
        "-i" => Test::InLink(link()),
        "-o" => Test::OutLink(link()),
        // Without /etc/protocols, iptables prints numbers.
        "-p" if value == "4" || value.parse::<u8>().is_err() => Test::Protocol(names()),
        "--sport" | "--sports" => Test::SourcePort(ports(value)?),
        "--dport" | "--dports" => Test::Port(ports(value)?),
        "--state" | "--ctstate" => Test::State(names()),
        "--dst-type" if value == "LOCAL" => Test::LocalDestination,
        "--match-set" => Test::Set(value.to_owned()),
        "--mark" => {
            let (value, mask) = mark(value)?;
            Test::Mark { value, mask }
        }
        _ => return None,
    })
}

fn ports(list: &str) -> Option<Vec<RangeInclusive<u16>>> {
    list.split(',')
        .map(|range| {
            let (first, last) = range.split_once(':').unwrap_or((range, range));
            Some(first.parse().ok()?..=last.parse().ok()?)
        })
        .collect()
}

fn mark(text: &str) -> Option<(u32, u32)> {
    let (value, mask) = text.split_once('/').unwrap_or((text, "0xffffffff"));
    let hex = |text: &str| u32::from_str_radix(text.strip_prefix("0x")?, 16).ok();
    Some((hex(value)?, hex(mask)?))
}

fn action(target: &str, options: &[&str]) -> Action {
    let option = |name| {
        options
            .iter()
            .skip_while(|word| **word != name)
            .nth(1)
            .copied()
    };
    let modelled = match target {
        "ACCEPT" => Some(Action::Accept),
        "DROP" | "REJECT" => Some(Action::Drop),
        "RETURN" => Some(Action::Return),
        "MASQUERADE" => Some(Action::Masquerade),
        "DNAT" => option("--to-destination")
            .and_then(endpoint)
            .map(Action::Dnat),
        "MARK" => option("--set-xmark")
            .and_then(mark)
            .map(|(value, mask)| Action::SetMark { value, mask }),
        _ if PASSIVE.contains(&target) => Some(Action::Continue),
        // Only an extension takes options.
        _ => options.is_empty().then(|| Action::Jump(target.to_owned())),
    };
    modelled.unwrap_or(Action::Other)
}

fn endpoint(text: &str) -> Option<SocketAddr> {
    text.parse()
        .ok()
        .or_else(|| Some(SocketAddr::new(text.parse::<IpAddr>().ok()?, 0)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::firewall::{Backend, Family};

    const SAVED: &str = r#"# Table `x' says "
*filter
:FORWARD DROP [0:0]
:X - [0:0]
-A FORWARD ! -s 10.0.0.0/8 -i cali+ -p tcp -m comment --comment "a \"b\" -j DROP" -m multiport --dports 80,90:99 -j X
-A X -m comment --comment "one
-A X -j DROP" -m mark ! --mark 0x1/0x3 -j DNAT --to-destination [fd00::2]:80
-A X -m recent --rcheck -m comment --comment -j -j MARK --set-xmark 0x4000/0x4000
COMMIT
"#;

    fn parsed(text: &str) -> Table {
        table(
            &TableId::new(Backend::IptablesNft, Family::Ip, "filter"),
            text,
        )
    }

    #[test]
    fn reads_matches_actions_and_quoted_text() {
        let table = parsed(SAVED);
        assert_eq!(
            table.chains[0].base,
            Some(Base {
                hook: Hook::Forward,
                priority: 0,
                drops: true
            })
        );
        assert_eq!(table.chains[1].base, None);
        let rules: Vec<_> = table.rules().map(|(_, rule)| rule).collect();
        assert_eq!(rules.len(), 3);
        assert_eq!(rules[0].comment, "a \"b\" -j DROP");
        assert!(rules[0].matches[0].negated);
        let required = [
            Test::InLink(vec!["cali*".into()]),
            Test::Protocol(vec!["tcp".into()]),
            Test::Port(vec![80..=80, 90..=99]),
        ];
        assert!(rules[0].required().eq(&required));
        assert_eq!(rules[0].target(), Some("X"));
        assert_eq!(
            rules[1].matches,
            [Match {
                negated: true,
                test: Test::Mark { value: 1, mask: 3 }
            }]
        );
        assert_eq!(
            rules[1].action,
            Action::Dnat("[fd00::2]:80".parse().unwrap())
        );
        assert!(rules[2].required().eq(&[Test::Other]));
        assert_eq!(
            rules[2].action,
            Action::SetMark {
                value: 0x4000,
                mask: 0x4000
            }
        );
    }

    #[test]
    fn damaged_listings_yield_only_text_that_was_listed() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..2000 {
            let mut text: Vec<char> = SAVED.chars().collect();
            for _ in 0..random.usize(1..8) {
                let at = random.usize(..text.len());
                text[at] = random
                    .choice(['"', '\\', ' ', '\n', '!', '-', 'é', ':'])
                    .unwrap();
            }
            let text: String = text.into_iter().collect();
            assert!(
                parsed(&text)
                    .rules()
                    .all(|(_, rule)| text.contains(&rule.text))
            );
        }
    }
}
