//! A stand-in for containerd: it runs the first conflist and keeps libcni's result cache.
//! The first entry of the chain is played by a [`Wiring`]; every other one is executed.

use std::fs;
use std::ops::Deref;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::cni::Call;
use crate::files::{self, BIN_DIR, CACHE_DIR, CONF_DIR};
use crate::pod::{Pod, PodSpec};
use crate::wiring::Wiring;

#[derive(Clone)]
pub struct Runtime {
    pub conf_dir: PathBuf,
    pub bin_dir: PathBuf,
    /// containerd 2 records the namespace's path in its cache; 1.x does not.
    pub caches_netns: bool,
}

impl Default for Runtime {
    fn default() -> Self {
        Self {
            conf_dir: CONF_DIR.into(),
            bin_dir: BIN_DIR.into(),
            caches_netns: true,
        }
    }
}

impl Runtime {
    /// The files that a runtime considers, in its order.
    pub fn configs(&self) -> Vec<String> {
        let mut names = files::names(&self.conf_dir);
        let endings = [".conf", ".conflist", ".json"];
        names.retain(|name| endings.iter().any(|ending| name.ends_with(ending)));
        names
    }

    /// The configuration that a pod would get now.
    pub fn chain(&self) -> Result<Value> {
        let first = self.configs().into_iter().next().context("no network")?;
        let text = match fs::read(self.conf_dir.join(&first)) {
            // A runtime reloads when a file goes.
            Err(_) if !self.configs().contains(&first) => return self.chain(),
            text => text.with_context(|| first.clone())?,
        };
        serde_json::from_slice(&text).context(first)
    }

    /// Starts a pod. The chain decides its network, version and wiring.
    #[track_caller]
    pub fn run(&self, spec: PodSpec) -> Sandbox {
        let sandbox = self.create(spec);
        sandbox.add().expect("starting a sandbox");
        sandbox
    }

    /// Makes a pod and does only the primary's ADD.
    #[track_caller]
    pub fn create(&self, spec: PodSpec) -> Sandbox {
        let chain = self.chain().expect("loading the chain");
        let text = |value: &Value| value.as_str().expect("a string in the chain").to_owned();
        let wiring = match &*text(&files::entries(&chain)[0]["type"]) {
            "calico" => Wiring::Calico,
            "cilium-cni" => Wiring::Cilium,
            "ptp" => Wiring::Ptp,
            "weave-net" => Wiring::Weave,
            _ => Wiring::Bridge,
        };
        let spec = spec.wiring(wiring).network(&text(&chain["name"]));
        Sandbox {
            pod: spec.version(&text(&chain["cniVersion"])).wire(),
            runtime: self.clone(),
        }
    }
}

pub struct Sandbox {
    pub pod: Pod,
    runtime: Runtime,
}

impl Deref for Sandbox {
    type Target = Pod;

    fn deref(&self) -> &Pod {
        &self.pod
    }
}

impl Sandbox {
    /// Runs ADD for the rest of the chain, and caches the result.
    pub fn add(&self) -> Result<Value> {
        let (chain, mut result) = (self.runtime.chain()?, self.result.clone());
        for call in self.calls("ADD", &chain) {
            let outcome = call.set("prevResult", result).run();
            ensure!(outcome.success(), "ADD of {}: {outcome}", self.name);
            result = outcome.json();
        }
        let loopback = json!({
            "cniVersion": "0.3.1", "name": "cni-loopback", "plugins": [{"type": "loopback"}],
        });
        let lo = json!({
            "cniVersion": "0.3.1", "interfaces": [{"name": "lo", "sandbox": self.netns}],
            "ips": [{"version": "4", "interface": 0, "address": "127.0.0.1/8"}],
        });
        self.cache(&loopback, "cni-loopback", "lo", &lo);
        self.cache(&chain, &self.spec.network, "eth0", &result);
        Ok(result)
    }

    /// Runs DEL with the chain as it is now, then removes the pod and its cache files.
    #[track_caller]
    pub fn stop(&self) {
        let chain = self.runtime.chain().expect("loading the chain");
        let cached: Value =
            serde_json::from_str(&files::read(self.cache_file())).unwrap_or_default();
        for mut call in self.calls("DEL", &chain).into_iter().rev() {
            if !cached.is_null() && !self.spec.version.starts_with("0.3") {
                call = call.set("prevResult", cached["result"].clone());
            }
            call.ok();
        }
        self.unplug();
        for path in self.cache_files() {
            // A pod whose ADD failed has none.
            let _ = fs::remove_file(path);
        }
    }

    /// The loopback link has one too.
    pub fn cache_files(&self) -> [PathBuf; 2] {
        [self.cache_file(), self.cache_path("cni-loopback", "lo")]
    }

    pub fn cache_file(&self) -> PathBuf {
        self.cache_path(&self.spec.network, "eth0")
    }

    /// The calls for every entry after the primary's, without `prevResult`.
    pub fn calls(&self, verb: &str, chain: &Value) -> Vec<Call> {
        let call = |entry: Value| {
            let name = entry["type"].as_str().expect("a plugin's type");
            let program = self.runtime.bin_dir.join(name);
            let wants_ports = entry["capabilities"]["portMappings"] == true;
            let call = (self.call_with(verb, entry).program(program))
                .env("CNI_PATH", &self.runtime.bin_dir.to_string_lossy())
                .set("name", chain["name"].clone())
                .set("cniVersion", chain["cniVersion"].clone());
            if wants_ports && !self.spec.mappings.is_empty() {
                call.ports(self.mappings())
            } else {
                call
            }
        };
        files::entries(chain)
            .into_iter()
            .skip(1)
            .map(call)
            .collect()
    }

    /// The mappings as containerd spells them.
    fn mappings(&self) -> Vec<Value> {
        let spell = |mapping: &Value| {
            json!({
                "HostPort": mapping["hostPort"], "ContainerPort": mapping["containerPort"],
                "Protocol": mapping["protocol"], "HostIP": mapping["hostIP"].as_str().unwrap_or(""),
            })
        };
        self.spec.mappings.iter().map(spell).collect()
    }

    fn cache_path(&self, network: &str, link: &str) -> PathBuf {
        format!("{CACHE_DIR}/{network}-{}-{link}", self.id).into()
    }

    fn cache(&self, chain: &Value, network: &str, link: &str, result: &Value) {
        let mut record = json!({
            "kind": "cniCacheV1", "containerId": self.id, "ifName": link, "networkName": network,
            "config": BASE64_STANDARD.encode(chain.to_string()), "cniArgs": self.arguments(),
            "capabilityArgs": {"dns": {"Servers": ["10.96.0.10"], "Searches": null, "Options": null}},
            "result": result,
        });
        if !self.spec.mappings.is_empty() {
            record["capabilityArgs"]["portMappings"] = self.mappings().into();
        }
        if self.runtime.caches_netns {
            record["netns"] = self.netns.as_str().into();
        }
        files::write(self.cache_path(network, link), record.to_string());
    }
}
