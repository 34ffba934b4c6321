//! Following the config file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_dataplane::finding::{Finding, Severity};

use crate::config::{self, Config};

/// For a change that raises no event, as on a network file system.
pub const RESYNC: Duration = Duration::from_secs(10);

pub struct ConfigFile {
    path: PathBuf,
    /// The text last parsed, good or bad.
    text: Option<String>,
    /// Why the file's present content is not in force.
    pub refusal: Option<Finding>,
}

impl ConfigFile {
    pub fn open(path: &Path) -> Result<(Self, Config), config::Error> {
        let text = config::read(path)?;
        let config = Config::parse(path, &text)?;
        let file = Self {
            path: path.to_owned(),
            text: Some(text),
            refusal: None,
        };
        Ok((file, config))
    }

    /// The file's folder, where a ConfigMap swaps its symlink, and that of the symlink's target.
    pub fn folders(&self) -> Vec<PathBuf> {
        [std::path::absolute(&self.path), self.path.canonicalize()]
            .iter()
            .flatten()
            .filter_map(|path| path.parent().map(Path::to_owned))
            .collect()
    }

    /// The file's config, if its text is new and good.
    pub fn reload(&mut self) -> Option<Config> {
        let read = config::read(&self.path);
        if read.as_ref().ok() == self.text.as_ref() && read.is_ok() {
            return None;
        }
        self.text = read.as_ref().ok().cloned();
        let parsed = read.and_then(|text| match text.as_str() {
            // A write in place starts so. Taking it for the defaults would switch to manage mode.
            "" => Err(config::Error::Invalid {
                file: self.path.clone(),
                cause: "the file is empty; write {} for the defaults".to_owned(),
            }),
            text => Config::parse(&self.path, text),
        });
        self.refusal = parsed.as_ref().err().map(|error| {
            Finding::new(
                "config-refused",
                Severity::Warning,
                "config",
                error.to_string(),
                "correct the file; until then the last good config stays in force",
            )
        });
        parsed.ok()
    }
}
