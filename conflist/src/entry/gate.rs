//! The keys that say what ADD waits for.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::{self, Invalid};

const MAX_LINKS: usize = 64;
const MAX_WAIT_SECONDS: f64 = 3600.0;
const MAX_HOLD_SECONDS: f64 = 365.0 * 86_400.0;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gate {
    pub primary: Option<PrimaryName>,
    /// Links that must be up and addressed.
    pub wait_for: Vec<String>,
    /// Where flannel writes its lease, if not in the usual place.
    pub subnet_file: Option<PathBuf>,
    /// How long one ADD waits.
    pub wait: Duration,
    /// How long one outage holds pods; `None` is for ever.
    pub hold: Option<Duration>,
}

impl Default for Gate {
    fn default() -> Self {
        Self {
            primary: None,
            wait_for: Vec::new(),
            subnet_file: None,
            wait: Duration::from_secs(10),
            hold: Some(Duration::from_secs(180)),
        }
    }
}

impl Gate {
    pub(super) fn parse(entry: &Value) -> Result<Self, Invalid> {
        let default = Self::default();
        let wait = json::optional(entry, "waitSeconds", seconds(MAX_WAIT_SECONDS))?;
        let hold = json::optional(entry, "holdSeconds", seconds(MAX_HOLD_SECONDS))?;
        Ok(Self {
            primary: json::optional(entry, "primary", PrimaryName::parse)?.flatten(),
            wait_for: json::list(entry, "waitFor", MAX_LINKS, link_name)?,
            subnet_file: json::optional(entry, "subnetFile", json::parsed("a path"))?,
            wait: wait.unwrap_or(default.wait),
            hold: hold.or(default.hold).filter(|hold| !hold.is_zero()),
        })
    }
}

fn seconds(most: f64) -> impl Fn(&Value) -> Result<Duration, Invalid> {
    move |value| {
        (value.as_f64().filter(|seconds| *seconds <= most))
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .ok_or_else(|| Invalid::new(value, format!("want seconds from 0 to {most}")))
    }
}

fn link_name(value: &Value) -> Result<String, Invalid> {
    let name = json::text(value)?;
    if !super::is_link_name(name) {
        return Err(Invalid::new(value, super::LINK_NAME_RULE));
    }
    Ok(name.to_owned())
}

/// A primary CNI that berth knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PrimaryName {
    Flannel,
    Canal,
    Calico,
    Weave,
    Kindnet,
    Cilium,
}

impl PrimaryName {
    pub const ALL: [Self; 6] = [
        Self::Flannel,
        Self::Canal,
        Self::Calico,
        Self::Weave,
        Self::Kindnet,
        Self::Cilium,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Flannel => "flannel",
            Self::Canal => "canal",
            Self::Calico => "calico",
            Self::Weave => "weave",
            Self::Kindnet => "kindnet",
            Self::Cilium => "cilium",
        }
    }

    fn parse(value: &Value) -> Result<Option<Self>, Invalid> {
        let name = json::text(value)?;
        let is = |known: &str| known.eq_ignore_ascii_case(name);
        match Self::ALL.into_iter().find(|known| is(known.as_str())) {
            None if !is("") && !is("none") => {
                let known = Self::ALL.map(Self::as_str).join(", ");
                Err(Invalid::new(value, format!("want one of {known}, none")))
            }
            found => Ok(found),
        }
    }
}

impl fmt::Display for PrimaryName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
