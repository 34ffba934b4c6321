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
    // For bash it spells the name's hyphen in two ways, and then finds no subcommand's flags.
    let script = String::from_utf8(script)?.replace("berth__subcmd__agent", "berth__agent");
    output::print_text(&script)?;
    Ok(ExitCode::SUCCESS)
}
