//! Fuzz targets for the parsers that berth itself wrote.
//!
//! A target gives each input to a group of parsers, and panics where one breaks a promise. The
//! programs in `fuzz_targets/` run them under libFuzzer, and this library's tests replay the seeds.

pub mod agent;
pub mod chain;
pub mod plugin;
pub mod system;

#[cfg(test)]
mod replay;

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

/// Checks one parser against one input. `None` if it made nothing of it.
pub type Parser = fn(&[u8]) -> Option<()>;

pub fn run(parsers: &[Parser], input: &[u8]) {
    for parser in parsers {
        parser(input);
    }
}

/// In memory where possible: some writes are synced to disk.
fn scratch() -> TempDir {
    let folder = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new());
    folder.expect("a temporary folder")
}

/// What berth stores, it must read back the same.
fn assert_round_trip<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: &T) {
    let stored = serde_json::to_string(value).expect("writing it");
    let read: T = serde_json::from_str(&stored).expect("reading it back");
    assert_eq!(read, *value);
}
