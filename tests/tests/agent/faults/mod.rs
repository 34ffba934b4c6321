//! The machine fails under the agent. It says why, does what it still can, and recovers by itself.

mod clock;
mod disks;
mod events;
mod http;
mod records;

use anyhow::{Result, ensure};
use berth_tests::*;

use crate::pods::{has_route, join, node_with, serves};

fn run_pod(node: &Node, name: &str, port: u16) -> Sandbox {
    Runtime::default().run(node.pod(name).ports([tcp(port)]))
}

fn is_well(agent: &Agent) -> Result<()> {
    let status = agent.status()?;
    let (ready, findings) = (&status["ready"], &status["findings"]);
    ensure!(
        ready == true && status["degraded"] == false,
        "ready: {ready}, {findings}"
    );
    Ok(())
}

/// The finding with this code gives this cause.
fn names(agent: &Agent, code: &str, cause: &str) -> Result<()> {
    let finding = crate::pods::finding(agent, code)?.to_string();
    ensure!(finding.contains(cause), "{finding}");
    Ok(())
}

/// The primary's file with another MTU, which berth's copy should follow.
fn rewrite_source(mtu: u16) {
    let path = format!("{}/10-calico.conflist", files::CONF_DIR);
    let mut conf = files::fixture("conflists/calico/10-calico.conflist");
    conf["plugins"][0]["mtu"] = mtu.into();
    files::write(path, conf.to_string());
}

fn chain_has_mtu(mtu: u16) -> Result<()> {
    let chain = Runtime::default().chain()?;
    let is_berths = chain.to_string().contains("derivedFrom");
    ensure!(is_berths && chain["plugins"][0]["mtu"] == mtu, "{chain}");
    Ok(())
}
