//! `berth-agent status`: what the running agent knows.

use std::process::ExitCode;
use std::time::Duration;

use super::cluster;
use crate::client;
use crate::config::Flags;
use crate::output::exit_code;

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: cluster::ScopeArgs,
}

pub fn run(args: &Args, flags: &Flags) -> anyhow::Result<ExitCode> {
    if args.scope.cluster {
        return cluster::status(&args.scope, flags);
    }
    let status = client::status(flags.listen, PATIENCE)?;
    flags.output.print(&status)?;
    Ok(exit_code(status.is_good()))
}
