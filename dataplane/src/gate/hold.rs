//! The hold clock: when an outage first held a pod.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_conflist::entry::Gate;
use berth_conflist::file;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const VERSION: u32 = 1;
const PREFIX: &str = "hold-";

/// The boot clock, which no change of the date moves.
pub fn since_boot() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::ZERO, Duration::from)
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    since: Duration,
}

/// One gate's clock. Networks that wait for different things do not share one.
#[derive(PartialEq, Eq)]
pub struct Hold {
    path: PathBuf,
}

impl Hold {
    pub fn new(gate: &Gate, state_dir: &Path) -> Self {
        let primary = gate.primary.map_or("none", |primary| primary.as_str());
        let links = Sha256::digest(gate.wait_for.join("/"));
        let name = format!("{PREFIX}{primary}-{links:.8x}.json");
        Self {
            path: state_dir.join(name),
        }
    }

    /// When the present outage first held a pod, on the boot clock.
    pub fn since(&self) -> Option<Duration> {
        let stored: Stored = serde_json::from_str(&file::read_text(&self.path).ok()?).ok()?;
        (stored.version == VERSION && stored.since <= since_boot()).then_some(stored.since)
    }

    /// Starts the clock unless it runs already, and returns its start.
    ///
    /// Calls that race here write nearly the same time, and a torn file reads as none.
    pub fn start(&self) -> Duration {
        self.since().unwrap_or_else(|| {
            let since = since_boot();
            // A clock that cannot be kept would hold pods for ever, so it counts from the boot.
            self.write(since).map_or(Duration::ZERO, |()| since)
        })
    }

    pub fn reset(&self) -> io::Result<()> {
        file::remove_if_present(&self.path)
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
                file::remove_if_present(&entry.path())?;
            }
        }
        Ok(())
    }

    fn write(&self, since: Duration) -> io::Result<()> {
        self.path.parent().map(fs::create_dir_all).transpose()?;
        let version = VERSION;
        fs::write(&self.path, serde_json::to_vec(&Stored { version, since })?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_clock_runs_per_gate_until_it_is_reset() {
        let dir = tempfile::tempdir().unwrap();
        let state = dir.path().join("berth");
        let vpn = Gate {
            wait_for: vec!["vpn0".to_owned()],
            ..Gate::default()
        };
        let (hold, other) = (Hold::new(&vpn, &state), Hold::new(&Gate::default(), &state));
        let first = hold.start();
        other.reset().unwrap();
        assert_eq!((hold.start(), other.since()), (first, None));

        fs::write(&hold.path, "{").unwrap();
        assert!(hold.start() > first);
        Hold::reset_all(&state).unwrap();
        assert_eq!(hold.since(), None);
    }

    #[test]
    fn a_clock_that_cannot_be_kept_counts_from_the_boot() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(
            Hold::new(&Gate::default(), file.path()).start(),
            Duration::ZERO
        );
    }
}
