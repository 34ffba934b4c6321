//! The driver for native nftables tables, through `nft` and its JSON.

pub mod parse;

use std::collections::HashSet;
use std::thread;

use serde_json::{Value, json};

use super::{Edit, Error, Table, TableId, tool};

const NFT: [&str; 1] = ["nft"];

/// Reads one table, without its named sets' elements.
pub fn read(id: &TableId) -> Result<Table, Error> {
    // `nft` joins its arguments and parses the result, and has no quoting for a table's name.
    if !id
        .name
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c))
    {
        return Err(Error::TableName);
    }
    let list = |format| {
        tool::run(
            &NFT,
            &[
                format,
                "--terse",
                "list",
                "table",
                id.family.name(),
                &id.name,
            ],
            "",
        )
    };
    // JSON has the meaning, and the plain listing has the words that an operator knows.
    let (json, text) = thread::scope(|scope| {
        let text = scope.spawn(|| list("--handle"));
        (
            list("--json"),
            text.join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        )
    });
    Ok(parse::table(id, &json?, &text?)?)
}

/// Makes all of `edits`, to any tables, in one transaction.
pub fn apply(edits: &[(&TableId, &Edit)]) -> Result<(), Error> {
    let (mut rules, mut flushes, mut deletes) = (Vec::new(), Vec::new(), Vec::<Value>::new());
    let mut handles = HashSet::new();
    for &(id, edit) in edits {
        let (family, table) = (id.family.name(), &id.name);
        match edit {
            Edit::DeleteRule { chain, rule } => {
                if handles.insert((id, rule.handle)) {
                    let rule = json!({"family": family, "table": table, "chain": chain, "handle": rule.handle});
                    rules.push(json!({"delete": {"rule": rule}}));
                }
            }
            Edit::DeleteChain(name) => {
                let chain = json!({"chain": {"family": family, "table": table, "name": name}});
                flushes.push(json!({"flush": chain}));
                deletes.push(json!({"delete": chain}));
            }
            Edit::InsertRule {
                chain,
                before,
                accept,
            } => {
                let key = if accept.inbound { "iifname" } else { "oifname" };
                let verdict = if accept.returns { "return" } else { "accept" };
                let links = format!("{}*", accept.link_prefix);
                let test = json!({"op": "==", "left": {"meta": {"key": key}}, "right": links});
                let mut rule = json!({
                    "family": family, "table": table, "chain": chain, "comment": accept.comment,
                    "expr": [{"match": test}, {verdict: null}],
                });
                rules.push(match before {
                    None => json!({"add": {"rule": rule}}),
                    Some(handle) => {
                        rule["handle"] = json!(handle);
                        json!({"insert": {"rule": rule}})
                    }
                });
            }
            Edit::DeleteTable => {
                deletes.push(json!({"delete": {"table": {"family": family, "name": table}}}))
            }
        }
    }
    let commands = [rules, flushes, deletes].concat();
    tool::run(
        &NFT,
        &["--json", "--file", "-"],
        &json!({"nftables": commands}).to_string(),
    )?;
    Ok(())
}
