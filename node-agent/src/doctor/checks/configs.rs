//! Whether the runtime can load the first config and run its plugins.

use std::io::ErrorKind;

use berth_conflist::version::Version;
use berth_dataplane::finding::Severity::{Error, Info, Warning};

use super::{Case, Code, Outcome, set_aside};

pub fn runtime(case: &Case<'_>, outcome: &mut Outcome) {
    match &case.node.runtime_config {
        None => {}
        Some(unread) if unread.cause.kind() == ErrorKind::PermissionDenied => outcome.unreadable(unread),
        Some(broken) => outcome.found(
            Code::RuntimeConfigBroken,
            Error,
            broken.file.display().to_string(),
            format!("{}; so the CNI folders are not known", broken.cause),
            "mend it before containerd next starts; until then, pass --cni-conf-dir and --cni-bin-dir",
        ),
    }
}

pub fn files(case: &Case<'_>, outcome: &mut Outcome) {
    let folders = &case.node.folders;
    for (position, config) in case.node.configs.iter().enumerate() {
        let path = folders.conf.join(&config.file).display().to_string();
        if let Some(defect) = &config.defect {
            let (severity, effect) = match position {
                0 => (
                    Error,
                    "containerd loads only the first file, so no pod can start",
                ),
                _ => (
                    Info,
                    "the runtime does not load it while another sorts first",
                ),
            };
            let remedy = format!("mend it, or set it aside: {}", set_aside(&path));
            outcome.found(
                Code::ConfigBroken,
                severity,
                path,
                format!("it {defect}; {effect}"),
                remedy,
            );
        } else if let Some((source, false)) = &config.derived_from {
            let remedy = "start the agent, or run: berth-agent install";
            outcome.found(
                Code::ConfigStale,
                Warning,
                path,
                format!("it is berth's copy of {source}, which has since changed or gone"),
                remedy,
            );
        }
    }
    if case.intruder().is_some() {
        return;
    }
    let file = case
        .node
        .active
        .as_ref()
        .map_or("the first config", |active| &active.file);
    for name in &case.snapshot.missing_plugins {
        let remedy = match name.as_str() {
            "berth" => "start the agent, or run: berth-agent install",
            "bandwidth" | "bridge" | "firewall" | "host-local" | "loopback" | "portmap" | "ptp"
            | "tuning" => {
                "install the reference CNI plugins there; if the runtime uses another folder, pass --cni-bin-dir"
            }
            _ => {
                "restart the pod that installs it; if the runtime uses another folder, pass --cni-bin-dir"
            }
        };
        let evidence = format!(
            "{file} needs it, and {} has no such executable, so pods can neither start nor stop",
            folders.bin.display()
        );
        outcome.found(
            Code::PluginMissing,
            Error,
            format!("plugin {name}"),
            evidence,
            remedy,
        );
    }
}

pub fn version(case: &Case<'_>, outcome: &mut Outcome) {
    let Some(active) = &case.node.active else {
        return;
    };
    let numbers: Vec<u32> = active
        .version
        .split('.')
        .map_while(|number| number.parse().ok())
        .collect();
    let needed = match Version::parse(&active.version) {
        Some(Version::V1_0_0) => (1, 6),
        Some(Version::V1_1_0) => (2, 0),
        None if numbers[..] > [1, 1, 0][..] => {
            return outcome.unknown(format!(
                "CNI {} is newer than any that berth knows",
                active.version
            ));
        }
        _ => return,
    };
    match &case.snapshot.containerd {
        Err(reason) => outcome.unknown(reason),
        Ok(found) if *found >= needed => {}
        Ok(found @ (major, minor)) => outcome.found(
            Code::CniVersionTooNew,
            Error,
            case.node
                .folders
                .conf
                .join(&active.source)
                .display()
                .to_string(),
            format!(
                "its cniVersion {} needs containerd {}.{}; with {major}.{minor} no pod can start",
                active.version, needed.0, needed.1
            ),
            format!(
                "set cniVersion to {} where the primary takes it from, or upgrade containerd",
                if *found >= (1, 6) { "1.0.0" } else { "0.4.0" }
            ),
        ),
    }
}
