//! Running pods stay right: healed, adopted and collected.

mod adopt;
mod collect;
mod heal;

use anyhow::{Context, Result, ensure};
use berth_tests::*;
use serde_json::{Value, json};

/// A node whose primary is up. The agent, when it comes, gives pods a route to [`REMOTE`].
pub fn node_with(kind: Kind) -> Cluster {
    let node = Cluster::boot();
    node.primary(kind).finish();
    agent::configure(&json!({"routes": [{"dst": "10.71.0.0/16", "mtu": 1340}]}));
    node
}

pub fn join() -> Agent {
    let agent = Agent::start();
    eventually(|| agent.answers("/readyz", 200));
    agent
}

pub fn has_route(pod: &Pod) -> Result<()> {
    let route = pod.route_to(REMOTE);
    ensure!(
        route["dst"] == "10.71.0.0/16" && route["metrics"][0]["mtu"] == 1340,
        "{route}"
    );
    Ok(())
}

pub fn serves(node: &Node, owner: &Host, port: u16) -> Result<String> {
    node.client.reaches(owner, Proto::Tcp, NODE, port)
}

pub fn finding(agent: &Agent, code: &str) -> Result<Value> {
    let status = agent.status()?;
    let mut findings = status["findings"].as_array().into_iter().flatten();
    let found = findings.find(|finding| finding["code"] == code).cloned();
    found.with_context(|| format!("no {code} in {}", status["findings"]))
}

fn attached(agent: &Agent, count: usize) -> Result<()> {
    let pods = &agent.status()?["pods"];
    ensure!(pods["attached"] == count, "{pods}");
    Ok(())
}
