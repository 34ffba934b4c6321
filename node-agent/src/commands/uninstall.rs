//! `berth-agent uninstall`: one pass of remove mode.

use std::process::ExitCode;

use crate::config::{Flags, Mode};
use crate::output::exit_code;
use crate::runner;

pub fn run(flags: &Flags) -> anyhow::Result<ExitCode> {
    let status = runner::once(flags, Mode::Remove)?;
    flags.output.print(&status)?;
    Ok(exit_code(status.removed))
}
