//! `berth-agent uninstall`: one pass of remove mode.

use std::process::ExitCode;

use super::cluster;
use crate::config::{Flags, Mode};
use crate::output::exit_code;
use crate::runner;

pub fn run(args: &cluster::UninstallArgs, flags: &Flags) -> anyhow::Result<ExitCode> {
    if args.scope.cluster {
        return cluster::uninstall(args, flags);
    }
    let status = runner::once(flags, Mode::Remove)?;
    flags.output.print(&status)?;
    Ok(exit_code(status.removed))
}
