//! How the loop and the asynchronous tasks reach each other. Neither side ever waits.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags};
use tokio::sync::{broadcast, watch};

use super::node::Work;
use crate::config::Config;
use crate::reconcile::Cluster;
use crate::status::{Event, Status};

/// The loop turns every few seconds; only a pass that hangs keeps it this long.
const STALL: Duration = Duration::from_secs(120);
/// Room for an event about every pod of a full node.
const EVENT_BACKLOG: usize = 512;

/// The tasks' ends.
#[derive(Clone)]
pub struct Channels {
    /// Changes only when its content does.
    pub status: watch::Receiver<Arc<Status>>,
    pub config: watch::Receiver<Arc<Config>>,
    pub events: broadcast::Sender<Event>,
    pub cluster: ClusterInput,
    pub pulse: watch::Receiver<Pulse>,
}

/// The loop's signs of life.
#[derive(Clone)]
pub struct Pulse {
    pub last_turn: Instant,
    pub work: BTreeMap<&'static str, Work>,
    /// How many events there have been, by reason.
    pub events: BTreeMap<String, u64>,
}

impl Pulse {
    pub fn is_alive(&self) -> bool {
        self.last_turn.elapsed() < STALL
    }
}

#[derive(Clone)]
pub struct ClusterInput {
    latest: watch::Sender<Cluster>,
    bell: Arc<UnixDatagram>,
}

impl ClusterInput {
    /// Replaces what the loop knows from Kubernetes.
    pub fn set(&self, cluster: Cluster) {
        self.latest.send_replace(cluster);
        // A full socket has a wake-up pending already.
        let _ = self.bell.send(&[WAKE]);
    }
}

impl Channels {
    /// Asks the loop to return after its present pass.
    pub fn stop(&self) -> io::Result<()> {
        self.cluster.bell.send(&[STOP]).map(drop)
    }
}

const WAKE: u8 = 0;
const STOP: u8 = 1;

/// The loop's ends.
pub(super) struct Ends {
    pub status: watch::Sender<Arc<Status>>,
    pub config: watch::Sender<Arc<Config>>,
    pub events: broadcast::Sender<Event>,
    pub cluster: watch::Receiver<Cluster>,
    pub pulse: watch::Sender<Pulse>,
    bell: UnixDatagram,
}

impl Ends {
    pub fn new(config: Config, status: Status) -> io::Result<(Self, Channels)> {
        let (bell, ringer) = UnixDatagram::pair()?;
        bell.set_nonblocking(true)?;
        ringer.set_nonblocking(true)?;
        let (latest, cluster) = watch::channel(Cluster::default());
        let ringer = Arc::new(ringer);
        let ends = Self {
            status: watch::Sender::new(Arc::new(status)),
            config: watch::Sender::new(Arc::new(config)),
            events: broadcast::Sender::new(EVENT_BACKLOG),
            cluster,
            pulse: watch::Sender::new(Pulse {
                last_turn: Instant::now(),
                work: BTreeMap::new(),
                events: BTreeMap::new(),
            }),
            bell,
        };
        let channels = Channels {
            status: ends.status.subscribe(),
            config: ends.config.subscribe(),
            events: ends.events.clone(),
            cluster: ClusterInput {
                latest,
                bell: ringer,
            },
            pulse: ends.pulse.subscribe(),
        };
        Ok((ends, channels))
    }

    pub fn descriptor(&self) -> PollFd<'_> {
        PollFd::new(self.bell.as_fd(), PollFlags::POLLIN)
    }

    /// Empties the bell, and says whether the loop was asked to stop.
    pub fn drain(&self) -> bool {
        let mut message = [WAKE];
        while message != [STOP] && self.bell.recv(&mut message).is_ok() {}
        message == [STOP]
    }
}
