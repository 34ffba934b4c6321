//! Spacing out a write that keeps failing.

use std::time::{Duration, Instant};

use crate::reconcile::Pass;

const PAUSE: Duration = Duration::from_secs(2);

/// A failed write leaves events in the watched folder, each of which would start the next attempt.
#[derive(Default)]
pub struct Retry {
    failure: Option<(Instant, String)>,
}

impl Retry {
    /// Whether the last attempt failed, so that the next is no sign of a rival.
    pub fn is_failing(&self) -> bool {
        self.failure.is_some()
    }

    /// Runs `write`, or repeats its error if it has only just failed.
    pub fn attempt<T>(
        &mut self,
        pass: &mut Pass<'_>,
        write: impl FnOnce(&mut Pass<'_>) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        if let Some((resume, error)) = &self.failure
            && Instant::now() < *resume
        {
            pass.again_at(*resume);
            anyhow::bail!("{error}");
        }
        let outcome = write(pass);
        self.failure = outcome.as_ref().err().map(|error| {
            pass.again_in(PAUSE);
            (Instant::now() + PAUSE, format!("{error:#}"))
        });
        outcome
    }
}
