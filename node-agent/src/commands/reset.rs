//! `reset`: list what an old CNI left, and with `--yes` remove it.

use std::collections::HashSet;
use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

use anstyle::AnsiColor;
use anyhow::bail;
use serde::Serialize;

use crate::config::Flags;
use crate::host::cidrs::{CidrFlags, Cidrs};
use crate::host::root;
use crate::leftovers::{self, Backup, CILIUM_CLEANUP, Cni, Leftovers, Observed};
use crate::output::{count, exit_code, paint, printable, table};

#[derive(clap::Args)]
pub struct Args {
    /// The CNI that this node no longer uses
    #[arg(long, value_name = "NAME", ignore_case = true)]
    cni: Cni,

    /// Remove what is found; without this, only list it
    #[arg(long)]
    yes: bool,

    #[command(flatten)]
    cidrs: CidrFlags,
}

#[derive(Serialize)]
struct Report {
    cni: Cni,
    /// Nothing of the CNI's is on the node now, and no route waits for `--pod-cidr` to settle it.
    clean: bool,
    cidrs: Cidrs,
    removed: Vec<Entry>,
    remaining: Vec<Entry>,
    /// What might be the CNI's too, and why it is left alone.
    spared: Vec<String>,
    /// Why nothing is, or would be, removed.
    refusals: Vec<String>,
    failure: Option<String>,
    backup: Option<PathBuf>,
    #[serde(skip)]
    tried: bool,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
struct Entry {
    kind: &'static str,
    item: String,
}

pub fn run(args: &Args, flags: &Flags) -> anyhow::Result<ExitCode> {
    if args.cni == Cni::Cilium {
        bail!("Cilium leaves BPF programs that only it can remove: {CILIUM_CLEANUP}");
    }
    let flags = root::enter(flags)?;
    let (found, mut report) = look(args, &flags, None)?;
    if args.yes && report.refusals.is_empty() && !found.items.is_empty() {
        let backup = Backup::new(args.cni);
        let failure = leftovers::remove(&found.items, &backup).err();
        let mut removed = report.remaining;
        // The file that gave a range may be in the backup by now.
        report = look(args, &flags, Some(report.cidrs))?.1;
        let remaining: HashSet<_> = report.remaining.iter().collect();
        removed.retain(|entry| !remaining.contains(entry));
        report.removed = removed;
        report.clean &= !found.undecided;
        report.spared = found.spared;
        report.failure = failure.map(|error| format!("{error:#}"));
        report.backup = backup.folder.exists().then_some(backup.folder);
        report.tried = true;
    }
    flags.output.print(&report)?;
    Ok(exit_code(report.clean))
}

fn look(args: &Args, flags: &Flags, cidrs: Option<Cidrs>) -> anyhow::Result<(Leftovers, Report)> {
    let mut node = Observed::look(flags, &args.cidrs, Some(args.cni))?;
    if let Some(cidrs) = cidrs {
        node.cidrs = cidrs;
    }
    let found = Leftovers::find(args.cni, &node, node.live(Some(args.cni)));
    let refusals = found.objections(&node);
    let report = Report {
        cni: args.cni,
        clean: found.items.is_empty() && refusals.is_empty() && !found.undecided,
        removed: Vec::new(),
        remaining: found
            .items
            .iter()
            .map(|item| Entry {
                kind: item.kind(),
                item: item.describe(&node),
            })
            .collect(),
        spared: found.spared.clone(),
        refusals,
        failure: None,
        backup: None,
        tried: false,
        cidrs: node.cidrs,
    };
    Ok((found, report))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.cidrs)?;
        for (title, entries) in [
            ("REMOVED", &self.removed),
            (
                if self.tried { "REMAINS" } else { "FOUND" },
                &self.remaining,
            ),
        ] {
            if !entries.is_empty() {
                writeln!(
                    f,
                    "{}",
                    table(
                        [title, ""],
                        entries
                            .iter()
                            .map(|entry| [entry.kind.to_owned(), entry.item.clone()])
                    )
                )?;
            }
        }
        for (colour, label, texts) in [
            (AnsiColor::Yellow, "Left alone:", self.spared.as_slice()),
            (AnsiColor::Red, "Refused:", &self.refusals),
            (AnsiColor::Red, "Failed:", self.failure.as_slice()),
        ] {
            for text in texts {
                writeln!(
                    f,
                    "{} {}",
                    paint(colour.on_default().bold(), label),
                    printable(text)
                )?;
            }
        }
        if let Some(backup) = &self.backup {
            writeln!(f, "The files are in {}.", backup.display())?;
        }
        let (cni, things) = (self.cni, count(self.remaining.len(), "thing"));
        match (self.clean, self.tried) {
            (true, _) if !self.spared.is_empty() => writeln!(
                f,
                "Nothing that is certainly {cni}'s is left, but see what was left alone."
            ),
            (true, _) => writeln!(f, "Nothing of {cni}'s is left."),
            (false, _) if self.remaining.is_empty() && self.refusals.is_empty() => writeln!(
                f,
                "Routes that may be {cni}'s were left alone: check them with `ip route`."
            ),
            (false, true) => writeln!(
                f,
                "Still here: {things} of {cni}'s. It is safe to run this again."
            ),
            (false, false) if self.refusals.is_empty() => writeln!(
                f,
                "Found {things} of {cni}'s. Add --yes to remove what is listed."
            ),
            (false, false) => writeln!(f, "Nothing was changed."),
        }
    }
}
