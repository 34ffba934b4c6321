//! What has happened in this boot, kept over agent restarts.

use std::io;
use std::time::SystemTime;

use berth_conflist::cache::Pod;
use berth_dataplane::gate::since_boot;
use serde::{Deserialize, Serialize};

use crate::state::StateFile;

const MAX_EVENTS: usize = 200;
/// The first events tell how the node came up, so a full timeline drops from after them.
const BOOT_EVENTS: usize = 40;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    /// RFC 3339, by the wall clock.
    pub time: String,
    pub since_boot_ms: u64,
    pub warning: bool,
    /// One CamelCase word, as in a Kubernetes Event.
    pub reason: String,
    pub message: String,
    /// `None` when the event concerns the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<Pod>,
}

impl Event {
    pub fn normal(reason: &'static str, message: impl Into<String>) -> Self {
        Self {
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            since_boot_ms: u64::try_from(since_boot().as_millis()).unwrap_or(u64::MAX),
            warning: false,
            reason: reason.to_owned(),
            message: message.into(),
            pod: None,
        }
    }

    pub fn warning(reason: &'static str, message: impl Into<String>) -> Self {
        Self {
            warning: true,
            ..Self::normal(reason, message)
        }
    }

    pub fn on_pod(self, pod: impl Into<Option<Pod>>) -> Self {
        Self {
            pod: pod.into(),
            ..self
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Timeline {
    events: Vec<Event>,
}

impl Timeline {
    pub fn load() -> Self {
        Self::file().read().unwrap_or_default()
    }

    pub fn save(&self) -> io::Result<()> {
        Self::file().write(self)
    }

    pub fn remove_file() -> io::Result<()> {
        Self::file().remove()
    }

    pub fn push(&mut self, event: Event) {
        self.events.push(event);
        if self.events.len() > MAX_EVENTS {
            self.events.remove(BOOT_EVENTS);
        }
    }

    pub fn events(&self) -> &[Event] {
        &self.events
    }

    fn file() -> StateFile {
        StateFile::new("timeline.json")
    }
}
