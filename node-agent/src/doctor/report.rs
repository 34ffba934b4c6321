//! What `doctor` prints.

use std::cmp::Reverse;
use std::fmt;
use std::path::PathBuf;

use anstyle::{AnsiColor, Style};
use berth_dataplane::finding::{Finding, Severity};
use serde::Serialize;

use super::checks::{self, Case, Gap};
use super::snapshot::Snapshot;
use crate::host::cidrs::Cidrs;
use crate::output::{count, paint, printable};

/// Lines of one finding's evidence that a terminal gets. JSON has them all.
const EVIDENCE_LINES: usize = 12;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// No warning, no error, and nothing on the node that could not be read.
    pub healthy: bool,
    pub primary: Option<String>,
    pub config: Option<PathBuf>,
    pub cidrs: Cidrs,
    /// The most severe first.
    pub findings: Vec<Finding>,
    /// The checks that ran in full and found nothing.
    pub passed: Vec<&'static str>,
    pub not_checked: Vec<NotChecked>,
}

#[derive(Debug, Serialize)]
pub struct NotChecked {
    pub check: &'static str,
    #[serde(flatten)]
    pub gap: Gap,
}

impl Report {
    pub fn of(snapshot: &Snapshot) -> Self {
        let case = Case::new(snapshot);
        let (mut findings, mut passed, mut not_checked) = (Vec::new(), Vec::new(), Vec::new());
        for check in checks::ALL {
            let outcome = check.run(&case);
            if outcome.findings.is_empty() && outcome.gaps.is_empty() {
                passed.push(check.name);
            }
            findings.extend(outcome.findings);
            not_checked.extend(outcome.gaps.into_iter().map(|gap| NotChecked {
                check: check.name,
                gap,
            }));
        }
        findings.sort_by_key(|finding| Reverse(finding.severity));
        Self {
            healthy: findings
                .iter()
                .all(|finding| finding.severity == Severity::Info)
                && !not_checked.iter().any(|each| each.gap.unreadable),
            primary: case.live.map(checks::name_of),
            config: case
                .live
                .map(|config| snapshot.node.folders.conf.join(&config.file)),
            cidrs: snapshot.node.cidrs.clone(),
            findings,
            passed,
            not_checked,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let config = self
            .config
            .iter()
            .map(|path| format!(", from {}", path.display()))
            .collect::<String>();
        writeln!(
            f,
            "Primary   {}",
            printable(&format!(
                "{}{config}",
                self.primary.as_deref().unwrap_or("none")
            ))
        )?;
        writeln!(f, "{}", self.cidrs)?;
        for finding in &self.findings {
            write_finding(f, finding)?;
        }
        if !self.not_checked.is_empty() {
            writeln!(f, "{}", paint(Style::new().bold(), "Not checked"))?;
            let width = self
                .not_checked
                .iter()
                .map(|each| each.check.len())
                .max()
                .unwrap_or(0);
            for each in &self.not_checked {
                writeln!(
                    f,
                    "  {:width$}  {}",
                    each.check,
                    printable(&each.gap.reason)
                )?;
            }
            writeln!(f)?;
        }
        let of = |severity, noun| {
            count(
                self.findings
                    .iter()
                    .filter(|finding| finding.severity == severity)
                    .count(),
                noun,
            )
        };
        let found = match self.findings.is_empty() {
            true => "No findings".to_owned(),
            false => [
                of(Severity::Error, "error"),
                of(Severity::Warning, "warning"),
                of(Severity::Info, "note"),
            ]
            .join(", "),
        };
        writeln!(
            f,
            "{found}. {} of {} checks passed.",
            self.passed.len(),
            checks::ALL.len()
        )
    }
}

pub fn write_finding(f: &mut fmt::Formatter<'_>, finding: &Finding) -> fmt::Result {
    let (colour, label) = match finding.severity {
        Severity::Error => (AnsiColor::Red, "ERROR  "),
        Severity::Warning => (AnsiColor::Yellow, "WARNING"),
        Severity::Info => (AnsiColor::Cyan, "INFO   "),
    };
    let (label, code) = (
        paint(colour.on_default().bold(), label),
        paint(Style::new().bold(), &finding.code),
    );
    writeln!(f, "{label}   {code}: {}", printable(&finding.object))?;
    for line in finding.evidence.lines().take(EVIDENCE_LINES) {
        writeln!(f, "          {}", printable(line))?;
    }
    if let more @ 1.. = finding.evidence.lines().skip(EVIDENCE_LINES).count() {
        writeln!(f, "          and {more} more (--output json has them)")?;
    }
    for (number, line) in finding.remedy.lines().enumerate() {
        let label = paint(
            AnsiColor::Green.on_default(),
            if number == 0 { "remedy" } else { "      " },
        );
        writeln!(f, "  {label}  {}", printable(line))?;
    }
    writeln!(f)
}
