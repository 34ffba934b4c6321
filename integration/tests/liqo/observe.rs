//! What packets, the agents and the API server say of the cluster.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use berth_tests::agent::{LISTEN, http_get};
use berth_tests::{Host, POD_PORT, Proto};
use serde_json::{Value, json};

use crate::api::{self, LIQO, text};
use crate::cluster::{Cluster, NODES};
use crate::peer::Peer;

impl Cluster {
    /// Whether a connection from `client` is answered in the peer's remote CIDR.
    pub fn reaches(&self, client: &Host, peer: Peer) -> Result<String> {
        client.reaches(
            &self.gateways[peer.name].pod,
            Proto::Tcp,
            &peer.far_address(),
            POD_PORT,
        )
    }

    /// The node's `status.nodeIP.remote`, and the version of its InternalNode.
    pub fn published(&self, node: u8) -> (Value, Value) {
        let mut object = api::get(&format!("{LIQO}/internalnodes/n{node}"));
        (
            object["status"]["nodeIP"]["remote"].take(),
            object["metadata"]["resourceVersion"].take(),
        )
    }

    pub fn status(&self, node: u8) -> Result<Value> {
        let (_, body) = self.node(node).enter(|| http_get(LISTEN, "/status"))?;
        Ok(serde_json::from_str(&body)?)
    }

    /// Requires exactly these codes among an agent's findings on Liqo, and returns those as text.
    pub fn reports(&self, node: u8, codes: &[&str]) -> Result<String> {
        let findings: Vec<Value> = serde_json::from_value(self.status(node)?["findings"].take())?;
        let on_liqo = |finding: &&Value| {
            ["liqo-", "api-"]
                .iter()
                .any(|prefix| text(&finding["code"]).starts_with(prefix))
        };
        let findings = Vec::from_iter(findings.iter().filter(on_liqo));
        let found = BTreeSet::from_iter(findings.iter().map(|finding| text(&finding["code"])));
        let described = json!(findings).to_string();
        ensure!(
            found == codes.iter().copied().collect(),
            "n{node} should report {codes:?}: {described}"
        );
        Ok(described)
    }

    /// Requires that packets cross each of the node's tunnels, and that its agent says so.
    pub fn is_connected(&self, node: u8) -> Result<()> {
        let status = self.status(node)?;
        let tunnels = status["liqo"]["tunnels"].as_array().into_iter().flatten();
        let ready = tunnels.filter(|tunnel| tunnel["ready"] == true).count();
        ensure!(
            ready == self.gateways.len(),
            "n{node} has {}: {}",
            status["liqo"],
            status["findings"]
        );
        (self.gateways.values())
            .try_for_each(|gateway| self.reaches(self.node(node), gateway.peer).map(drop))
    }

    /// Requires that every node is connected and has nothing to report.
    pub fn is_well(&self) -> Result<()> {
        (1..=NODES).try_for_each(|node| {
            self.is_connected(node)
                .and_then(|()| self.reports(node, &[]).map(drop))
        })
    }

    /// The messages of a Node's Events with this reason.
    pub fn events(&self, node: u8, reason: &str) -> Vec<String> {
        let events = api::list(&format!(
            "/api/v1/events?fieldSelector=involvedObject.name%3Dn{node},reason%3D{reason}"
        ));
        Vec::from_iter(
            events
                .iter()
                .map(|event| text(&event["message"]).to_owned()),
        )
    }
}
