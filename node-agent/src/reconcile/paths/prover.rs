//! Proving one way by probes, and going on proving it.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use berth_dataplane::primary::Way;
use nix::poll::PollFd;

use crate::config::Probe;
use crate::probe::Attempt;

/// Between probes of a way that answers.
const INTERVAL: Duration = Duration::from_secs(5);
/// A probe due within this share of its interval is sent with the others, so that many paths cost
/// one wake-up.
const SLACK: f64 = 0.4;
/// A new route often precedes the far end's by a moment, so retries start fast.
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
/// A way is silent when this many probes, over at least this long, have no answer.
const SILENT_PROBES: u32 = 4;
const SILENCE: Duration = Duration::from_secs(3);
/// Earlier probes stay open, so that a slow answer still counts.
const MAX_OPEN: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Too early to say.
    Probing,
    Answered,
    /// With the last error, if the probes met one.
    Silent(Option<String>),
}

pub struct Prover {
    pub way: Way,
    pub probe: Probe,
    destination: IpAddr,
    open: VecDeque<Attempt>,
    error: Option<String>,
    clock: Clock,
}

/// When to probe, and what the answers so far amount to.
struct Clock {
    interval: Duration,
    next: Instant,
    proven: bool,
    /// Probes since the last answer, and when the first of them was sent.
    unanswered: Option<(u32, Instant)>,
}

impl Prover {
    pub fn new(way: Way, probe: Probe, destination: IpAddr, now: Instant) -> Self {
        Self {
            way,
            probe,
            destination,
            open: VecDeque::new(),
            error: None,
            clock: Clock::new(now),
        }
    }

    /// Probes a way that answers this often, for a break to be noticed sooner.
    pub fn every(mut self, interval: Duration) -> Self {
        self.clock.interval = interval;
        self
    }

    pub fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.open.iter().map(Attempt::descriptor)
    }

    pub fn due(&self) -> Instant {
        self.clock.next
    }

    /// Takes in what has come back, and says whether that was an answer.
    pub fn collect(&mut self, now: Instant) -> bool {
        let mut answered = false;
        self.open.retain(|attempt| {
            let outcome = attempt.is_answered();
            answered |= matches!(outcome, Ok(true));
            outcome
                .map_err(|error| self.error = Some(error.to_string()))
                .is_ok()
        });
        if answered {
            self.open.clear();
            self.error = None;
            self.clock.answered(now);
        }
        answered
    }

    /// Sends a probe if one is due, and judges the way.
    pub fn advance(&mut self, now: Instant) -> Verdict {
        self.collect(now);
        if self.clock.take_turn(now) {
            if self.open.len() >= MAX_OPEN {
                self.open.pop_front();
            }
            match Attempt::start(self.probe, self.way.source, self.destination) {
                Ok(attempt) => self.open.push_back(attempt),
                Err(error) => self.error = Some(error.to_string()),
            }
            // A near target has answered by the time that the call returns.
            self.collect(now);
        }
        match (self.clock.is_silent(now), self.clock.proven) {
            (true, _) => Verdict::Silent(self.error.clone()),
            (false, true) => Verdict::Answered,
            (false, false) => Verdict::Probing,
        }
    }
}

impl Clock {
    fn new(now: Instant) -> Self {
        Self {
            interval: INTERVAL,
            next: now,
            proven: false,
            unanswered: None,
        }
    }

    fn answered(&mut self, now: Instant) {
        self.next = now + self.interval;
        self.proven = true;
        self.unanswered = None;
    }

    /// Whether to send a probe now; if so, it counts as sent.
    fn take_turn(&mut self, now: Instant) -> bool {
        let slack = if self.unanswered.is_none() {
            self.interval.mul_f64(SLACK)
        } else {
            Duration::ZERO
        };
        if now + slack < self.next {
            return false;
        }
        let (sent, _) = self.unanswered.get_or_insert((0, now));
        let pause = FIRST_RETRY.saturating_mul(2_u32.saturating_pow(*sent));
        *sent = sent.saturating_add(1);
        self.next = now
            + if self.proven {
                LONGEST_RETRY
            } else {
                pause.min(LONGEST_RETRY)
            };
        true
    }

    fn is_silent(&self, now: Instant) -> bool {
        (self.unanswered)
            .is_some_and(|(sent, since)| sent >= SILENT_PROBES && now >= since + SILENCE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_is_noticed_in_time_and_one_lost_probe_is_not_silence() {
        let start = Instant::now();
        let mut clock = Clock::new(start);
        clock.answered(start);
        let mut now = start;
        for _ in 0..2 {
            now = clock.next;
            assert!(clock.take_turn(now) && !clock.is_silent(now));
        }
        clock.answered(now);

        let last_answer = now;
        while !clock.is_silent(now) {
            now = clock.next;
            assert!(clock.take_turn(now));
        }
        assert_eq!(now - last_answer, Duration::from_secs(8));
    }

    #[test]
    fn a_loop_that_was_busy_does_not_blame_the_path() {
        let start = Instant::now();
        let mut clock = Clock::new(start);
        assert!(clock.take_turn(start));
        let late = start + Duration::from_secs(60);
        assert!(clock.take_turn(late) && !clock.is_silent(late));
    }
}
