//! The records, and what the kernel says of their sandboxes.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use berth_dataplane::STATE_DIR;
use berth_dataplane::attachment::{Owner, Record};
use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::netlink::Kernel;
use berth_dataplane::sandbox::{Census, Liveness};
use berth_dataplane::store::{self, Lock, Stamp, Store};

use crate::reconcile::Pass;
use crate::reconcile::retry::Retry;

pub struct Roster {
    pub store: Store,
    /// Never older than a record that has a liveness.
    pub census: Census,
    entries: BTreeMap<String, Entry>,
    has_changed: bool,
    retry: RefCell<Retry>,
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
            has_changed: true,
            retry: RefCell::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Reads the records that were written since the last call.
    pub fn refresh(&mut self) -> anyhow::Result<()> {
        let listed: HashMap<_, _> = self.store.list()?.into_iter().collect();
        let known = self.entries.len();
        self.entries
            .retain(|name, entry| listed.get(name) == Some(&entry.stamp));
        self.has_changed |= self.entries.len() != known.max(listed.len());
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

    /// Writes `record` under the node lock, and says whether it could. A failure is reported and
    /// retried, and keeps no other pod from its repairs.
    pub fn save(&self, record: &Record, pass: &mut Pass<'_>) -> bool {
        let write = |_: &mut Pass<'_>| Ok(self.store.write(record.owner.as_str(), record)?);
        let saved = self.retry.borrow_mut().attempt(pass, write);
        if let Err(error) = &saved {
            pass.finding(Finding::new(
                "record-unwritten",
                Severity::Warning,
                record.to_string(),
                format!("berth cannot keep its ports and routes, as it cannot write {error}"),
                "make room in /run, or make it writable; the agent keeps trying",
            ));
        }
        saved.is_ok()
    }

    /// Takes a census and judges every sandbox by it. Returns the owners not judged before.
    pub fn judge(&mut self, kernel: &mut Kernel) -> anyhow::Result<Vec<Owner>> {
        self.census = Census::take(&mut kernel.routes)?;
        Ok(self.apply_census())
    }

    /// The same, by what has changed since the last census. An event may be yet to come, so that
    /// can only show that all is well: any other verdict takes a whole census.
    pub fn judge_changes(
        &mut self,
        kernel: &mut Kernel,
        links: &BTreeSet<u32>,
        namespaces: &BTreeSet<i32>,
    ) -> anyhow::Result<Vec<Owner>> {
        self.census.renew(&mut kernel.routes, links, namespaces)?;
        let is_plugged = |record: &Record| self.census.host_end(&record.sandbox).is_some();
        if self.all().all(is_plugged) {
            Ok(self.apply_census())
        } else {
            self.judge(kernel)
        }
    }

    fn apply_census(&mut self) -> Vec<Owner> {
        let mut newcomers = Vec::new();
        for entry in self.entries.values_mut() {
            let Ok(record) = &entry.record else { continue };
            let earlier = entry
                .liveness
                .replace(self.census.liveness(&record.sandbox));
            self.has_changed |= earlier != entry.liveness;
            newcomers.extend(earlier.is_none().then(|| record.owner.clone()));
        }
        newcomers
    }

    /// Whether a record or a verdict has changed since this was last asked.
    pub fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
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
