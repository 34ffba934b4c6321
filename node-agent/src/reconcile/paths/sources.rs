//! `sources.json`: the proven sources, for programs on the node and for the next agent.

use std::net::IpAddr;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::state::StateFile;
use crate::status::Path;

#[derive(Default, Serialize, Deserialize)]
struct Sources {
    paths: Vec<Source>,
}

#[derive(Serialize, Deserialize)]
struct Source {
    target: String,
    destination: Option<IpAddr>,
    ready: bool,
    source: Option<IpAddr>,
    device: Option<String>,
}

pub struct SourcesFile(StateFile);

impl SourcesFile {
    pub fn new() -> Self {
        Self(StateFile::new("sources.json"))
    }

    /// What was proven earlier in this boot. None of it is ready until it is proven again.
    pub fn read(&self) -> Vec<Path> {
        let path = |source: Source| Path {
            target: source.target,
            destination: source.destination,
            source: source.source,
            device: source.device,
            ..Path::default()
        };
        let sources: Sources = self.0.read().unwrap_or_default();
        sources.paths.into_iter().map(path).collect()
    }

    pub fn write(&self, paths: &[Path]) -> anyhow::Result<()> {
        let source = |path: &Path| Source {
            target: path.target.clone(),
            destination: path.destination,
            ready: path.ready,
            source: path.source,
            device: path.device.clone(),
        };
        let paths = paths.iter().map(source).collect();
        let sources = Sources { paths };
        let write = || self.0.write(&sources);
        // No file is better than one that is no longer true, and its room may do for the new one.
        (write().or_else(|_| self.0.remove().and_then(|()| write())))
            .with_context(|| format!("cannot write {}", self.0.path().display()))
    }

    pub fn remove(&self) -> anyhow::Result<()> {
        (self.0.remove()).with_context(|| format!("cannot remove {}", self.0.path().display()))
    }
}
