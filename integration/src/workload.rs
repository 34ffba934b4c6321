//! What the lab's pods run, and what they report.

use std::time::Duration;

use anyhow::{Context, Result};
use berth_tests::{POD_PORT, files};
use serde::Deserialize;

use crate::machine::Machine;

/// Runs `lab-pod` by default, and holds busybox.
pub const IMAGE: &str = "lab.invalid/pod:1";
/// The folder of a machine that pods mount at [`REPORTS_MOUNT`].
pub const REPORTS: &str = "/run/reports";
pub const REPORTS_MOUNT: &str = "/reports";

/// A pod that answers on [`POD_PORT`] with its name, as the rig's hosts do.
#[derive(Clone, Debug)]
#[must_use]
pub struct Workload {
    pub name: String,
    pub host_port: Option<u16>,
    pub(crate) command: Vec<String>,
}

impl Workload {
    pub fn named(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            host_port: None,
            command: vec!["lab-pod".into()],
        }
    }

    /// Maps this TCP port of its node to [`POD_PORT`].
    pub fn host_port(mut self, port: u16) -> Self {
        self.host_port = Some(port);
        self
    }

    /// Makes it try once, as it starts, to connect to the pod at `address`.
    pub fn calling(mut self, address: &str) -> Self {
        self.command.push(format!("{address}:{POD_PORT}"));
        self
    }

    /// What it said when it started on `machine` in this boot.
    pub fn report(&self, machine: &Machine) -> Result<Report> {
        let text = files::read(machine.file(REPORTS).join(&self.name));
        serde_json::from_str(&text)
            .with_context(|| format!("{} has not started on {}", self.name, machine.name))
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Report {
    /// On the boot clock.
    pub started: Duration,
    /// How its call went, if it made one.
    pub reached: Option<bool>,
}
