//! What the API server last said, kept for an agent that restarts while the server is down.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::{fs, io};

use berth_dataplane::store::file;
use serde::{Deserialize, Serialize};

use crate::reconcile::fabric::Range;
use crate::state;

/// A volume that lasts as long as the agent's pod. The agent never creates it.
const FOLDER: &str = "/var/cache/berth";
const FILE: &str = "cluster.json";
const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub label: Label,
    /// By target.
    pub addresses: BTreeMap<String, Vec<IpAddr>>,
    /// The cluster's ranges, by the kind of object that holds them.
    #[serde(default)]
    pub ranges: BTreeMap<String, Vec<Range>>,
}

/// The Node's mode label.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Label {
    #[default]
    Unknown,
    Absent,
    Set(String),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    version: u32,
    boot_id: String,
    memory: Memory,
}

impl Memory {
    pub fn load() -> Self {
        let bytes = fs::read(Path::new(FOLDER).join(FILE)).unwrap_or_default();
        match serde_json::from_slice::<Stored>(&bytes) {
            Ok(stored) if stored.version != VERSION => Self::default(),
            Ok(stored) if stored.boot_id == state::boot_id() => stored.memory,
            // The label and the ranges outlive a reboot. Pods' addresses may not.
            Ok(stored) => Self {
                label: stored.memory.label,
                ranges: stored.memory.ranges,
                ..Self::default()
            },
            Err(_) => Self::default(),
        }
    }

    pub fn save(&self) -> io::Result<()> {
        if !Path::new(FOLDER).is_dir() {
            return Ok(());
        }
        let stored = Stored {
            version: VERSION,
            boot_id: state::boot_id(),
            memory: self.clone(),
        };
        let path = Path::new(FOLDER).join(FILE);
        let bytes = serde_json::to_vec(&stored)?;
        file::replace(&path, &path.with_extension("tmp"), file::PUBLIC, &bytes)
    }
}
