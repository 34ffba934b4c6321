//! `berth-agent wait`: block until the node, or one target's path, is ready.

use std::fmt;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use serde::Serialize;

use crate::client;
use crate::config::Flags;
use crate::output::printable;
use crate::status::{Path, Status};

const POLL: Duration = Duration::from_millis(50);
/// For one answer from the agent, however little or much time is left.
const LEAST_PATIENCE: Duration = Duration::from_millis(500);
const MOST_PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// Wait for this target's path instead of the node, and print its source address
    #[arg(long, value_name = "NAME")]
    target: Option<String>,

    /// How long to wait, such as 90s or 5m; 0 looks once
    #[arg(long, value_name = "TIME", default_value = "25s", value_parser = duration)]
    timeout: Duration,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Ready {
    Node { ready: bool },
    Path(Path),
}

pub fn run(args: &Args, flags: &Flags) -> anyhow::Result<ExitCode> {
    let started = Instant::now();
    let left = || args.timeout.saturating_sub(started.elapsed());
    let mut told = String::new();
    loop {
        let status = client::status(flags.listen, left().clamp(LEAST_PATIENCE, MOST_PATIENCE));
        let reason = match status.and_then(|status| judge(status, args.target.as_deref())) {
            Ok(ready) => {
                flags.output.print(&ready)?;
                return Ok(ExitCode::SUCCESS);
            }
            Err(reason) => format!("{reason:#}"),
        };
        if left().is_zero() {
            bail!(
                "not ready after {}: {reason}",
                humantime::format_duration(args.timeout)
            );
        }
        if reason != told {
            eprintln!("not ready yet: {}", printable(&reason));
            told = reason;
        }
        thread::sleep(POLL.min(left()));
    }
}

fn judge(status: Status, target: Option<&str>) -> anyhow::Result<Ready> {
    let Some(target) = target else {
        anyhow::ensure!(status.ready, "{}", status.reasons.join("; "));
        return Ok(Ready::Node { ready: true });
    };
    let paths = &status.facts.paths;
    let of_target = || paths.iter().filter(|path| path.target == target);
    if let Some(path) = of_target().find(|path| path.ready) {
        return Ok(Ready::Path(path.clone()));
    }
    let first = of_target().next().with_context(|| {
        let mut names: Vec<&str> = paths.iter().map(|path| path.target.as_str()).collect();
        names.dedup();
        format!("the agent has no target named {target:?}; it has {names:?}")
    })?;
    bail!(
        "target {target}: {}",
        first.reason.as_deref().unwrap_or("not proven")
    )
}

/// A bare number is seconds.
fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    (text.parse().map(Duration::from_secs)).or_else(|_| humantime::parse_duration(text))
}

impl fmt::Display for Ready {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node { .. } => f.write_str("ready"),
            Self::Path(path) => path.source.iter().try_for_each(|source| source.fmt(f)),
        }
    }
}
