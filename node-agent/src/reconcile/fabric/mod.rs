//! Fabrics: each carries the traffic for some remote networks to a gateway pod, in VXLAN.
//!
//! A node builds its own end, and the end inside each gateway pod that it hosts.

mod active;
mod decided;
mod drops;
mod end;
mod forward;
mod gaps;
mod gateway_end;
mod gateways;
mod health;
mod ids;
mod input;
mod intent;
mod monitors;
mod node_end;
mod ranges;
mod tunnel;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use berth_dataplane::STATE_DIR;
use berth_dataplane::store::Store;
use nix::poll::PollFd;

use self::active::Active;
pub use self::ids::Ids;
pub use self::input::{Gateway, Input, Member, Peer, Range};
use super::{Cause, Pass, Reconciler};
use crate::config::Mode;
use crate::state::StateFile;

pub(super) struct Fabrics {
    file: StateFile,
    /// `None` while no fabric is configured and nothing is left of one.
    active: Option<Active>,
    /// The mode in which the node was found to hold nothing.
    clean_in: Option<Mode>,
}

impl Fabrics {
    pub fn new() -> Self {
        Self {
            file: StateFile::new("fabrics.json"),
            active: None,
            clean_in: None,
        }
    }

    /// The file goes last, and the node's own end tells the same should the file be lost.
    /// A saved ruleset brings the FORWARD rules back after a reboot has taken both.
    fn has_leftovers(&self, mode: Mode) -> Result<bool> {
        Ok(self.file.path().exists()
            || (mode == Mode::Remove && forward::may_be_left())
            || !node_end::wanted("", &BTreeMap::new(), &[]).holds()?)
    }
}

impl Reconciler for Fabrics {
    fn name(&self) -> &'static str {
        "fabric"
    }

    fn causes(&self) -> &'static [Cause] {
        match self.active {
            Some(_) => &[Cause::Cluster, Cause::Facts],
            None => &[],
        }
    }

    fn folders(&self) -> Vec<PathBuf> {
        Vec::from_iter(
            self.active
                .as_ref()
                .map(|_| Store::at(STATE_DIR).records_folder()),
        )
    }

    fn descriptors(&self) -> Vec<PollFd<'_>> {
        self.active.iter().flat_map(Active::descriptors).collect()
    }

    fn drain(&mut self) -> bool {
        self.active.as_mut().is_some_and(Active::drain)
    }

    fn reconcile(&mut self, pass: &mut Pass<'_>) -> Result<()> {
        let fabrics = match pass.mode {
            Mode::Remove => &[],
            _ => pass.config.fabrics.as_slice(),
        };
        if fabrics.is_empty() && self.active.is_none() {
            if self.clean_in == Some(pass.mode) {
                return Ok(());
            }
            if !self.has_leftovers(pass.mode)? {
                self.clean_in = Some(pass.mode);
                return Ok(());
            }
        }
        self.clean_in = None;
        let active = match &mut self.active {
            Some(active) => active,
            none => none.insert(Active::new(self.file.read().unwrap_or_default())?),
        };
        let outcome = active.pass(fabrics, &self.file, pass);
        if fabrics.is_empty() && outcome.is_ok() && pass.report.findings.is_empty() {
            if pass.mode != Mode::Observe {
                self.file
                    .remove()
                    .context("cannot remove the fabrics' file")?;
            }
            (self.active, self.clean_in) = (None, Some(pass.mode));
        }
        outcome
    }
}
