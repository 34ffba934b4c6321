//! Configs and samples, through the programs that read or write them.

use std::path::Path;

use anyhow::ensure;
use berth_agent::config::Config;
use berth_tests::*;
use serde_json::{Value, json};

use super::page::{Code, INLINE, PAGES, snippets};

/// `text` is for diagrams and output. Each of the others has a test.
const LANGUAGES: [&str; 8] = [
    "text", INLINE, "sh", "console", "ini", "json", "yaml", "rust",
];

#[derive(PartialEq)]
enum Sample {
    /// berth's entry, as an operator writes it.
    Entry,
    /// The same, as the agent writes it.
    DerivedEntry,
    Sources,
}

/// The JSON blocks of one kind. A block of no known kind is an error.
fn samples(wanted: Sample) -> Vec<(&'static Code, Value)> {
    let mut found = Vec::new();
    for code in snippets("json") {
        let value: Value =
            serde_json::from_str(&code.text).unwrap_or_else(|error| panic!("{code}\n{error}"));
        let kind = match () {
            () if value["derivedFrom"].is_object() => Sample::DerivedEntry,
            () if value["type"] == "berth" => Sample::Entry,
            () if value["bootId"].is_string() && value["version"] == 1 => Sample::Sources,
            () => panic!("no test covers {code}"),
        };
        found.extend((kind == wanted).then_some((code, value)));
    }
    assert!(!found.is_empty());
    found
}

#[test]
fn every_block_is_in_a_language_that_is_tested() {
    for code in PAGES.iter().flat_map(|page| &page.code) {
        let known = LANGUAGES.contains(&code.language.as_str());
        assert!(known, "no test covers {:?} at {code}", code.language);
    }
}

#[test]
fn the_agent_loads_every_config() {
    for code in snippets("yaml") {
        if let Err(error) = Config::parse(Path::new("the example"), &code.text) {
            panic!("{code}\n{error}");
        }
    }
}

#[test]
fn kubernetes_chart_takes_every_config_as_values() {
    for code in snippets("yaml") {
        let outcome = crate::kubernetes_chart::template_with(&code.text);
        assert!(outcome.success(), "{code}\n{outcome}");
    }
}

#[test]
fn every_entry_maps_a_port_and_adds_its_routes() {
    isolated(|| {
        let node = Cluster::boot();
        node.primary(Kind::Flannel).finish();
        for (port, (code, entry)) in (8080..).zip(samples(Sample::Entry)) {
            eprintln!("{code}");
            let spec = node.pod(&format!("web{port}")).ports([tcp(port)]);
            let keys = entry.as_object().unwrap().iter();
            let web = (keys.fold(spec, |spec, (key, value)| spec.key(key, value.clone()))).start();
            node.client.expect(&web, NODE, port);
            for route in entry["routes"].as_array().into_iter().flatten() {
                let made = web.show(&format!("route show {}", route["dst"].as_str().unwrap()));
                assert_eq!(made[0]["protocol"], "98");
            }
        }
    });
}

#[test]
fn the_agent_writes_what_the_samples_show() {
    isolated(|| {
        let node = Cluster::boot();
        node.primary(Kind::Flannel).finish();
        agent::configure(&json!({"targets": [{"name": "gateway", "address": TARGET}]}));
        let _agent = Agent::start();
        for (code, sample) in samples(Sample::Sources) {
            eventually(|| {
                let mut real: Value =
                    serde_json::from_str(&files::read("/run/berth/sources.json"))?;
                real["bootId"] = sample["bootId"].clone();
                ensure!(real == sample, "{code}\nbut the agent wrote {real:#}");
                Ok(())
            });
        }
        for (code, sample) in samples(Sample::DerivedEntry) {
            eventually(|| {
                let mut real = files::entries(&Runtime::default().chain()?).pop().unwrap();
                real["derivedFrom"]["digest"] = sample["derivedFrom"]["digest"].clone();
                ensure!(real == sample, "{code}\nbut the agent wrote {real:#}");
                Ok(())
            });
        }
    });
}
