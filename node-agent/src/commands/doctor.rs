//! `doctor`: what is wrong with this node, or will be. It changes nothing.

use std::process::ExitCode;

use crate::config::Flags;
use crate::doctor::{self, Cluster, Report, Snapshot};
use crate::host::cidrs::CidrFlags;
use crate::host::root;
use crate::output::exit_code;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cidrs: CidrFlags,

    /// Explain this hostPort, from the wire to the pod
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
}

pub fn run(args: &Args, flags: &Flags) -> anyhow::Result<ExitCode> {
    let cluster = match args.port {
        Some(_) => Err("one port needs nothing from the API server".to_owned()),
        None => Cluster::read(),
    };
    let flags = root::enter(flags)?;
    let snapshot = Snapshot::take(&flags, &args.cidrs, args.port, cluster)?;
    Ok(exit_code(match args.port {
        Some(port) => {
            let explanation = doctor::explain(&snapshot, port);
            flags.output.print(&explanation)?;
            explanation.healthy
        }
        None => {
            let report = Report::of(&snapshot);
            flags.output.print(&report)?;
            report.healthy
        }
    }))
}
