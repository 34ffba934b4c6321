//! Which chain a runtime would run, and whose it is.

use std::path::Path;

use serde_json::Value;

use super::config::{Config, Network, flannels_subnet_file, kind, subnet_file, takes_ports};
use super::folder::Folder;
use super::mark::{self, DerivedFrom, InPlace};
use super::wrappers::{self, Delegate};
use super::{BERTH, PORTMAP};
use crate::entry::PrimaryName;

/// The chain that the next pod would get.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Active {
    /// The name of the file that holds it.
    pub file: String,
    /// The name of the primary's own file, which that may be a copy of.
    pub source: String,
    pub network: String,
    pub version: String,
    /// `None` for a primary that berth does not know.
    pub primary: Option<PrimaryName>,
    pub plugins: Vec<Value>,
}

impl Active {
    pub fn berth(&self) -> Option<&Value> {
        self.plugins.iter().find(|entry| kind(entry) == BERTH)
    }

    pub fn portmap(&self) -> Option<&Value> {
        self.plugins.iter().find(|entry| kind(entry) == PORTMAP)
    }

    /// Where flannel writes its lease, if berth's entry or flannel's names a place.
    pub fn subnet_file(&self) -> Option<&Path> {
        let named = self.berth().and_then(subnet_file);
        named
            .or_else(|| flannels_subnet_file(&self.plugins))
            .map(Path::new)
    }

    /// Whether berth, rather than portmap or nobody, is given the pods' hostPorts.
    pub fn berth_maps_ports(&self) -> bool {
        self.berth().is_some_and(takes_ports)
    }

    /// Whether taking berth out would put a portmap entry back.
    pub fn berth_replaces_portmap(&self) -> bool {
        self.berth().map(Network).is_some_and(|entry| {
            DerivedFrom::of(entry).is_some_and(|note| note.replaced.is_some())
                || InPlace::of(entry).is_some_and(|note| note.replaced.is_some())
        })
    }

    /// Whether berth's entry is an operator's, which berth neither changes nor removes.
    pub fn names_berth_by_hand(&self) -> bool {
        let by_hand = |entry| mark::names_berth_by_hand(Network(entry));
        self.berth().is_some_and(by_hand)
    }
}

impl Folder {
    /// The first file's chain or, if that is Multus's, its delegate's. `None` while there is no
    /// primary or that file is broken.
    pub fn active(&self) -> Option<Active> {
        let first = self.files.first()?.loaded()?;
        let (config, network) = match Delegate::of(first, self) {
            None | Some(Delegate::Elsewhere(_)) => (first, first.network()),
            Some(Delegate::Embedded { network, .. }) => (first, network),
            Some(Delegate::File(name)) => {
                let config = self.file(name)?.loaded()?;
                (config, config.network())
            }
        };
        let drop_in = self.drop_in(network.name()).map(|config| &config.json);
        (!network.is_loopback()).then(|| Active {
            file: config.name.clone(),
            source: self.source_of(config, network),
            network: network.name().to_owned(),
            version: network.version().to_owned(),
            primary: self.primary_of(config, network),
            plugins: network.plugins().iter().chain(drop_in).cloned().collect(),
        })
    }

    /// Recognises the primary of a network in `config`.
    pub(super) fn primary_of(&self, config: &Config, network: Network<'_>) -> Option<PrimaryName> {
        primary(&self.source_of(config, network), network)
    }

    fn source_of(&self, config: &Config, network: Network<'_>) -> String {
        let wraps = wrappers::is_multus(config.network()) || wrappers::is_istios_own(config);
        match (
            DerivedFrom::of(network),
            wrappers::primary_file(self, network.name()),
        ) {
            (Some(note), _) => note.source().to_owned(),
            (None, Some(original)) if wraps => original.name.clone(),
            (None, _) => config.name.clone(),
        }
    }
}

fn primary(file: &str, network: Network<'_>) -> Option<PrimaryName> {
    let named = |word| file.contains(word) || network.name().contains(word);
    Some(match network.kinds().next()? {
        "flannel" => PrimaryName::Flannel,
        // Canal's entry is also what plain Calico writes with host-local addresses, and that node
        // would wait in vain for flannel. Only the name tells them apart.
        "calico" if named("canal") => PrimaryName::Canal,
        "calico" => PrimaryName::Calico,
        "weave-net" => PrimaryName::Weave,
        "cilium-cni" => PrimaryName::Cilium,
        "cni-kindnet" => PrimaryName::Kindnet,
        "ptp" | "bridge" if named("kindnet") => PrimaryName::Kindnet,
        _ => return None,
    })
}
