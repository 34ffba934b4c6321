//! What berth notes in an entry that it wrote. The notes tell its entries from an operator's, and
//! travel with every copy that another program makes, so that any of them can be undone.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::config::Network;

pub const VERSION: u32 = 1;
pub const DERIVED_FROM: &str = "derivedFrom";
pub const IN_PLACE: &str = "editedInPlace";

/// The note in the entry of a derived file.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DerivedFrom {
    pub version: u32,
    /// The source, by its path on the host.
    pub file: PathBuf,
    pub digest: String,
    /// The types of the entries that berth copied. Any other was added by another program.
    pub copied: Vec<String>,
    /// The agent's `hostPorts` setting, for the plugin's own sync.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub host_ports: bool,
    /// The portmap entry whose place berth took.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaced: Option<Value>,
}

impl DerivedFrom {
    pub fn of(network: Network<'_>) -> Option<Self> {
        Self::deserialize(network.berth()?.get(DERIVED_FROM)?).ok()
    }

    pub fn source(&self) -> &str {
        let name = self.file.file_name().and_then(|name| name.to_str());
        name.unwrap_or_default()
    }

    pub fn folder(&self) -> &Path {
        self.file.parent().unwrap_or(&self.file)
    }
}

/// The note in an entry that berth put into another program's file.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InPlace {
    pub version: u32,
    /// The portmap entry whose place berth took, byte for byte.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaced: Option<String>,
    /// The file's former extension, if berth made a list of a single plugin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listed_from: Option<String>,
}

impl InPlace {
    pub fn of(network: Network<'_>) -> Option<Self> {
        Self::deserialize(network.berth()?.get(IN_PLACE)?).ok()
    }
}

/// Whether the network has a berth entry that berth did not write.
pub fn names_berth_by_hand(network: Network<'_>) -> bool {
    network.berth().is_some()
        && DerivedFrom::of(network).is_none()
        && InPlace::of(network).is_none()
}

/// Identifies a config's content, whatever its white space.
pub fn digest(config: &Value) -> String {
    format!("sha256:{:x}", Sha256::digest(config.to_string()))
}
