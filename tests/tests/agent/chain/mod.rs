//! Installing, keeping the chain, upgrading and uninstalling.

mod binary;
mod follow;
mod neighbours;
mod uninstall;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_tests::files::{BIN_DIR, CONF_DIR};
use berth_tests::*;
use serde_json::Value;

const DERIVED: &str = "/etc/cni/net.d/01-berth.conflist";
const FLANNEL: &str = "/etc/cni/net.d/10-flannel.conflist";
const INSTALLED: &str = "/opt/cni/bin/berth";

fn sample(name: &str) -> PathBuf {
    files::install_sample(name, CONF_DIR, BIN_DIR)
}

/// A node whose flannel is up.
fn flannel_node() -> Cluster {
    let node = Cluster::boot();
    node.primary(Kind::Flannel).finish();
    node
}

fn json_in(path: impl AsRef<Path>) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

fn edit(path: impl AsRef<Path>, change: impl FnOnce(&mut Value)) {
    let mut config = json_in(&path).unwrap();
    change(&mut config);
    files::replace(path, format!("{config:#}"));
}

/// The chain that a pod would get now, seen through Multus.
fn active() -> Result<Value> {
    let first = Runtime::default().chain()?;
    match first["clusterNetwork"].as_str() {
        Some(path) => json_in(path.trim_start_matches("/host")),
        None => Ok(first["delegates"].get(0).unwrap_or(&first).clone()),
    }
}

/// Requires that the active chain has these types, and returns it.
fn chains(wanted: &str) -> Result<Value> {
    let chain = active()?;
    let entries = files::entries(&chain);
    let kinds: Vec<_> = entries
        .iter()
        .filter_map(|entry| entry["type"].as_str())
        .collect();
    ensure!(
        kinds.join(" ") == wanted,
        "the chain is {kinds:?}, not {wanted}"
    );
    Ok(chain)
}

fn finding(status: &Value, code: &str) -> Result<String> {
    let mut findings = status["findings"].as_array().into_iter().flatten();
    let found = findings.find(|finding| finding["code"] == code);
    Ok(found
        .with_context(|| format!("no {code} in {}", status["findings"]))?
        .to_string())
}

/// Every config by its text, and every plugin by its name.
fn cni_files() -> BTreeMap<PathBuf, String> {
    let configs = files::tree(CONF_DIR)
        .into_iter()
        .map(|path| (path.clone(), files::read(path)));
    let plugins = files::tree(BIN_DIR)
        .into_iter()
        .map(|path| (path, String::new()));
    configs.chain(plugins).collect()
}

/// Runs `step` again and again, on another thread, for as long as `work` lasts.
fn meanwhile<T>(mut step: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    struct Finish<'a>(&'a AtomicBool);
    impl Drop for Finish<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let finished = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !finished.load(Ordering::Relaxed) {
                step();
                thread::sleep(Duration::from_millis(3));
            }
        });
        let _finish = Finish(&finished);
        work()
    })
}
