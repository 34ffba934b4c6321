//! The agent's only loop: sleep on the watchers, run what is due, publish.

mod channels;
mod lock;
mod node;
mod publish;
mod reload;
mod schedule;
mod systemd;

use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use berth_dataplane::finding::Finding;
use berth_dataplane::watch::{self, Network};
use nix::poll::PollFd;

use crate::config::{Config, Flags, Mode};
use crate::reconcile::{Cause, Cluster};
use crate::state;
use crate::status::{Event, Status, Timeline};
use channels::Ends;
pub use channels::{Channels, ClusterInput, Pulse};
pub use lock::InstanceLock;
use node::Node;
pub use node::Work;
use publish::Publisher;
use reload::ConfigFile;
use schedule::Schedule;

/// One pass of every reconciler in `mode`. Refused while an agent runs.
///
/// The status's timeline holds what this pass did.
pub fn once(flags: &Flags, mode: Mode) -> anyhow::Result<Status> {
    let config = Config {
        mode,
        ..Config::load(flags.config.as_deref())?
    };
    let _lock = InstanceLock::take()?;
    let mut node = Node::new(flags, Arc::new(config), Cluster::default())?;
    node.run_due();
    if mode == Mode::Remove {
        Timeline::remove_file().context("cannot remove the timeline's file")?;
    }
    let status = node.status([]);
    Ok(Status {
        boot_id: state::boot_id(),
        timeline: node.events,
        ..status
    })
}

/// An agent that has its config and the node's lock, and has changed nothing yet.
pub struct Runner {
    flags: Flags,
    lock: InstanceLock,
    config_file: Option<ConfigFile>,
    /// When to look at the config file and the lock.
    upkeep: Schedule,
    network: Network,
    ends: Ends,
}

/// Whose descriptor woke the loop.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Tasks,
    Network,
    ConfigFile,
    Folders(usize),
    Monitor(usize),
}

impl Runner {
    pub fn new(flags: &Flags) -> anyhow::Result<(Self, Channels)> {
        let (config_file, config) = flags
            .config
            .as_deref()
            .map(ConfigFile::open)
            .transpose()?
            .unzip();
        let config = config.unwrap_or_default();
        let starting = Status {
            reasons: vec!["the agent is starting".to_owned()],
            mode: config.mode,
            boot_id: state::boot_id(),
            ..Status::default()
        };
        let (ends, channels) = Ends::new(config, starting)?;
        let runner = Self {
            flags: flags.clone(),
            lock: InstanceLock::take()?,
            config_file,
            upkeep: Schedule::new(Instant::now()),
            network: Network::open().context("cannot subscribe to rtnetlink")?,
            ends,
        };
        Ok((runner, channels))
    }

    /// Runs until [`Channels::stop`]. Stopping undoes nothing.
    pub fn run(mut self) -> anyhow::Result<()> {
        let config = Arc::clone(&self.ends.config.borrow());
        let cluster = self.ends.cluster.borrow().clone();
        let mut node = Node::new(&self.flags, config, cluster)?;
        let mut publisher = Publisher::new();
        let version = env!("CARGO_PKG_VERSION");
        let started = format!("berth-agent {version} started in {} mode", node.mode());
        node.events.push(Event::normal("AgentStarted", started));
        loop {
            let kept_up = self.upkeep.due() <= Instant::now();
            if kept_up {
                self.keep_up(&mut node)?;
            }
            let heard = self.hear_cluster(&mut node);
            let ran = node.run_due();
            for &index in &ran {
                let slot = &mut node.slots[index];
                slot.schedule
                    .watch(&slot.reconciler.folders(), Instant::now());
            }
            if kept_up || heard || !ran.is_empty() {
                let own = self.own_findings(&node);
                publisher.publish(&mut node, own, &self.ends);
            }
            for source in self.sleep(&node)? {
                if source == Source::Tasks && self.ends.drain() {
                    systemd::notify("STOPPING=1");
                    return Ok(());
                }
                self.drain(source, &mut node);
            }
        }
    }

    fn keep_up(&mut self, node: &mut Node) -> anyhow::Result<()> {
        let now = Instant::now();
        self.upkeep.begin(now, reload::RESYNC);
        self.upkeep.end(now, None, false);
        self.lock.renew()?;
        systemd::notify("WATCHDOG=1");
        let Some(file) = &mut self.config_file else {
            return Ok(());
        };
        self.upkeep.watch(&file.folders(), now);
        if let Some(config) = file.reload().filter(|config| *config != *node.config) {
            node.config = Arc::new(config);
            node.events
                .push(Event::normal("ConfigReloaded", "a new config is in force"));
            node.wake(Cause::Config);
            self.ends.config.send_replace(Arc::clone(&node.config));
        }
        Ok(())
    }

    /// Takes what Kubernetes says now, and tells whether that is new.
    fn hear_cluster(&self, node: &mut Node) -> bool {
        let latest = self.ends.cluster.borrow();
        if *latest == node.cluster {
            return false;
        }
        let mode = node.mode();
        node.cluster = latest.clone();
        node.wake(Cause::Cluster);
        if node.mode() != mode {
            node.wake(Cause::Config);
        }
        true
    }

    fn own_findings(&self, node: &Node) -> Vec<Finding> {
        let refusal = self
            .config_file
            .as_ref()
            .and_then(|file| file.refusal.clone());
        let schedules = node.slots.iter().map(|slot| &slot.schedule);
        let unwatched = schedules
            .chain([&self.upkeep])
            .find_map(|each| each.unwatched.clone());
        refusal.into_iter().chain(unwatched).collect()
    }

    fn sleep(&self, node: &Node) -> anyhow::Result<Vec<Source>> {
        let mut polled = vec![
            (Source::Tasks, self.ends.descriptor()),
            (Source::Network, self.network.descriptor()),
        ];
        polled.extend(
            self.upkeep
                .folders
                .descriptor()
                .map(|fd| (Source::ConfigFile, fd)),
        );
        let mut due = self.upkeep.due();
        for (index, slot) in node.slots.iter().enumerate() {
            due = due.min(slot.schedule.due());
            let folders = slot.schedule.folders.descriptor();
            polled.extend(folders.map(|fd| (Source::Folders(index), fd)));
            let monitors = slot.reconciler.descriptors().into_iter();
            polled.extend(monitors.map(|fd| (Source::Monitor(index), fd)));
        }
        let (sources, mut descriptors): (Vec<Source>, Vec<PollFd<'_>>) = polled.into_iter().unzip();
        watch::sleep(
            &mut descriptors,
            due.saturating_duration_since(Instant::now()),
        )?;
        let mut ready: Vec<Source> = std::iter::zip(sources, &descriptors)
            .filter_map(|(source, descriptor)| watch::is_ready(descriptor).then_some(source))
            .collect();
        ready.dedup();
        Ok(ready)
    }

    fn drain(&mut self, source: Source, node: &mut Node) {
        let now = Instant::now();
        match source {
            Source::Network => {
                let changes = self.network.drain();
                for slot in &mut node.slots {
                    if slot.reconciler.causes().contains(&Cause::Network) {
                        slot.schedule.note(&changes, now);
                    }
                }
            }
            Source::ConfigFile if self.upkeep.folders.drain() => {
                self.upkeep.wake(Cause::Files, now)
            }
            Source::Folders(index) if node.slots[index].schedule.folders.drain() => {
                node.slots[index].schedule.wake(Cause::Files, now);
            }
            Source::Monitor(index) if node.slots[index].reconciler.drain() => {
                node.slots[index].schedule.wake(Cause::Monitor, now);
            }
            _ => {}
        }
    }
}
