//! Pods: namespaces that a primary has wired and that answer on [`POD_PORT`].

use std::fs;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::cni::Call;
use crate::files::{self, RECORDS};
use crate::host::{Host, without_prefix};
use crate::node::POD_PORT;
use crate::wiring::{Families, Wiring};

/// A pod that is yet to be made. By default: bridged, IPv4, CNI 1.0.0, network `net`, no ports.
#[derive(Clone)]
#[must_use]
pub struct PodSpec {
    pub(crate) node: Host,
    name: String,
    pub(crate) serial: usize,
    pub(crate) wiring: Wiring,
    pub(crate) families: Families,
    pub(crate) version: String,
    pub(crate) network: String,
    pub(crate) address: Option<String>,
    pub(crate) mappings: Vec<Value>,
    entry: Value,
}

impl PodSpec {
    pub fn new(node: &Host, name: &str) -> Self {
        static SERIAL: AtomicUsize = AtomicUsize::new(0);
        Self {
            node: node.clone(),
            name: name.to_owned(),
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            wiring: Wiring::Bridge,
            families: Families::V4,
            version: "1.0.0".into(),
            network: "net".into(),
            address: None,
            mappings: Vec::new(),
            entry: json!({"type": "berth", "capabilities": {"portMappings": true}}),
        }
    }

    /// Adds port mappings.
    pub fn ports(mut self, mappings: impl IntoIterator<Item = Value>) -> Self {
        self.mappings.extend(mappings);
        self
    }

    pub fn wiring(self, wiring: Wiring) -> Self {
        Self { wiring, ..self }
    }

    pub fn families(self, families: Families) -> Self {
        Self { families, ..self }
    }

    pub fn version(mut self, version: &str) -> Self {
        version.clone_into(&mut self.version);
        self
    }

    pub fn network(mut self, network: &str) -> Self {
        network.clone_into(&mut self.network);
        self
    }

    /// Asks for this IPv4 address.
    pub fn address(mut self, address: &str) -> Self {
        self.address = Some(address.to_owned());
        self
    }

    /// Sets a key of berth's entry.
    pub fn key(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.entry[key] = value.into();
        self
    }

    /// Makes the pod and does the primary's ADD.
    pub fn wire(self) -> Pod {
        let mut pod = Pod {
            host: Host::new(&self.name),
            id: format!("{:x}", Sha256::digest(&self.name)),
            spec: self,
            result: Value::Null,
            veth: String::new(),
        };
        pod.plug();
        for wildcard in pod.spec.families.pick("0.0.0.0", "::") {
            pod.serve(wildcard, POD_PORT);
        }
        pod
    }

    /// Makes the pod and does both the primary's ADD and berth's.
    #[track_caller]
    pub fn start(self) -> Pod {
        let pod = self.wire();
        pod.add();
        pod
    }
}

pub struct Pod {
    host: Host,
    pub(crate) spec: PodSpec,
    /// The container id.
    pub id: String,
    /// What the primary printed.
    pub result: Value,
    /// The name of the host's end of its veth.
    pub veth: String,
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Pod {
    /// Its first address.
    pub fn address(&self) -> &str {
        without_prefix(
            self.result["ips"][0]["address"]
                .as_str()
                .expect("an address"),
        )
    }

    /// The gateway of its first address, for wirings that report one.
    pub fn gateway(&self) -> &str {
        self.result["ips"][0]["gateway"]
            .as_str()
            .expect("a gateway")
    }

    /// A call of berth, as a runtime would make it for this pod.
    pub fn call(&self, verb: &str) -> Call {
        self.call_with(verb, self.spec.entry.clone())
            .set("cniVersion", self.spec.version.as_str())
            .set("name", self.spec.network.as_str())
            .set("prevResult", self.result.clone())
            .ports(self.spec.mappings.clone())
    }

    /// A call with this pod's variables and the given configuration.
    pub fn call_with(&self, verb: &str, conf: Value) -> Call {
        let arguments = self.arguments().map(|pair| pair.join("="));
        Call::new(verb, conf)
            .env("CNI_CONTAINERID", &self.id)
            .env("CNI_NETNS", &self.netns)
            .env("CNI_IFNAME", "eth0")
            .env("CNI_ARGS", &arguments.join(";"))
    }

    pub(crate) fn arguments(&self) -> [[&str; 2]; 5] {
        [
            ["K8S_POD_UID", &self.id[..32]],
            ["IgnoreUnknown", "1"],
            ["K8S_POD_NAMESPACE", "default"],
            ["K8S_POD_NAME", &self.name],
            ["K8S_POD_INFRA_CONTAINER_ID", &self.id],
        ]
    }

    /// Whether the node's ruleset and berth's records are free of this pod.
    pub fn is_forgotten(&self) -> Result<()> {
        let short_id = &self.id[..12];
        let ruleset = self.spec.node.ruleset();
        let mut words = ruleset.split(|c: char| !c.is_ascii_digit() && c != '.');
        let named = words.any(|word| word == self.address()) || ruleset.contains(short_id);
        ensure!(!named, "{} is still in the ruleset:\n{ruleset}", self.name);
        for path in files::tree(RECORDS) {
            let contents = fs::read(&path).unwrap_or_default();
            let text = format!("{} {}", path.display(), String::from_utf8_lossy(&contents));
            ensure!(!text.contains(short_id), "{} is still in {text}", self.name);
        }
        Ok(())
    }

    /// berth's ADD, which must succeed; returns the result.
    #[track_caller]
    pub fn add(&self) -> Value {
        self.call("ADD").ok()
    }

    /// berth's DEL, which must succeed.
    #[track_caller]
    pub fn delete(&self) {
        assert_eq!(self.call("DEL").ok(), Value::Null, "DEL prints nothing");
    }
}
