//! When one job of the loop runs next, and why.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::watch::{Change, Folders};
use nix::libc::{EMFILE, ENOSPC};

use crate::reconcile::Cause;

/// Lets the events of one operation arrive together. Later events never extend it.
const DEBOUNCE: Duration = Duration::from_millis(2);
/// The pause between passes under a storm of events.
const REST: Duration = Duration::from_millis(10);
const FIRST_RETRY: Duration = Duration::from_millis(50);
/// The end of a fault, such as a full disk, raises no event.
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// How often folders are read when inotify is not to be had.
const POLL: Duration = Duration::from_secs(1);

pub struct Schedule {
    pub folders: Folders,
    /// Why the folders are polled instead of watched.
    pub unwatched: Option<Finding>,
    causes: BTreeSet<Cause>,
    changes: BTreeSet<Change>,
    woken: Option<Instant>,
    timer: Option<Instant>,
    resync: Instant,
    rested: Instant,
    retry: Duration,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self {
            folders: Folders::default(),
            unwatched: None,
            causes: BTreeSet::new(),
            changes: BTreeSet::new(),
            woken: None,
            timer: None,
            resync: now,
            rested: now,
            retry: Duration::ZERO,
        }
    }

    pub fn due(&self) -> Instant {
        [self.woken, self.timer]
            .into_iter()
            .flatten()
            .fold(self.resync, Instant::min)
    }

    pub fn is_woken_by(&self, cause: Cause) -> bool {
        self.causes.contains(&cause)
    }

    /// Asks for a pass soon.
    pub fn wake(&mut self, cause: Cause, now: Instant) {
        self.causes.insert(cause);
        self.woken.get_or_insert(self.rested.max(now + DEBOUNCE));
    }

    /// Asks for a pass before the status is next published.
    pub fn wake_now(&mut self, cause: Cause, now: Instant) {
        self.causes.insert(cause);
        self.woken = Some(now);
    }

    pub fn note(&mut self, changes: &[Change], now: Instant) {
        if changes.is_empty() {
            return;
        }
        self.changes.extend(changes);
        self.wake(Cause::Network, now);
        if changes.contains(&Change::Lost) {
            self.wake(Cause::Resync, now);
        }
    }

    /// Starts a pass: hands over what has gathered.
    pub fn begin(&mut self, now: Instant, resync: Duration) -> (BTreeSet<Cause>, BTreeSet<Change>) {
        let mut causes = std::mem::take(&mut self.causes);
        if self.timer.take().is_some_and(|timer| timer <= now) {
            causes.insert(Cause::Timer);
        }
        if self.resync <= now || !self.retry.is_zero() {
            causes.insert(Cause::Resync);
        }
        if causes.contains(&Cause::Resync) {
            self.resync = now + resync;
        }
        self.woken = None;
        (causes, std::mem::take(&mut self.changes))
    }

    /// Ends a pass. One that failed is retried, ever later.
    pub fn end(&mut self, now: Instant, again: Option<Instant>, failed: bool) {
        self.rested = now + REST;
        self.timer = again;
        if failed {
            self.retry = (self.retry * 2).clamp(FIRST_RETRY, LONGEST_RETRY);
            self.resync = now + self.retry;
        } else {
            self.retry = Duration::ZERO;
        }
    }

    /// Watches `folders`, and asks for a pass if a change there may have been missed.
    pub fn watch(&mut self, folders: &[PathBuf], now: Instant) {
        self.unwatched = match self.folders.watch(folders) {
            Ok(fresh) => {
                if fresh {
                    self.wake(Cause::Files, now);
                }
                None
            }
            Err(error) => {
                // The kernel's words for these speak of disks and of open files.
                let cause = match error.raw_os_error() {
                    Some(ENOSPC) => "no inotify watches are left".to_owned(),
                    Some(EMFILE) => "no inotify instances or descriptors are left".to_owned(),
                    _ => error.to_string(),
                };
                self.causes.insert(Cause::Files);
                self.timer = Some(self.timer.map_or(now + POLL, |timer| timer.min(now + POLL)));
                Some(Finding::new(
                    "folders-polled",
                    Severity::Info,
                    "inotify",
                    format!("cannot watch folders ({cause}), so they are read every second"),
                    "raise fs.inotify.max_user_instances and fs.inotify.max_user_watches",
                ))
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_that_has_long_failed_is_still_retried_soon() {
        let mut schedule = Schedule::new(Instant::now());
        for _ in 0..20 {
            let now = schedule.due();
            schedule.begin(now, Duration::from_secs(300));
            schedule.end(now, None, true);
            assert!((FIRST_RETRY..=LONGEST_RETRY).contains(&(schedule.due() - now)));
        }
    }
}
