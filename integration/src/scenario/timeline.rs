//! What happened on a machine since it booted.

use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use crate::recorder::{Recording, now};

pub struct Timeline {
    start: Duration,
    events: Mutex<Vec<(Duration, String)>>,
}

impl Timeline {
    /// Begins now.
    pub fn begin() -> Self {
        Self {
            start: now(),
            events: Mutex::default(),
        }
    }

    pub fn note(&self, text: impl Into<String>) {
        self.note_at(now(), text);
    }

    /// `time` is on the boot clock.
    pub fn note_at(&self, time: Duration, text: impl Into<String>) {
        let mut events = self.events.lock().expect("the list of events");
        events.push((time.saturating_sub(self.start), text.into()));
        events.sort_by_key(|(time, _)| *time);
    }

    pub fn include(&self, recording: &Recording) {
        for sighting in recording.sightings.values() {
            self.note_at(sighting.by, &sighting.text);
        }
    }
}

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let events = self.events.lock().map_err(|_| fmt::Error)?;
        events
            .iter()
            .try_for_each(|(time, text)| writeln!(f, "  {:6.2} s  {text}", time.as_secs_f64()))
    }
}
