//! berth on a machine, as a service of the host.

use anyhow::{Result, ensure};
use berth_tests::agent::{LISTEN, http_get};
use berth_tests::isolate::BIN;
use berth_tests::poll::stretched;
use berth_tests::{Outcome, POD_PORT, files};
use serde_json::{Value, json};

use crate::SLOW;
use crate::kubernetes::KUBECONFIG;
use crate::machine::Machine;

/// The agent's name among a machine's daemons.
pub const AGENT: &str = "berth-agent";
/// The name of the target that [`watching`] configures.
pub const TARGET: &str = "gateway";
pub const REMOTE_NETWORK: &str = "10.71.0.0/16";
const CONFIG: &str = "/etc/berth/config.yaml";

/// A configuration whose target is the pod at `address`.
pub fn watching(address: &str) -> Value {
    json!({"targets": [{"name": TARGET, "address": address, "probe": format!("tcp:{POD_PORT}")}]})
}

/// The same, and every pod gets a route to [`REMOTE_NETWORK`].
pub fn routing_and_watching(address: &str) -> Value {
    let mut config = watching(address);
    config["routes"] = json!([{"dst": REMOTE_NETWORK}]);
    config
}

pub struct Berth<'a>(pub &'a Machine);

impl Berth<'_> {
    /// Starts the agent, with no Kubernetes.
    pub fn start(&self, config: &Value) {
        self.spawn(config, "");
    }

    /// Starts the agent as that of the machine's Node.
    pub fn start_in_cluster(&self, config: &Value) {
        self.spawn(
            config,
            &format!("KUBECONFIG={KUBECONFIG} BERTH_NODE_NAME={}", self.0.name),
        );
    }

    pub fn configure(&self, config: &Value) {
        files::replace(self.0.file(CONFIG), config.to_string());
    }

    fn spawn(&self, config: &Value, environment: &str) {
        self.configure(config);
        self.0.spawn(
            AGENT,
            &format!("{environment} {BIN}/berth-agent run --config {CONFIG}"),
        );
    }

    pub fn stop(&self) {
        self.0.stop(AGENT);
    }

    /// Runs `berth-agent WORDS` to its end.
    pub fn command(&self, words: &str) -> Outcome {
        self.0.exec(&format!("{BIN}/berth-agent {words}"))
    }

    /// Requires that the node becomes ready.
    #[track_caller]
    pub fn wait(&self) {
        self.command(&format!("wait --timeout {}s", stretched(SLOW).as_secs()))
            .text();
    }

    /// What a program that waits for [`TARGET`] is told to use as its source address.
    #[track_caller]
    pub fn wait_for_source(&self) -> String {
        let words = format!(
            "wait --target {TARGET} --timeout {}s",
            stretched(SLOW).as_secs()
        );
        self.command(&words).text().trim().to_owned()
    }

    pub fn status(&self) -> Result<Value> {
        let (_, body) = self.0.enter(|| http_get(LISTEN, "/status"))?;
        Ok(serde_json::from_str(&body)?)
    }

    /// Whether the agent runs, knows the primary, and has seen its signals.
    pub fn finds_primary_ready(&self) -> bool {
        self.status().is_ok_and(|status| {
            status["primary"]["ready"] == true && status["primary"]["name"].is_string()
        })
    }

    /// Whether the plugin has held a pod since the primary was last ready.
    pub fn is_holding(&self) -> bool {
        files::names(self.0.file(files::STATE_DIR))
            .iter()
            .any(|name| name.starts_with("hold-"))
    }

    /// Whether berth, and not portmap, maps this port.
    pub fn maps(&self, port: u16) -> Result<()> {
        let ruleset = self.0.ruleset();
        let own = self
            .0
            .try_run(&["nft", "list", "table", "inet", "berth"], "")
            .stdout;
        ensure!(
            own.contains(&format!("tcp . {port}")),
            "berth does not map {port}:\n{ruleset}"
        );
        ensure!(
            !ruleset.contains("CNI-DN-"),
            "portmap's rules remain:\n{ruleset}"
        );
        Ok(())
    }
}
