//! `berth-agent completions`: the script that teaches a shell this command line.

use std::process::ExitCode;

use clap_complete::Shell;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    // The generator panics on a closed pipe, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut super::parser(), super::NAME, &mut script);
    output::print_text(&String::from_utf8(script)?)?;
    Ok(ExitCode::SUCCESS)
}
