//! A snapshot of the config folder.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::config::{Config, Defect, stem};
use super::mark::{self, DerivedFrom};
use super::sync::Error;
use super::{BERTH, DERIVED, TEMPORARY, wrappers};
use crate::file;

const MAX_CONFIGS: usize = 256;

/// A config file, loadable or not.
#[derive(Clone, Debug)]
pub struct File {
    pub name: String,
    /// `None` if it could not be read.
    pub text: Option<String>,
    pub config: Result<Config, Defect>,
    pub is_symlink: bool,
}

impl File {
    /// Reads `name`, as if it had the extension of `loaded_as`. `None` if it has gone.
    fn read(folder: &Path, name: &str, loaded_as: &str) -> Option<Self> {
        let path = folder.join(name);
        let text = match file::read_text(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            read => read.map_err(|error| Defect::Unreadable(error.to_string())),
        };
        let config = text
            .as_ref()
            .map_err(Defect::clone)
            .and_then(|text| Config::parse(loaded_as, text));
        Some(Self {
            name: name.to_owned(),
            text: text.ok(),
            config: config.map(|config| Config {
                name: name.to_owned(),
                ..config
            }),
            is_symlink: path.is_symlink(),
        })
    }

    pub fn loaded(&self) -> Option<&Config> {
        self.config.as_ref().ok()
    }

    /// Whether the file is berth's own, rather than an operator's of the same name.
    pub fn is_ours(&self) -> bool {
        let by_hand = |config: &Config| mark::names_berth_by_hand(config.network());
        self.name == DERIVED && !self.loaded().is_some_and(by_hand)
    }

    /// Whether another program made the file from berth's.
    pub fn is_copy_of_ours(&self) -> bool {
        let derived = |config: &Config| DerivedFrom::of(config.network()).is_some();
        self.name != DERIVED && self.loaded().is_some_and(derived)
    }
}

/// What the config folder held at one moment.
#[derive(Clone, Debug, Default)]
pub struct Folder {
    /// In the order in which runtimes consider them.
    pub(super) files: Vec<File>,
    /// Configs that Cilium or Multus renamed out of the way, and berth's unfinished write.
    pub(super) set_aside: Vec<File>,
    /// `<network>/<file>.conf` entries that name berth. libcni 1.3 appends them to that network.
    pub(super) drop_ins: Vec<(String, Config)>,
    /// How long ago a name in the folder last came or went.
    pub(super) quiet_for: Duration,
}

impl Folder {
    /// A folder that does not exist is empty.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let failed = |error| Error::io("read", path, error);
        let mut folder = Self::default();
        for name in names(path).map_err(failed)? {
            if is_config(&name) {
                folder.files.extend(File::read(path, &name, &name));
            } else if name == TEMPORARY || wrappers::is_set_aside(&name) {
                folder
                    .set_aside
                    .extend(File::read(path, &name, stem(&name)));
            }
            if folder.files.len() + folder.set_aside.len() > MAX_CONFIGS {
                let excess = format!("it holds more than the limit of {MAX_CONFIGS} configs");
                return Err(failed(io::Error::other(excess)));
            }
        }
        let lists = folder.configs().filter(|config| config.network().is_list());
        folder.drop_ins = lists.filter_map(|list| drop_in(path, list)).collect();
        // Read last, so that a deletion during the listing counts as recent.
        folder.quiet_for = quiet_for(path);
        Ok(folder)
    }

    pub(super) fn configs(&self) -> impl Iterator<Item = &Config> {
        self.files.iter().filter_map(File::loaded)
    }

    pub(super) fn file(&self, name: &str) -> Option<&File> {
        let mut all = self.files.iter().chain(&self.set_aside);
        all.find(|file| file.name == name)
    }

    /// berth's own file, if it is there and loadable.
    pub(super) fn ours(&self) -> Option<&Config> {
        self.file(DERIVED).filter(|file| file.is_ours())?.loaded()
    }

    /// The files that a runtime would consider if berth had never been here.
    pub(super) fn others(&self) -> impl Iterator<Item = &File> {
        let other = |file: &&File| !file.is_ours() && !file.is_copy_of_ours();
        self.files.iter().filter(other)
    }

    pub(super) fn drop_in(&self, network: &str) -> Option<&Config> {
        let found = self.drop_ins.iter().find(|(name, _)| name == network);
        found.map(|(_, config)| config)
    }

    /// Whether Cilium, in its exclusive mode, has renamed berth's file.
    pub fn evicted_by_cilium(&self) -> bool {
        let renamed = [DERIVED, wrappers::CILIUM_BACKUP].concat();
        self.file(&renamed).is_some() && self.file(DERIVED).is_none()
    }

    /// Whether Multus, Istio or Linkerd shows in the folder.
    pub fn has_wrapper(&self) -> bool {
        self.configs().map(Config::network).any(|network| {
            wrappers::is_multus(network) || wrappers::EDITORS.iter().any(|kind| network.has(kind))
        })
    }

    /// The files that name berth, and that a runtime or Multus could load now or once mended.
    pub fn naming_berth(&self) -> Vec<&str> {
        let names_berth = |file: &&File| match &file.config {
            Ok(config) => {
                (wrappers::networks(&config.json).iter()).any(|(_, network)| network.has(BERTH))
            }
            Err(_) => (file.text.as_ref()).is_some_and(|text| text.contains(&format!("{BERTH:?}"))),
        };
        let files = self
            .files
            .iter()
            .filter(names_berth)
            .map(|file| &*file.name);
        files
            .chain(self.drop_ins.iter().map(|(_, config)| &*config.name))
            .collect()
    }
}

pub fn is_config(name: &str) -> bool {
    [".conf", ".conflist", ".json"]
        .iter()
        .any(|extension| name.ends_with(extension))
}

/// The sorted names of everything in `folder` but its subfolders.
pub fn names(folder: &Path) -> io::Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut names = Vec::new();
    for entry in entries {
        let entry = entry?;
        if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            names.extend(entry.file_name().into_string());
        }
    }
    names.sort();
    Ok(names)
}

fn drop_in(folder: &Path, list: &Config) -> Option<(String, Config)> {
    let network = list.network().name();
    let inlined_only = list.json.get("loadOnlyInlinedPlugins") == Some(&true.into());
    if inlined_only || network.contains('/') || network.starts_with('.') {
        return None;
    }
    let names = names(&folder.join(network)).ok()?;
    let entries = names.iter().filter(|name| name.ends_with(".conf"));
    entries.take(MAX_CONFIGS).find_map(|name| {
        let name = format!("{network}/{name}");
        let text = file::read_text(&folder.join(&name)).ok()?;
        let json = serde_json::from_str(&text).ok()?;
        let config = Config { name, text, json };
        let is_berth = config.network().has(BERTH);
        is_berth.then(|| (network.to_owned(), config))
    })
}

/// A clock that was set back makes the last change look far away, never close for good.
fn quiet_for(folder: &Path) -> Duration {
    match fs::metadata(folder).and_then(|folder| folder.modified()) {
        Ok(changed) => SystemTime::now()
            .duration_since(changed)
            .unwrap_or_else(|ahead| ahead.duration()),
        Err(_) => Duration::MAX,
    }
}
