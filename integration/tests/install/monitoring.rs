//! The alert rules and the dashboard.

use std::collections::BTreeSet;
use std::fs;

use berth_tests::{Agent, eventually, isolated};
use serde_json::{Value, json};

use crate::{read, run};

const ALERTS: &str = "install/chart/files/alerts.yaml";
const DASHBOARD: &str = "install/chart/files/dashboard.json";

#[test]
fn alerts_fire_for_broken_nodes_only() {
    run(&format!("promtool check rules {ALERTS}")).text();
    run("promtool test rules integration/tests/install/alerts.yaml").text();
}

#[test]
fn the_dashboards_queries_are_promql() {
    let dashboard: Value = serde_json::from_str(&read(DASHBOARD)).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let queries = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<Value> = (queries.enumerate())
        .map(|(index, query)| {
            let expr = query["expr"]
                .as_str()
                .unwrap()
                .replace("$__rate_interval", "5m");
            json!({"record": format!("query{index}"), "expr": expr})
        })
        .collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &file,
        json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string(),
    )
    .unwrap();
    let checked = run(&format!("promtool check rules {}", file.path().display())).text();
    assert!(
        !rules.is_empty() && checked.contains(&format!("{} rules found", rules.len())),
        "{checked}"
    );
}

#[test]
fn they_name_only_metrics_that_the_agent_has() {
    let metric_names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_lowercase() && c != '_');
        words
            .filter(|word| word.starts_with("berth_"))
            .map(str::to_owned)
            .collect()
    };
    let used = metric_names(&(read(ALERTS) + &read(DASHBOARD)));
    isolated(|| {
        // With no primary this target has a path that is not ready, and a finding.
        berth_tests::agent::configure(
            &json!({"targets": [{"name": "a", "address": "10.244.9.9"}]}),
        );
        berth_tests::Host::current("node").ip("link set lo up");
        let agent = Agent::start();
        eventually(|| {
            let served = metric_names(&agent.answers("/metrics", 200)?);
            let missing: Vec<_> = used.difference(&served).collect();
            anyhow::ensure!(
                missing.is_empty() && !used.is_empty(),
                "not served: {missing:?}"
            );
            Ok(())
        });
    });
}
