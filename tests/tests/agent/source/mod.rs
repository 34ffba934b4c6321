//! The agent's readiness and source addresses, and what these tests share.

mod config;
mod faults;
mod http;
mod primaries;
mod readiness;
mod wait;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_tests::{Agent, Cluster, Kind, StandIn, TARGET, TARGET_PORT, agent, eventually, files};
use serde_json::{Value, json};

const SOURCES: &str = "/run/berth/sources.json";
const CHAIN: &str = "/etc/cni/net.d/01-berth.conflist";
/// The address of the node's tunnel.
const TUNNEL: &str = "10.244.0.0";
/// For what the agent concludes only after a minute.
const SETTLING: Duration = Duration::from_secs(120);

fn gateway() -> Value {
    json!({"name": "gateway", "address": TARGET, "probe": format!("tcp:{TARGET_PORT}")})
}

/// An agent whose one target is [`gateway`].
fn start_agent() -> Agent {
    agent::configure(&json!({"targets": [gateway()]}));
    Agent::start()
}

/// A node whose primary is up, and whose agent has proven the gateway.
fn proven_node(kind: Kind) -> (Cluster, StandIn, Agent) {
    let cluster = Cluster::boot();
    let mut primary = cluster.primary(kind);
    primary.finish();
    let agent = start_agent();
    eventually(|| proven(&agent, "gateway", &primary.source(), primary.device()));
    (cluster, primary, agent)
}

/// The path to `target`, if it has these fields both in `/status` and in `sources.json`.
fn path_has(agent: &Agent, target: &str, fields: &Value) -> Result<Value> {
    let check = |report: &Value| {
        let mut paths = report["paths"].as_array().into_iter().flatten();
        let path = paths
            .find(|path| path["target"] == target)
            .context("no such path")?;
        for (key, value) in fields.as_object().into_iter().flatten() {
            ensure!(path.get(key) == Some(value), "wanted {fields}, got {path}");
        }
        Ok(path.clone())
    };
    check(&serde_json::from_str(&files::read(SOURCES))?).context(SOURCES)?;
    check(&agent.status()?)
}

fn proven(agent: &Agent, target: &str, source: &str, device: &str) -> Result<Value> {
    path_has(
        agent,
        target,
        &json!({"ready": true, "source": source, "device": device}),
    )
}

/// The gateway's path is not ready, has this source or none, and gives a reason with these words.
fn broken(agent: &Agent, source: Option<&str>, words: &str) -> Result<()> {
    let path = path_has(agent, "gateway", &json!({"ready": false, "source": source}))?;
    let reason = path["reason"].as_str().unwrap_or_default();
    ensure!(reason.contains(words), "the reason is {reason:?}");
    Ok(())
}

/// The node is not ready, for a reason with these words.
fn unready(agent: &Agent, words: &str) -> Result<()> {
    let reasons = agent.answers("/readyz", 503)?;
    ensure!(reasons.contains(words), "the reasons are {reasons:?}");
    Ok(())
}

/// The evidence of the finding with this code.
fn finding(agent: &Agent, code: &str) -> Result<String> {
    let findings = agent.status()?["findings"].take();
    let found = findings
        .as_array()
        .into_iter()
        .flatten()
        .find(|each| each["code"] == code);
    let evidence = found.and_then(|finding| finding["evidence"].as_str());
    Ok(evidence
        .with_context(|| format!("no {code} in {findings}"))?
        .to_owned())
}

/// The messages of the timeline's events with this reason. They show even a moment's wrong answer.
fn events(agent: &Agent, reason: &str) -> Vec<String> {
    let status = agent.status().unwrap();
    let timeline = status["timeline"].as_array().unwrap().iter();
    let wanted = timeline.filter(|event| event["reason"] == reason);
    wanted
        .map(|event| event["message"].as_str().unwrap().to_owned())
        .collect()
}

/// berth's entry in the derived chain.
fn entry() -> Result<Value> {
    let entries = files::entries(&serde_json::from_str(&files::read(CHAIN))?);
    let berth = entries.into_iter().find(|entry| entry["type"] == "berth");
    berth.context("the chain lacks berth")
}
