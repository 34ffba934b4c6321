//! One function per verb.

use std::collections::HashSet;
use std::env;
use std::path::Path;

use berth_conflist::version::Version;
use berth_conflist::{chain, invoke, json, result};
use berth_dataplane::attachment::{Node, Owner};
use berth_dataplane::{STATE_DIR, gate};
use serde_json::{Value, json};

use crate::call::{Config, Target, variable};
use crate::error::Error;
use crate::warn;

const VERBS: [&str; 6] = ["ADD", "DEL", "CHECK", "GC", "STATUS", "VERSION"];
/// The specification's name for GC's list, and libcni's.
const VALID_KEYS: [&str; 2] = ["cni.dev/valid-attachments", "cni.dev/attachments"];
const MAX_ATTACHMENTS: usize = 1 << 20;

/// Runs `CNI_COMMAND`, and returns what it prints.
pub fn run(config: Result<Config, Error>, version: Version) -> Result<Option<Value>, Error> {
    let rule = format!("want one of {}", VERBS.join(", "));
    let verb = variable("CNI_COMMAND", |verb| VERBS.contains(&verb), &rule)?;
    let derived_from =
        (config.as_ref().ok()).and_then(|config| json::get(&config.0, "derivedFrom").cloned());
    let outcome = match verb.as_str() {
        "ADD" => add(&config?).map(Some),
        "DEL" => delete(config.map_err(warn).ok()).map(|()| None),
        "CHECK" => return check(&config?).map(|()| None),
        "GC" => return collect(&config?).map(|()| None),
        // A failing STATUS would stop ADDs, and with them the hold clock.
        "STATUS" => return config?.allow("STATUS", Version::V1_1_0).map(|()| None),
        _ => {
            let supported = Version::ALL.map(Version::as_str);
            return Ok(Some(
                json!({ "cniVersion": version.as_str(), "supportedVersions": supported }),
            ));
        }
    };
    // Last, because containerd 2.1 stalls if a conflist changes during a held ADD.
    if let Some(derived_from) = derived_from {
        chain::refresh(&derived_from);
    }
    outcome
}

fn add(config: &Config) -> Result<Value, Error> {
    let version = config.version()?;
    let (entry, mut record) = config.attachment()?;
    if !record.mappings.is_empty() && record.claim().ports().next().is_none() {
        warn("no hostPort is mapped: the pod has no address in the family of any");
    }
    let routes = on_node(|node| {
        gate::wait(&entry.gate, &mut node.kernel.routes, Path::new(STATE_DIR))?;
        Ok(node.attach(&mut record, entry.by_agent)?)
    })?;
    let mut result = config.previous_result()?.clone();
    result::extend(&mut result, version, &routes);
    Ok(result)
}

fn check(config: &Config) -> Result<(), Error> {
    config.allow("CHECK", Version::V0_4_0)?;
    let (_, record) = config.attachment()?;
    let findings = on_node(|node| Ok(node.check(&record)?))?;
    if findings.is_empty() {
        Ok(())
    } else {
        Err(Error::Differs(findings))
    }
}

/// Needs nothing of the config. A DEL that fails keeps the primary from freeing the pod's
/// address, so it fails only where a retry can do better.
fn delete(config: Option<Config>) -> Result<(), Error> {
    let deleted = Target::from_variables().and_then(|target| {
        let owner = Owner::of(&target.container, &target.ifname);
        let netns = target
            .netns
            .as_deref()
            .map(|path| (path, target.ifname.as_str()));
        let record = on_node(|node| Ok(node.detach(&owner, netns)?))?;
        if record.map_or(netns.is_some(), |record| {
            record.portmap_ran || record.mappings.is_empty()
        }) && let Some(config) = config
        {
            delete_with_portmap(config);
        }
        Ok(())
    });
    match deleted {
        Err(error) if !error.is_passing() => {
            warn(error);
            Ok(())
        }
        deleted => deleted,
    }
}

/// containerd deletes with today's chain, so a pod that started under portmap comes here.
fn delete_with_portmap(mut config: Config) {
    let mappings = config.mappings().map_or(0, |mappings| mappings.len());
    if mappings == 0 || env::var_os(invoke::NESTED).is_some() {
        return;
    }
    let folders = env::var_os("CNI_PATH").unwrap_or_default();
    let folders = env::split_paths(&folders).filter(|folder| !folder.as_os_str().is_empty());
    if let Some(portmap) = folders
        .map(|folder| folder.join(chain::PORTMAP))
        .find(|path| path.is_file())
    {
        config.0["type"] = chain::PORTMAP.into();
        if let Err(error) = invoke::plugin(&portmap, &[], &config.0, mappings) {
            warn(format_args!("{}: {error}", portmap.display()));
        }
    }
}

/// Drops this network's attachments that the runtime does not list.
fn collect(config: &Config) -> Result<(), Error> {
    config.allow("GC", Version::V1_1_0)?;
    let network = config.network()?;
    // An empty list can be null, but a missing one says nothing about what is valid.
    if VALID_KEYS.iter().all(|key| config.0.get(key).is_none()) {
        return Ok(());
    }
    let mut valid = HashSet::new();
    for key in VALID_KEYS {
        valid.extend(json::list(&config.0, key, MAX_ATTACHMENTS, |attachment| {
            let text = |key| json::required(attachment, key, json::text);
            Ok(Owner::of(text("containerID")?, text("ifname")?))
        })?);
    }
    on_node(|node| {
        let mut outcome = Ok(());
        for record in node.records() {
            if record.network == network && !valid.contains(&record.owner) {
                let sandbox = &record.sandbox;
                let netns = sandbox
                    .netns
                    .as_deref()
                    .filter(|path| sandbox.enter_by(path).is_ok());
                let detached = node.detach(
                    &record.owner,
                    netns.map(|path| (path, sandbox.ifname.as_str())),
                );
                outcome = outcome.and(detached.map(drop));
            }
        }
        Ok(outcome?)
    })
}

fn on_node<T>(work: impl FnOnce(&mut Node) -> Result<T, Error>) -> Result<T, Error> {
    let mut node = Node::open(Path::new(STATE_DIR))?;
    let outcome = work(&mut node);
    node.warnings.iter().for_each(warn);
    outcome
}
