//! The driver for iptables-nft and iptables-legacy, through their save and restore formats.

pub mod parse;

use std::fmt::Write;
use std::{fs, io};

use super::{Accept, Backend, Edit, Error, Family, Table, TableId, tables, tool};

/// The tables that iptables has, in either backend.
pub const TABLES: [&str; 5] = ["raw", "mangle", "nat", "filter", "security"];

/// Seconds to wait for the legacy backend's lock.
const LOCK_WAIT: &str = "5";

/// The legacy tables in use. Asking the tool instead would load its modules and create the table.
pub fn legacy_tables(family: Family) -> Result<Vec<TableId>, Error> {
    let path = format!("/proc/thread-self/net/{}_tables_names", family.name());
    match fs::read_to_string(&path) {
        Ok(names) => Ok(names
            .lines()
            .map(|name| TableId::new(Backend::IptablesLegacy, family, name))
            .collect()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(cause) => Err(Error::File { path, cause }),
    }
}

/// What iptables can show of a table.
pub struct Listing {
    pub table: Table,
    /// The table also holds what only `nft` can show.
    pub partial: bool,
}

/// Reads a table that is known to exist.
pub fn read(id: &TableId) -> Result<Listing, Error> {
    let text = run(id, "-save", &["-t", &id.name], "")?;
    let partial = text
        .lines()
        .any(|line| line.starts_with("# Table") && line.contains("incompatible"));
    Ok(Listing {
        table: parse::table(id, &text),
        partial,
    })
}

/// Reads one chain, which iptables-nft does without fetching the other chains' rules.
pub fn read_chain(id: &TableId, chain: &str) -> Result<Table, Error> {
    match run(id, "", &["-w", LOCK_WAIT, "-t", &id.name, "-S", chain], "") {
        Err(Error::Tool(tool::Error::Failed { cause, .. }))
            if cause.contains("No chain/target/match by that name") =>
        {
            Ok(parse::table(id, ""))
        }
        // Before 1.8.11, iptables-nft calls a chain that does not exist "incompatible".
        Err(_) if id.backend == Backend::IptablesNft && !tables::has_rules(id, chain)? => {
            Ok(parse::table(id, ""))
        }
        listed => Ok(parse::table(id, &listed?)),
    }
}

/// Makes all of `edits` in one commit, or none.
pub fn apply(id: &TableId, edits: &[Edit]) -> Result<(), Error> {
    run(
        id,
        "-restore",
        &["-w", LOCK_WAIT, "--noflush"],
        &script(id, edits)?,
    )
    .map(drop)
}

fn script(id: &TableId, edits: &[Edit]) -> Result<String, Error> {
    // A chain can go only once it is empty and nothing jumps to it.
    let (mut rules, mut flushes, mut deletes) = (String::new(), String::new(), String::new());
    for edit in edits {
        let written = match edit {
            // The format cannot quote a line break: the rest would be read as a command.
            Edit::DeleteRule { chain, rule } if !rule.text.contains('\n') => {
                writeln!(rules, "-D {chain} {}", rule.text).is_ok()
            }
            Edit::DeleteChain(chain) => writeln!(flushes, "-F {chain}")
                .and(writeln!(deletes, "-X {chain}"))
                .is_ok(),
            Edit::InsertRule {
                chain,
                before,
                accept,
            } => {
                let place = before.map_or(format!("-A {chain}"), |at| format!("-I {chain} {at}"));
                let Accept {
                    link_prefix,
                    inbound,
                    returns,
                    comment,
                } = accept;
                let side = if *inbound { "-i" } else { "-o" };
                let target = if *returns { "RETURN" } else { "ACCEPT" };
                writeln!(
                    rules,
                    "{place} {side} {link_prefix}+ -m comment --comment \"{comment}\" -j {target}"
                )
                .is_ok()
            }
            _ => false,
        };
        if !written {
            return Err(Error::Inexpressible {
                table: id.clone(),
                edit: Box::new(edit.clone()),
            });
        }
    }
    Ok(format!("*{}\n{rules}{flushes}{deletes}COMMIT\n", id.name))
}

/// Calls the backend's own program, since plain `iptables` may be either backend's.
fn run(id: &TableId, suffix: &str, args: &[&str], input: &str) -> Result<String, Error> {
    let programs: &[_] = match id.backend {
        Backend::IptablesLegacy => &["xtables-legacy-multi", "xtables-multi"],
        _ => &["xtables-nft-multi"],
    };
    let verb = format!("{}tables{suffix}", id.family.name());
    Ok(tool::run(
        programs,
        &[&[verb.as_str()], args].concat(),
        input,
    )?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::firewall::Rule;

    fn delete(text: &str) -> Edit {
        Edit::DeleteRule {
            chain: "A".into(),
            rule: Rule {
                text: text.into(),
                ..Rule::default()
            },
        }
    }

    #[test]
    fn chains_go_after_everything_that_enters_them() {
        let id = TableId::new(Backend::IptablesNft, Family::Ip, "nat");
        let edits = [
            Edit::DeleteChain("B".into()),
            Edit::DeleteChain("C".into()),
            delete("-j B"),
        ];
        assert_eq!(
            script(&id, &edits).unwrap(),
            "*nat\n-D A -j B\n-F B\n-F C\n-X B\n-X C\nCOMMIT\n"
        );
    }

    #[test]
    fn a_line_break_in_a_comment_never_becomes_a_command() {
        let id = TableId::new(Backend::IptablesNft, Family::Ip, "nat");
        assert!(script(&id, &[delete("-m comment --comment \"x\n-F\"")]).is_err());
    }
}
