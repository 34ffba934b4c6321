//! Real containerd on a machine, driven through CRI as kubelet drives it.

mod grpc;
mod messages;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berth_tests::isolate::{PATH, TOOLS};
use berth_tests::{POD_PORT, eventually_within, files};
use prost::Message;

use self::messages as cri;
use crate::SLOW;
use crate::image::{ARCHIVE, PAUSE};
use crate::machine::Machine;
use crate::machine::root::uuid;
use crate::primary::{SCRIPTS, install_script};
use crate::workload::{IMAGE, REPORTS, REPORTS_MOUNT, Workload};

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

    /// Loads an OCI archive, at a path that `machine` sees, into its running containerd.
    pub fn import(self, machine: &Machine, archive: &Path) {
        let import = format!("ctr --namespace k8s.io images import {}", archive.display());
        machine.exec(&self.line(&import)).text();
    }
}

/// A connection to the containerd of one boot.
#[derive(Clone)]
pub struct Containerd {
    socket: PathBuf,
}

impl Containerd {
    /// Starts it, and waits until it has the lab's images.
    pub fn start(machine: &Machine, release: Release) -> Self {
        files::write(machine.file(CONFIG), config());
        let controllers = machine.file("/sys/fs/cgroup/cgroup.controllers");
        if controllers.exists()
            && !files::read(controllers)
                .split_whitespace()
                .any(|name| name == "cpu")
        {
            install_script(machine, RUNC_WITHOUT_CPU, &format!("{SCRIPTS}/runc"));
        }
        files::write(machine.file(BASE_SPEC), base_spec(machine, release));
        files::write(machine.file(REPORTS).join(".keep"), "");
        machine.spawn(DAEMON, &release.line("containerd"));
        let runtime = Self {
            socket: machine.file("/run/containerd/containerd.sock"),
        };
        if !eventually_within(SLOW, || runtime.has_images()) {
            release.import(machine, &ARCHIVE);
            eventually_within(SLOW, || {
                runtime.has_images()?.then_some(()).context("no images")
            });
        }
        runtime
    }

    fn has_images(&self) -> Result<bool> {
        for name in [IMAGE, PAUSE] {
            let request = cri::ImageStatus {
                image: cri::Name { name: name.into() },
            };
            let status: cri::ImageStatusResponse =
                grpc::call(&self.socket, "ImageService/ImageStatus", &request)?;
            if status.image.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Makes a sandbox, which runs the CNI chain, and starts the workload in it. One try.
    pub fn run(&self, workload: &Workload) -> Result<CriPod> {
        let config = sandbox_config(workload)?;
        let sandbox = self.make_sandbox(config.clone())?;
        let request = cri::CreateContainer {
            sandbox: sandbox.id.clone(),
            config: container_config(workload),
            sandbox_config: config,
        };
        let container: cri::Id = self.call("CreateContainer", &request)?;
        self.call::<cri::Empty>("StartContainer", &container)?;
        let status: cri::SandboxStatusResponse = self.call("PodSandboxStatus", &sandbox)?;
        Ok(CriPod {
            address: status.status.network.ip,
            runtime: self.clone(),
            sandbox,
            container,
        })
    }

    /// Makes only the sandbox, and returns its id.
    pub fn run_sandbox(&self, workload: &Workload) -> Result<String> {
        Ok(self.make_sandbox(sandbox_config(workload)?)?.id)
    }

    fn make_sandbox(&self, config: cri::SandboxConfig) -> Result<cri::Id> {
        self.call("RunPodSandbox", &cri::RunPodSandbox { config })
    }

    /// Retries [`Containerd::run`], as kubelet does, while containerd has yet to load the chain or
    /// a plugin refuses.
    #[track_caller]
    pub fn run_patiently(&self, workload: &Workload) -> CriPod {
        eventually_within(SLOW, || self.run(workload))
    }

    /// Stops a sandbox, which runs the chain's DEL, and removes it.
    pub fn remove(&self, id: &str) -> Result<()> {
        for method in ["StopPodSandbox", "RemovePodSandbox"] {
            self.call::<cri::Empty>(method, &cri::Id { id: id.to_owned() })?;
        }
        Ok(())
    }

    fn call<R: Message + Default>(&self, method: &str, request: &impl Message) -> Result<R> {
        grpc::call(&self.socket, &format!("RuntimeService/{method}"), request)
    }
}

/// A pod that [`Containerd::run`] started.
pub struct CriPod {
    pub address: String,
    runtime: Containerd,
    sandbox: cri::Id,
    container: cri::Id,
}

impl CriPod {
    /// The container id that CNI plugins know it by.
    pub fn id(&self) -> &str {
        &self.sandbox.id
    }

    /// Runs a command line in its container, and returns what that printed.
    pub fn exec(&self, line: &str) -> Result<String> {
        let request = cri::ExecSync {
            container: self.container.id.clone(),
            command: line.split_whitespace().map(String::from).collect(),
        };
        let outcome: cri::ExecSyncResponse = self.runtime.call("ExecSync", &request)?;
        ensure!(outcome.exit_code == 0, "`{line}`: {}", outcome.stderr);
        Ok(outcome.stdout)
    }
}

fn sandbox_config(workload: &Workload) -> Result<cri::SandboxConfig> {
    let mapping = |port: u16| cri::PortMapping {
        container_port: POD_PORT.into(),
        host_port: port.into(),
    };
    Ok(cri::SandboxConfig {
        metadata: cri::SandboxMetadata {
            name: workload.name.clone(),
            uid: uuid()?.trim().to_owned(),
            namespace: "default".into(),
        },
        hostname: workload.name.clone(),
        port_mappings: workload.host_port.map(mapping).into_iter().collect(),
        linux: cri::Empty {},
    })
}

fn container_config(workload: &Workload) -> cri::ContainerConfig {
    cri::ContainerConfig {
        metadata: cri::Name {
            name: workload.name.clone(),
        },
        image: cri::Name { name: IMAGE.into() },
        command: workload.command.clone(),
        mounts: vec![cri::Mount {
            container_path: REPORTS_MOUNT.into(),
            host_path: REPORTS.into(),
        }],
        linux: cri::Empty {},
    }
}

/// Version 2 of the format suits every release.
/// A container's own `/proc` would show the real kernel's boot id, so a hook lays the machine's over it.
fn base_spec(machine: &Machine, release: Release) -> String {
    let mut spec = machine.exec(&release.line("ctr oci spec")).ok();
    let id = "proc/sys/kernel/random/boot_id";
    let mount = ["mount", "--no-mtab", "--bind", &format!("/{id}"), id];
    spec["hooks"] = serde_json::json!({"createContainer": [{"path": "/bin/mount", "args": mount}]});
    spec.to_string()
}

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
