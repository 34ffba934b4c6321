//! The command line. Each command has a file: arguments, call, render.

pub mod cluster;
mod completions;
mod doctor;
mod install;
mod reset;
mod run;
mod status;
mod uninstall;
mod wait;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tracing::Level;

use crate::config::Flags;
use crate::logging;
use crate::output::{Format, printable};

const NAME: &str = "berth-agent";

/// Keeps a node's pod networking right, whatever order things start in
#[derive(Parser)]
#[command(name = NAME, version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent: keep the chain, heal pods and prove source addresses
    Run(run::Args),
    /// Show the node, its paths and ports, and the timeline of this boot
    Status(status::Args),
    /// Block until the node, or one target's path, is ready
    Wait(wait::Args),
    /// Put berth's binary in place, join the chain and adopt running pods, once
    Install(install::Args),
    /// Hand running pods back to portmap, and remove everything that berth added
    Uninstall(cluster::UninstallArgs),
    /// Say what is wrong with this node's pod networking, or will be; changes nothing
    Doctor(doctor::Args),
    /// List what an old CNI left on this node; with --yes, remove it
    Reset(reset::Args),
    /// Print the script that completes these commands in a shell
    Completions(completions::Args),
}

/// The command line's grammar.
pub fn parser() -> clap::Command {
    Cli::command()
}

pub fn main() -> ExitCode {
    let Cli { command, flags } = Cli::parse();
    let usual = if matches!(command, Command::Run(_)) {
        Level::INFO
    } else {
        Level::WARN
    };
    logging::start(
        flags.log_format.unwrap_or(flags.output),
        flags.log_level.unwrap_or(usual),
    );
    let outcome = match command {
        Command::Run(args) => run::run(&args, &flags),
        Command::Status(args) => status::run(&args, &flags),
        Command::Wait(args) => wait::run(&args, &flags),
        Command::Doctor(args) => doctor::run(&args, &flags),
        Command::Reset(args) => reset::run(&args, &flags),
        Command::Install(args) => install::run(&args, &flags),
        Command::Uninstall(args) => uninstall::run(&args, &flags),
        Command::Completions(args) => completions::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        let message = format!("{error:#}");
        eprintln!("berth-agent: {}", printable(&message));
        if flags.output == Format::Json {
            // The message is on stderr already, should stdout be broken too.
            let _ = Format::Json.print(&serde_json::json!({ "error": message }));
        }
        ExitCode::FAILURE
    })
}
