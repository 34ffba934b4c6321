//! The hold clock: when an outage first held a pod.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, process};

use berth_conflist::entry::Gate;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::store::file;

const VERSION: u32 = 1;
const PREFIX: &str = "hold-";
/// An outage that nobody has seen for this long may have ended, so the next held pod starts a new
/// clock. The kubelet retries a pod several times as often.
const LAPSE: Duration = Duration::from_secs(60);

/// The boot clock, which no change of the date moves.
pub fn since_boot() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::ZERO, Duration::from)
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    version: u32,
    since: Duration,
    /// Until when an ADD or the agent is known to have watched the outage.
    seen: Option<Duration>,
    /// The clock took the place of one that had lapsed, and has let no pod pass yet. It does not
    /// lapse, or a runtime that seldom retries would be held for ever.
    #[serde(default)]
    is_second: bool,
}

/// One gate's clock. Networks that wait for different things do not share one.
#[derive(PartialEq, Eq)]
pub struct Hold {
    path: PathBuf,
}

impl Hold {
    pub fn new(gate: &Gate, state_dir: &Path) -> Self {
        let primary = gate.primary.map_or("none", |primary| primary.as_str());
        let mut awaited = Sha256::new_with_prefix(gate.wait_for.join("/"));
        if let Some(file) = &gate.subnet_file {
            awaited.update(file.as_os_str().as_encoded_bytes());
        }
        let name = format!("{PREFIX}{primary}-{:.8x}.json", awaited.finalize());
        Self {
            path: state_dir.join(name),
        }
    }

    /// When the present outage first held a pod, on the boot clock.
    pub fn since(&self) -> Option<Duration> {
        let now = since_boot();
        self.read(now).map(|stored| stored.since)
    }

    /// Notes that a pod is held until `deadline` at most, and returns when pods pass regardless.
    ///
    /// Calls that race here write nearly the same times.
    pub fn hold(&self, limit: Duration, deadline: Duration) -> Duration {
        let now = since_boot();
        let running = self.read(now);
        let since = running.map_or(now, |running| running.since);
        let is_second = running.map_or_else(|| self.path.exists(), |running| running.is_second);
        let noted = self.write(Stored {
            version: VERSION,
            since,
            seen: (running.and_then(|running| running.seen))
                .max(Some(deadline.min(since + limit).max(now))),
            is_second: is_second && deadline < since + limit,
        });
        match (running, noted) {
            // A clock that cannot be kept would hold pods for ever, so it counts from the boot.
            (None, Err(_)) => limit,
            _ => since + limit,
        }
    }

    /// Notes that the outage goes on, so that a clock that runs does not lapse.
    pub fn confirm(&self) -> io::Result<()> {
        let now = since_boot();
        match self.read(now) {
            Some(running)
                if running
                    .seen
                    .is_none_or(|seen| now.saturating_sub(seen) > LAPSE / 4) =>
            {
                let seen = Some(now);
                self.write(Stored { seen, ..running })
            }
            _ => Ok(()),
        }
    }

    pub fn reset(&self) -> io::Result<()> {
        file::remove(&self.path)
    }

    /// Removes every gate's clock.
    pub fn reset_all(state_dir: &Path) -> io::Result<()> {
        let entries = match fs::read_dir(state_dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            entries => entries?,
        };
        for entry in entries {
            let entry = entry?;
            if entry
                .file_name()
                .as_encoded_bytes()
                .starts_with(PREFIX.as_bytes())
            {
                file::remove(&entry.path())?;
            }
        }
        Ok(())
    }

    fn read(&self, now: Duration) -> Option<Stored> {
        let stored: Stored = serde_json::from_slice(&file::read(&self.path).ok()??).ok()?;
        let is_unseen = (stored.seen).is_some_and(|seen| now.saturating_sub(seen) > LAPSE);
        let has_lapsed = is_unseen && !stored.is_second;
        (stored.version == VERSION && stored.since <= now && !has_lapsed).then_some(stored)
    }

    fn write(&self, stored: Stored) -> io::Result<()> {
        let draft = self.path.with_extension(process::id().to_string());
        file::replace(
            &self.path,
            &draft,
            file::PUBLIC,
            &serde_json::to_vec(&stored)?,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(hold: &Hold) -> Duration {
        hold.hold(Duration::ZERO, Duration::ZERO)
    }

    #[test]
    fn one_clock_runs_per_gate_until_it_is_reset() {
        let dir = tempfile::tempdir().unwrap();
        let state = dir.path().join("berth");
        let vpn = Gate {
            wait_for: vec!["vpn0".to_owned()],
            ..Gate::default()
        };
        let (hold, other) = (Hold::new(&vpn, &state), Hold::new(&Gate::default(), &state));
        let first = start(&hold);
        other.reset().unwrap();
        assert_eq!((start(&hold), other.since()), (first, None));

        fs::write(&hold.path, "{").unwrap();
        assert!(start(&hold) > first);
        Hold::reset_all(&state).unwrap();
        assert_eq!(hold.since(), None);
    }

    #[test]
    fn a_clock_that_cannot_be_kept_counts_from_the_boot() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(
            start(&Hold::new(&Gate::default(), file.path())),
            Duration::ZERO
        );
    }
}
