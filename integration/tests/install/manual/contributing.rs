//! What the manual says of the source.

use std::collections::BTreeSet;

use berth_tests::files::{read, tree};
use berth_tests::isolate::repository;

use super::page::{INLINE, snippets};

/// The path and text of each Rust file below `folders`.
fn sources(folders: &[&str]) -> Vec<(String, String)> {
    let files = (folders.iter()).flat_map(|folder| tree(repository().join(folder)));
    let rust = files.filter(|file| file.extension().is_some_and(|ending| ending == "rs"));
    rust.map(|file| {
        let path = file.strip_prefix(repository()).unwrap();
        (path.display().to_string(), read(&file))
    })
    .collect()
}

#[test]
fn every_rust_block_is_quoted_from_the_source() {
    let squeezed = |text: &str| text.replace(char::is_whitespace, "");
    let sources = sources(&["dataplane/src", "integration/tests"]);
    let sources: Vec<_> = sources.iter().map(|(_, text)| squeezed(text)).collect();
    for code in snippets("rust") {
        let quoted = squeezed(&code.text);
        assert!(sources.iter().any(|text| text.contains(&quoted)), "{code}");
    }
}

#[test]
fn adding_a_primary_names_every_file_that_knows_the_example() {
    let folders = ["conflist", "dataplane", "cni-plugin", "node-agent", "tests"];
    let folders = folders.map(|folder| format!("{folder}/src"));
    let knows = |(path, text): &(String, String)| {
        let product = text.split("\nmod tests {").next().unwrap();
        !path.ends_with("/tests.rs")
            && (product.contains("::Kindnet") || product.contains("KINDNET"))
    };
    let sources = sources(&folders.each_ref().map(String::as_str));
    let knowing = sources.iter().filter(|source| knows(source));
    let knowing: BTreeSet<_> = knowing.map(|(path, _)| path).collect();
    let steps = snippets(INLINE).into_iter();
    let steps = steps.filter(|code| code.section == "adding-a-primary");
    let named = steps.map(|code| &code.text);
    let named = named.filter(|text| folders.iter().any(|folder| text.starts_with(folder)));
    assert_eq!(named.collect::<BTreeSet<_>>(), knowing);
}
