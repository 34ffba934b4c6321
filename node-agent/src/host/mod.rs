//! What the agent finds out about its host.

pub mod cidrs;
pub mod containerd;
pub mod folders;
pub mod kernel;
pub mod processes;
pub mod root;
pub mod sockets;
pub mod tool;

use std::fs;
use std::path::{Path, PathBuf};

/// The files of a drop-in folder, in the order in which they apply; none if it cannot be read.
pub fn files_in(folder: impl AsRef<Path>, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let mut paths: Vec<_> = paths
        .filter(|path| path.extension().is_some_and(|found| found == extension))
        .collect();
    paths.sort();
    paths
}
