//! `berth-agent install`: one pass of manage mode.

use std::process::ExitCode;
use std::time::Duration;

use berth_conflist::chain::Folder;
use berth_dataplane::finding::Severity;

use crate::config::{Flags, Mode};
use crate::host::folders::Folders;
use crate::output::exit_code;
use crate::reconcile::chain;
use crate::runner;
use crate::status::Status;

/// A rival that watches the folder undoes a change well within this.
const RIVALS_TURN: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub struct Args {
    /// Change nothing, and show what would change
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: &Args, flags: &Flags) -> anyhow::Result<ExitCode> {
    let mode = if args.dry_run {
        Mode::Observe
    } else {
        Mode::Manage
    };
    let mut status = runner::once(flags, mode)?;
    if status
        .timeline
        .iter()
        .any(|event| event.reason == chain::CHANGED)
    {
        status = look_again(status, flags)?;
    }
    flags.output.print(&status)?;
    // A primary that is still starting is no fault of the installation.
    let failed = |code: &str| matches!(code, "reconcile-failed" | "binary-not-installed");
    let chain = &status.facts.chain;
    let joined = chain.holds_berth || chain.diff.is_some();
    Ok(exit_code(
        joined && !status.findings.iter().any(|finding| failed(&finding.code)),
    ))
}

/// No agent stays to notice a rival, so this does.
fn look_again(mut status: Status, flags: &Flags) -> anyhow::Result<Status> {
    std::thread::sleep(RIVALS_TURN);
    let folders = Folders::discover(flags)?;
    let folder = Folder::read(&folders.conf)?;
    let undone = folder.active().is_some_and(|now| now.berth().is_none());
    // Leaving a chain that berth cannot join is a change too, and has its own finding.
    let explained = status
        .findings
        .iter()
        .any(|finding| finding.severity == Severity::Error && finding.code.starts_with("chain-"));
    if !undone || explained {
        return Ok(status);
    }
    status.facts.chain.holds_berth = false;
    status.findings.push(chain::rival(&folders, &folder));
    Ok(Status {
        boot_id: status.boot_id,
        timeline: status.timeline,
        ..Status::judge(status.mode, status.facts, status.findings)
    })
}
