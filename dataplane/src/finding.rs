//! The one shape in which berth reports that something is wrong.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How much a finding matters, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Worth knowing; nothing is broken.
    Info,
    /// Something will break, or works only in part.
    Warning,
    /// Traffic or pod starts fail now.
    Error,
}

/// One cause, with the object that it concerns.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Finding {
    /// Stable and kebab-case, for alerts and scripts.
    pub code: String,
    pub severity: Severity,
    /// The pod, link, port or file, such as `pod default/web`.
    pub object: String,
    /// What was observed.
    pub evidence: String,
    /// What an operator can do about it, as a command where there is one.
    pub remedy: String,
}

impl Finding {
    pub fn new(
        code: &'static str,
        severity: Severity,
        object: impl Into<String>,
        evidence: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            code: code.to_owned(),
            severity,
            object: object.into(),
            evidence: evidence.into(),
            remedy: remedy.into(),
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.object, self.evidence)
    }
}
