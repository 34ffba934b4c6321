//! containerd's releases, and how one is set up on a machine.

use std::path::Path;

use berth_tests::files;
use berth_tests::isolate::{PATH, TOOLS};

use crate::image::PAUSE;
use crate::machine::Machine;
use crate::primary::{SCRIPTS, install_script};
use crate::workload::REPORTS;

/// Its name among a machine's daemons.
pub const DAEMON: &str = "containerd";
const CONFIG: &str = "/etc/containerd/config.toml";

/// Under cgroup v2 the caller may have no CPU controller to pass on, and containerd gives every
/// sandbox CPU shares. This takes them out, so that the caller's cgroup can stay as it is.
const RUNC_WITHOUT_CPU: &str = r#"#!/bin/sh
for word; do
  [ "$last" != --bundle ] || sed -i 's/"shares": *[0-9]*/"shares":0/' "$word/config.json"
  last=$word
done
exec /usr/sbin/runc "$@"
"#;
const BASE_SPEC: &str = "/etc/containerd/base-spec.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    V1_6,
    V1_7,
    V2,
}

impl Release {
    /// A command line for one of its programs.
    fn line(self, words: &str) -> String {
        let series = match self {
            Release::V1_6 => "1.6",
            Release::V1_7 => "1.7",
            Release::V2 => "2",
        };
        let folder = format!("{TOOLS}/containerd-{series}");
        assert!(
            Path::new(&folder).exists(),
            "no containerd: run `scripts/tools containerd`"
        );
        format!("PATH={folder}:{SCRIPTS}:{PATH} {words}")
    }

    pub(super) fn start(self, machine: &Machine) {
        files::write(machine.file(CONFIG), config());
        let controllers = machine.file("/sys/fs/cgroup/cgroup.controllers");
        if controllers.exists()
            && !files::read(controllers)
                .split_whitespace()
                .any(|name| name == "cpu")
        {
            install_script(machine, RUNC_WITHOUT_CPU, &format!("{SCRIPTS}/runc"));
        }
        files::write(machine.file(BASE_SPEC), base_spec(machine, self));
        files::write(machine.file(REPORTS).join(".keep"), "");
        machine.spawn(DAEMON, &self.line("containerd"));
    }

    /// Loads an OCI archive, at a path that `machine` sees, into its running containerd.
    pub fn import(self, machine: &Machine, archive: &Path) {
        let import = format!("ctr --namespace k8s.io images import {}", archive.display());
        machine.exec(&self.line(&import)).text();
    }
}

/// A container's own `/proc` would show the real kernel's boot id, so a hook lays the machine's over it.
fn base_spec(machine: &Machine, release: Release) -> String {
    let mut spec = machine.exec(&release.line("ctr oci spec")).ok();
    let id = "proc/sys/kernel/random/boot_id";
    let mount = ["mount", "--no-mtab", "--bind", &format!("/{id}"), id];
    spec["hooks"] = serde_json::json!({"createContainer": [{"path": "/bin/mount", "args": mount}]});
    spec.to_string()
}

/// Version 2 of the format suits every release.
fn config() -> String {
    format!(
        r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
disable_apparmor = true
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{BASE_SPEC}"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{}"
conf_dir = "{}"
"#,
        files::BIN_DIR,
        files::CONF_DIR,
    )
}
