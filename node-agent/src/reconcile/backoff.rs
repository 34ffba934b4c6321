//! Declining to repair, for a while, what something keeps undoing.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// How many repairs of one object are ordinary. More is a fight.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    pub repairs: usize,
    /// Also how long an object must go without needing repair for a fight to be over.
    pub within: Duration,
}

struct History {
    recent: VecDeque<Instant>,
    /// Zero until there is a fight.
    pause: Duration,
    resume: Instant,
    forget: Instant,
}

#[derive(Default)]
pub struct Backoff {
    objects: BTreeMap<String, History>,
}

impl Backoff {
    /// Counts a repair of `object`, or says when the next one is allowed.
    pub fn admit(&mut self, object: &str, patience: Patience, now: Instant) -> Result<(), Instant> {
        let history = self.objects.entry(object.to_owned()).or_insert(History {
            recent: VecDeque::new(),
            pause: Duration::ZERO,
            resume: now,
            forget: now,
        });
        if now < history.resume {
            return Err(history.resume);
        }
        history
            .recent
            .retain(|&at| now.duration_since(at) < patience.within);
        history.recent.push_back(now);
        if !history.pause.is_zero() || history.recent.len() >= patience.repairs {
            history.pause = (history.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        }
        history.resume = now + history.pause;
        history.forget = history.resume + patience.within;
        Ok(())
    }

    /// Drops the objects whose repairs have held.
    pub fn expire(&mut self, now: Instant) {
        self.objects.retain(|_, history| now < history.forget);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Patience = Patience {
        repairs: 3,
        within: Duration::from_secs(10),
    };

    #[test]
    fn a_fight_slows_one_object_and_is_forgotten() {
        let (mut backoff, mut now) = (Backoff::default(), Instant::now());
        for _ in 0..3 {
            assert_eq!(backoff.admit("file", PATIENCE, now), Ok(()));
        }
        for seconds in [1, 2, 4, 8, 16, 32, 60, 60] {
            let resume = now + Duration::from_secs(seconds);
            assert_eq!(backoff.admit("file", PATIENCE, now), Err(resume));
            now = resume;
            backoff.expire(now);
            assert_eq!(backoff.admit("file", PATIENCE, now), Ok(()));
        }
        assert_eq!(backoff.admit("other", PATIENCE, now), Ok(()));

        now += LONGEST_PAUSE + PATIENCE.within;
        backoff.expire(now);
        for _ in 0..3 {
            assert_eq!(backoff.admit("file", PATIENCE, now), Ok(()));
        }
    }

    #[test]
    fn occasional_repairs_are_no_fight() {
        let (mut backoff, start) = (Backoff::default(), Instant::now());
        for round in 0..100 {
            let now = start + PATIENCE.within * round;
            assert_eq!(backoff.admit("file", PATIENCE, now), Ok(()));
            assert_eq!(backoff.admit("file", PATIENCE, now), Ok(()));
        }
    }
}
