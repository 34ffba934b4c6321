//! Handing a node back, for `uninstall` and for remove mode.
//!
//! Each step starts from what it observes, so the sequence can be run again from any point:
//!
//! 1. portmap takes the running pods' ports while berth's rules still serve them;
//! 2. berth leaves the chain;
//! 3. pods that started meanwhile are handed back, and berth's rules, routes and records go;
//! 4. the binary and the state folder go.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use berth_conflist::cache;
use berth_conflist::chain::{self, BERTH, Folder, PORTMAP};
use berth_dataplane::STATE_DIR;
use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::store::file;

use super::binary::{self, Binary};
use super::{ROUNDS, apply};
use crate::host::folders::Folders;
use crate::output::abridge;
use crate::reconcile::retry::Retry;
use crate::reconcile::{Pass, pods};
use crate::runner::InstanceLock;
use crate::status::Event;

/// How long a runtime may go on starting the old chain. cri-dockerd reads the folder every 5 s.
const RELOAD: Duration = Duration::from_secs(1);
const CRI_DOCKERD_RELOAD: Duration = Duration::from_secs(6);
const NEXT_TRY: Duration = Duration::from_millis(300);
/// Longer than an ADD waits by default.
const RUNNING_CALLS: Duration = Duration::from_secs(12);
const MAX_PODS_NAMED: usize = 10;

pub fn everything(
    pass: &mut Pass<'_>,
    folders: &Folders,
    binary: &Binary,
    retry: &mut Retry,
) -> anyhow::Result<()> {
    if let Some(obstacle) = obstacle(folders, &Folder::read(&folders.conf)?) {
        pass.finding(obstacle);
        return Ok(());
    }
    if !patiently(pass, folders, pods::hand_back)? {
        return Ok(());
    }
    if let Some(obstacle) = missing_portmap(folders, &Folder::read(&folders.conf)?) {
        pass.finding(obstacle);
        return Ok(());
    }
    let folder = leave_chain(pass, folders, retry)?;
    let naming = folder.naming_berth();
    for file in &naming {
        pass.finding(remains(
            &folders.conf.join(file),
            "it still names berth, so berth's binary stays",
            "take berth's entry out of it, then uninstall again",
        ));
    }
    if folder.active().is_some_and(|now| now.berth().is_some())
        || !patiently(pass, folders, pods::remove_all)?
    {
        return Ok(());
    }

    if let Some(finding) = awaited_by_pods(folders) {
        pass.finding(finding);
    } else if naming.is_empty() && binary.remove(folders)? {
        let removed = format!("removed {}", folders.bin.join(BERTH).display());
        pass.event(Event::normal("BinaryRemoved", removed));
    }
    empty_state_folder()
}

/// Runs a step of the pods' side. A pod that is going away as the step reaches it makes it fail, so
/// only a failure that lasts is reported.
fn patiently(
    pass: &mut Pass<'_>,
    folders: &Folders,
    step: fn(&mut Pass<'_>, &Folders) -> anyhow::Result<bool>,
) -> anyhow::Result<bool> {
    let earlier = pass.report.findings.len();
    for _ in 1..ROUNDS {
        if let Ok(true) = step(pass, folders) {
            return Ok(true);
        }
        pass.report.findings.truncate(earlier);
        std::thread::sleep(NEXT_TRY);
    }
    step(pass, folders)
}

fn remains(path: &Path, evidence: impl Into<String>, remedy: &str) -> Finding {
    let object = path.to_string_lossy();
    Finding::new("not-removed", Severity::Error, object, evidence, remedy)
}

fn obstacle(folders: &Folders, folder: &Folder) -> Option<Finding> {
    let active = folder.active().filter(|now| now.names_berth_by_hand())?;
    Some(remains(
        &folders.conf.join(active.file),
        "it names berth, and berth did not write that entry, so nothing was removed",
        "change \"type\": \"berth\" back to \"portmap\" in the config that the primary writes, \
         then uninstall again",
    ))
}

/// Giving the chain back to a plugin that is not there would fail every ADD and DEL.
fn missing_portmap(folders: &Folders, folder: &Folder) -> Option<Finding> {
    let replaces = folder
        .active()
        .is_some_and(|now| now.berth_replaces_portmap());
    (replaces && folders.plugin(PORTMAP).is_none()).then(|| {
        remains(
            &folders.bin.join(PORTMAP),
            "the primary's chain needs portmap, which is missing, so berth stays in its place",
            "install the reference CNI plugins, then uninstall again",
        )
    })
}

/// Takes berth out of every file, lets the calls under way end, and reads the folder again.
fn leave_chain(
    pass: &mut Pass<'_>,
    folders: &Folders,
    retry: &mut Retry,
) -> anyhow::Result<Folder> {
    let mut folder = Folder::read(&folders.conf)?;
    for _ in 0..ROUNDS {
        let removal = chain::plan_removal(&folder);
        if removal.edits.is_empty() {
            break;
        }
        if apply(pass, folders, &removal.edits, retry)? {
            for adopter in removal.adopters {
                let message = format!(
                    "{adopter} used berth's file and now has the primary's; restart its pod on \
                     this node, so that it watches that one"
                );
                pass.event(Event::warning("AdopterMoved", message));
            }
            let_calls_end(folders);
        }
        // Another program may have copied berth's entry meanwhile.
        folder = Folder::read(&folders.conf)?;
    }
    for edit in chain::plan_removal(&folder).edits {
        pass.finding(remains(
            &folders.conf.join(edit.file),
            "berth's change keeps coming back",
            "stop the program that writes this file, then uninstall again",
        ));
    }
    Ok(folder)
}

fn let_calls_end(folders: &Folders) {
    if let Some(plugin) = folders.plugin(BERTH) {
        let polls = folders.cache.join(cache::CRI_DOCKERD).is_dir();
        std::thread::sleep(if polls { CRI_DOCKERD_RELOAD } else { RELOAD });
        binary::wait_until_idle(&plugin, RUNNING_CALLS);
    }
}

/// Reports the pods whose DEL will start berth's binary, whatever the folder says by then.
fn awaited_by_pods(folders: &Folders) -> Option<Finding> {
    let plugin = folders.plugin(BERTH)?;
    let cached = cache::list(&folders.cache).attachments;
    let needing = cached
        .iter()
        .filter(|pod| pod.deleted_with_own_chain && pod.berth().is_some());
    let mut names: Vec<String> = needing
        .map(|cached| match &cached.pod {
            Some(pod) => pod.to_string(),
            None => cached.container_id.clone(),
        })
        .collect();
    abridge(&mut names, MAX_PODS_NAMED);
    (!names.is_empty()).then(|| {
        let evidence = format!(
            "CRI-O and Multus delete a pod with the chain that started it, so the binary stays \
             for: {}",
            names.join(", ")
        );
        remains(
            &plugin,
            evidence,
            "uninstall again once those pods have been replaced",
        )
    })
}

/// The agent's lock, and with it the folder, goes as the agent ends.
fn empty_state_folder() -> anyhow::Result<()> {
    let entries = fs::read_dir(STATE_DIR).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name() != InstanceLock::FILE) {
        let path = entry.path();
        file::remove(&path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}
