//! The other programs that work on the config folder.
//!
//! - Multus writes `00-multus.conf` and takes the first other file as its delegate. The thin
//!   plugin embeds a copy of it; the thick one names its path.
//! - Istio appends its entry to the first file, and Linkerd to every file. Both watch the folder
//!   and add it again after a rewrite.
//! - Cilium when chained, and Istio with its own config, copy the first file and append to the copy.

use serde_json::Value;

use super::config::{Config, Network, kind, spelling};
use super::folder::{File, Folder};

/// The entry types, and binary names, of the programs that edit a primary's file.
pub const EDITORS: [&str; 2] = ["istio-cni", "linkerd-cni"];

pub const CILIUM_BACKUP: &str = ".cilium_bak";

/// What Multus's `--rename-conf-file` appends to its delegate's name.
const MULTUS_BACKUP: &str = ".old";

pub fn is_set_aside(name: &str) -> bool {
    name.ends_with(CILIUM_BACKUP) || name.ends_with(MULTUS_BACKUP)
}

pub fn is_multus(network: Network<'_>) -> bool {
    let first = network.kinds().next();
    matches!(first, Some("multus" | "multus-shim"))
}

/// The entry that a copying program appended. Such a copy bears the program's name.
pub fn copier_entry(copy: &Config) -> Option<&Value> {
    let last = copy.network().plugins().last()?;
    let program = kind(last).strip_suffix("-cni")?;
    copy.name.contains(program).then_some(last)
}

/// Multus's entry in its own file, and that entry's pointer.
fn multus_entry(config: &Value) -> Option<(&'static str, &Value)> {
    let network = Network(config);
    let pointer = if network.is_list() { "/plugins/0" } else { "" };
    let entry = network.plugins().first().filter(|_| is_multus(network))?;
    Some((pointer, entry))
}

pub fn embedded(config: &Value) -> Option<(String, Network<'_>)> {
    let (pointer, entry) = multus_entry(config)?;
    let delegate = entry.get("delegates")?.get(0)?;
    let pointer = format!("{pointer}/delegates/0");
    delegate.is_object().then_some((pointer, Network(delegate)))
}

/// Every network in a file, by pointer: the file itself, and the copy that Multus embeds.
pub fn networks(config: &Value) -> Vec<(String, Network<'_>)> {
    let mut networks = vec![(String::new(), Network(config))];
    networks.extend(embedded(config));
    networks
}

/// The path or name by which Multus refers to its delegate, and the pointer to that string.
pub fn reference(config: &Value) -> Option<(String, &str)> {
    let (pointer, entry) = multus_entry(config)?;
    let reference = crate::json::get(entry, "clusterNetwork")?.as_str()?;
    let key = spelling(entry.as_object()?, "clusterNetwork");
    (!reference.is_empty()).then(|| (format!("{pointer}/{key}"), reference))
}

/// Where Multus finds the pod network.
pub enum Delegate<'a> {
    Embedded {
        pointer: String,
        network: Network<'a>,
    },
    /// A file of this folder, which may not exist yet.
    File(&'a str),
    /// A NetworkAttachmentDefinition, or another folder.
    Elsewhere(&'a str),
}

impl<'a> Delegate<'a> {
    /// `None` unless `config` is Multus's.
    pub fn of(config: &'a Config, folder: &'a Folder) -> Option<Self> {
        multus_entry(&config.json)?;
        let Some((_, reference)) = reference(&config.json) else {
            let embedded = embedded(&config.json);
            return Some(embedded.map_or(Self::Elsewhere(""), |(pointer, network)| {
                Self::Embedded { pointer, network }
            }));
        };
        // The path is the one inside Multus's pod, so only its last part means anything here.
        let file = match reference.rsplit_once('/') {
            Some((_, name)) => Some(name).filter(|name| super::folder::is_config(name)),
            None => primary_file(folder, reference).map(|config| config.name.as_str()),
        };
        Some(file.map_or(Self::Elsewhere(reference), Self::File))
    }
}

/// The primary's own file for `network`, behind a program that wraps or copies it.
pub fn primary_file<'a>(folder: &'a Folder, network: &str) -> Option<&'a Config> {
    let mut configs = folder.others().filter_map(File::loaded);
    configs.find(|config| {
        config.network().name() == network && !is_multus(config.network()) && !is_istios_own(config)
    })
}

/// Istio rewrites this copy unless it has every entry of the primary's file.
pub fn is_istios_own(config: &Config) -> bool {
    copier_entry(config).is_some_and(|entry| kind(entry) == "istio-cni")
}
