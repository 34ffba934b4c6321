//! Flags and the config file, as validated settings.

mod fabric;
mod flags;
mod target;
pub mod yaml;

use std::collections::BTreeSet;

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, io};

use berth_conflist::entry::Route;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_saphyr::UserMessageFormatter;

pub use fabric::Fabric;
pub use flags::Flags;
pub use target::{Destination, PodSelector, Probe, Target};

const MAX_TARGETS: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Mode {
    #[default]
    Manage,
    /// Change nothing; report what `Manage` would do.
    Observe,
    /// Hand the node back, and verify that nothing is left.
    Remove,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    pub mode: Mode,
    /// `None` when the key is absent, which in Kubernetes means the cluster's DNS pods.
    #[serde(deserialize_with = "targets")]
    pub targets: Option<Vec<Target>>,
    #[serde(deserialize_with = "routes")]
    pub routes: Vec<Route>,
    #[serde(deserialize_with = "fabric::fabrics")]
    pub fabrics: Vec<Fabric>,
    /// Take hostPorts even where the primary's chain has no portmap.
    pub host_ports: bool,
    /// The key of the taint to remove from a ready Node; `None` for the default, empty for none.
    pub startup_taint: Option<String>,
    pub liqo: Liqo,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Liqo {
    pub enabled: bool,
    /// How the path to a gateway pod is proven.
    pub probe: Probe,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", file.display())]
    Unreadable { file: PathBuf, cause: io::Error },
    #[error("{}: {cause}", file.display())]
    Invalid { file: PathBuf, cause: String },
}

impl Config {
    /// The settings in `file`, or the defaults without one.
    pub fn load(file: Option<&Path>) -> Result<Self, Error> {
        file.map_or_else(
            || Ok(Self::default()),
            |file| Self::parse(file, &read(file)?),
        )
    }

    /// `file` only names the text's origin in an error.
    pub fn parse(file: &Path, text: &str) -> Result<Self, Error> {
        match yaml::strict::<Option<Self>>(text) {
            Ok(config) => Ok(config.unwrap_or_default()),
            Err(error) => Err(Error::Invalid {
                file: file.to_owned(),
                cause: error
                    .without_snippet()
                    .render_with_formatter(&UserMessageFormatter),
            }),
        }
    }
}

/// The text of a config file.
pub fn read(file: &Path) -> Result<String, Error> {
    berth_conflist::file::read_text(file).map_err(|cause| Error::Unreadable {
        file: file.to_owned(),
        cause,
    })
}

fn targets<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Vec<Target>>, D::Error> {
    let targets = Option::<Vec<Target>>::deserialize(input)?;
    let mut names = BTreeSet::new();
    for target in targets.iter().flatten() {
        if !names.insert(&target.name) {
            return Err(de::Error::custom(format!(
                "two targets are named {}",
                target.name
            )));
        }
        if names.len() > MAX_TARGETS {
            return Err(de::Error::custom(format!(
                "more than the limit of {MAX_TARGETS} targets"
            )));
        }
    }
    Ok(targets)
}

/// Takes only what the plugin would take, since these go into its entry.
fn routes<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Route>, D::Error> {
    let routes = Option::<Vec<Route>>::deserialize(input)?;
    Route::parse_list(&serde_json::json!({ "routes": routes })).map_err(de::Error::custom)
}

impl Mode {
    pub const ALL: [Self; 3] = [Self::Manage, Self::Observe, Self::Remove];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Manage => "manage",
            Self::Observe => "observe",
            Self::Remove => "remove",
        }
    }
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::ALL
            .into_iter()
            .find(|mode| text.trim().eq_ignore_ascii_case(mode.as_str()))
            .ok_or_else(|| format!("mode {text:?} is not manage, observe or remove"))
    }
}

impl TryFrom<String> for Mode {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests;
