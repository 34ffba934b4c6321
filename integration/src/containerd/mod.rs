//! Real containerd on a machine, driven through CRI as kubelet drives it.

mod daemon;
mod grpc;
mod messages;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use berth_tests::{POD_PORT, eventually_within};
use prost::Message;

pub use self::daemon::{DAEMON, Release};
use self::messages as cri;
use crate::SLOW;
use crate::image::{ARCHIVE, PAUSE};
use crate::machine::Machine;
use crate::machine::root::uuid;

use crate::workload::{IMAGE, REPORTS, REPORTS_MOUNT, Workload};

/// A connection to the containerd of one boot.
#[derive(Clone)]
pub struct Containerd {
    socket: PathBuf,
}

impl Containerd {
    /// Starts it, and waits until it has the lab's images.
    pub fn start(machine: &Machine, release: Release) -> Self {
        release.start(machine);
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
