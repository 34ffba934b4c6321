//! Every config of the folder, for those who judge it rather than change it.

use serde_json::Value;

use super::config::{Defect, kind};
use super::folder::{File, Folder};
use super::mark::{self, DerivedFrom};
use super::wrappers;
use crate::entry::PrimaryName;

/// One file. A broken one has only its name and its defect.
#[derive(Clone, Debug, Default)]
pub struct Overview {
    pub file: String,
    pub defect: Option<Defect>,
    pub network: String,
    /// For Multus, that of the delegate that it embeds.
    pub primary: Option<PrimaryName>,
    pub plugins: Vec<Value>,
    /// It adds nothing of its own to a pod: it is loopback, Multus's, or a copy of another file.
    pub auxiliary: bool,
    /// For berth's copy: its source, and whether that is still as it was copied.
    pub derived_from: Option<(String, bool)>,
}

impl Overview {
    /// The `type` of each entry.
    pub fn kinds(&self) -> impl Iterator<Item = &str> {
        self.plugins.iter().map(kind)
    }
}

impl Folder {
    /// The files in the order in which runtimes consider them.
    pub fn overview(&self) -> Vec<Overview> {
        self.files
            .iter()
            .map(|file| self.overview_of(file))
            .collect()
    }

    fn overview_of(&self, file: &File) -> Overview {
        let named = Overview {
            file: file.name.clone(),
            defect: file.config.clone().err(),
            ..Overview::default()
        };
        let Some(config) = file.loaded() else {
            return named;
        };
        let network = config.network();
        let derived_from = DerivedFrom::of(network).map(|note| {
            let source = self.file(note.source()).and_then(File::loaded);
            let current = source.is_some_and(|source| mark::digest(&source.json) == note.digest);
            (note.source().to_owned(), current)
        });
        let wraps = wrappers::is_multus(network) || wrappers::is_istios_own(config);
        Overview {
            network: network.name().to_owned(),
            primary: self.primary_of(
                config,
                wrappers::embedded(&config.json).map_or(network, |(_, inner)| inner),
            ),
            plugins: network.plugins().to_vec(),
            auxiliary: wraps || network.is_loopback() || derived_from.is_some(),
            derived_from,
            ..named
        }
    }
}
