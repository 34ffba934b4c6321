//! The agent's own files in the state folder. They last for one boot.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use berth_dataplane::STATE_DIR;
use berth_dataplane::store::file;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored<T> {
    version: u32,
    boot_id: String,
    #[serde(flatten)]
    content: T,
}

/// The kernel's id of this boot; empty where `/proc` hides it.
pub fn boot_id() -> String {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    id.unwrap_or_default().trim().to_owned()
}

/// A JSON file that carries a version and the boot id.
pub struct StateFile {
    path: PathBuf,
    boot_id: String,
}

impl StateFile {
    pub fn new(name: &str) -> Self {
        Self {
            path: Path::new(STATE_DIR).join(name),
            boot_id: boot_id(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The content, unless it is missing, damaged, or from another boot or version.
    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        let stored: Stored<T> = serde_json::from_slice(&file::read(&self.path).ok()??).ok()?;
        (stored.version == VERSION && stored.boot_id == self.boot_id).then_some(stored.content)
    }

    /// Replaces the file atomically, if it differs.
    pub fn write(&self, content: &impl Serialize) -> io::Result<()> {
        let text = serde_json::to_string_pretty(&Stored {
            version: VERSION,
            boot_id: self.boot_id.clone(),
            content,
        })? + "\n";
        if file::read(&self.path).is_ok_and(|current| current.as_deref() == Some(text.as_bytes())) {
            return Ok(());
        }
        file::replace(&self.path, &self.draft(), file::PUBLIC, text.as_bytes())
    }

    pub fn remove(&self) -> io::Result<()> {
        file::remove(&self.draft())?;
        file::remove(&self.path)
    }

    /// One fixed name suffices, since the instance lock allows one writer.
    fn draft(&self) -> PathBuf {
        self.path.with_extension("tmp")
    }
}
