//! The records, and what the kernel says of their sandboxes.

use std::collections::{BTreeMap, HashMap};

use berth_dataplane::STATE_DIR;
use berth_dataplane::attachment::{Owner, Record};
use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::netlink::Kernel;
use berth_dataplane::sandbox::{Census, Liveness};
use berth_dataplane::store::{self, Lock, Stamp, Store};

pub struct Roster {
    pub store: Store,
    /// Never older than a record that has a liveness.
    pub census: Census,
    entries: BTreeMap<String, Entry>,
}

struct Entry {
    stamp: Stamp,
    record: store::Result<Record>,
    /// `None` until a census has been taken since the record was read.
    liveness: Option<Liveness>,
}

impl Roster {
    pub fn new() -> Self {
        Self {
            store: Store::at(STATE_DIR),
            census: Census::default(),
            entries: BTreeMap::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Reads the records that were written since the last call.
    pub fn refresh(&mut self) -> anyhow::Result<()> {
        let listed: HashMap<_, _> = self.store.list()?.into_iter().collect();
        self.entries
            .retain(|name, entry| listed.get(name) == Some(&entry.stamp));
        for (name, stamp) in listed {
            if !self.entries.contains_key(&name)
                && let Some(record) = self.store.read(&name).transpose()
            {
                self.entries.insert(
                    name,
                    Entry {
                        stamp,
                        record,
                        liveness: None,
                    },
                );
            }
        }
        Ok(())
    }

    /// Takes the node lock, and catches up with what was done while it was free.
    pub fn lock(&mut self) -> anyhow::Result<Lock> {
        let lock = self.store.lock()?;
        self.refresh()?;
        Ok(lock)
    }

    /// Takes the node lock if `record` is still what the store holds.
    pub fn lock_for(&self, record: &Record) -> anyhow::Result<Option<Lock>> {
        let lock = self.store.lock()?;
        let current: Option<Record> = self.store.read(record.owner.as_str())?;
        Ok((current.as_ref() == Some(record)).then_some(lock))
    }

    /// Takes a census and judges every sandbox by it. Returns the owners not judged before.
    pub fn judge(&mut self, kernel: &mut Kernel) -> anyhow::Result<Vec<Owner>> {
        self.census = Census::take(&mut kernel.routes)?;
        let mut newcomers = Vec::new();
        for entry in self.entries.values_mut() {
            if let Ok(record) = &entry.record
                && entry
                    .liveness
                    .replace(self.census.liveness(&record.sandbox))
                    .is_none()
            {
                newcomers.push(record.owner.clone());
            }
        }
        Ok(newcomers)
    }

    pub fn has_unjudged(&self) -> bool {
        self.with(|liveness| liveness.is_none()).next().is_some()
    }

    pub fn get(&self, owner: &Owner) -> Option<&Record> {
        self.entries.get(owner.as_str())?.record.as_ref().ok()
    }

    pub fn all(&self) -> impl Iterator<Item = &Record> {
        self.with(|_| true)
    }

    /// The records of sandboxes not known to be dead, oldest claim first.
    pub fn live(&self) -> Vec<&Record> {
        let mut live: Vec<_> = self
            .with(|liveness| liveness != Some(Liveness::Dead))
            .collect();
        live.sort_by_key(|record| record.claimed);
        live
    }

    pub fn alive(&self) -> impl Iterator<Item = &Record> {
        self.with(|liveness| liveness == Some(Liveness::Alive))
    }

    pub fn dead(&self) -> impl Iterator<Item = &Record> {
        self.with(|liveness| liveness == Some(Liveness::Dead))
    }

    pub fn unreadable(&self) -> impl Iterator<Item = Finding> {
        let errors = self
            .entries
            .values()
            .filter_map(|entry| entry.record.as_ref().err());
        errors.map(|error| {
            Finding::new(
                "record-unreadable",
                Severity::Warning,
                error.path.to_string_lossy(),
                format!(
                    "{}; its pod keeps its ports, but berth cannot restore them",
                    error.cause
                ),
                "delete the pod, or this file if the pod is gone",
            )
        })
    }

    fn with(&self, wanted: impl Fn(Option<Liveness>) -> bool) -> impl Iterator<Item = &Record> {
        let entries = self
            .entries
            .values()
            .filter(move |entry| wanted(entry.liveness));
        entries.filter_map(|entry| entry.record.as_ref().ok())
    }
}
