//! Pods that started before berth, or past it, get a record from the runtime's cache.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use berth_conflist::cache::{self, Cached};
use berth_conflist::entry::Entry;
use berth_dataplane::attachment::{Owner, Record, Request};
use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::gate::since_boot;
use berth_dataplane::netlink::Kernel;
use berth_dataplane::sandbox::Liveness;

use super::roster::Roster;
use super::{Joined, event};
use crate::config::Mode;
use crate::reconcile::Pass;

/// Some file systems keep whole seconds.
const CLOCK_SLACK: Duration = Duration::from_secs(2);

/// The sandboxes in the runtime's cache that have no record and no DEL, newest first.
#[derive(Default)]
pub struct Strays(pub Vec<Stray>);

pub struct Stray {
    /// As it would be stored.
    pub record: Record,
    pub liveness: Liveness,
}

/// The cache's files that neither a record nor a DEL accounts for.
pub fn read_cache(roster: &Roster, folder: &Path) -> anyhow::Result<Vec<Cached>> {
    let mut cached = read_cache_except(roster.all(), folder);
    cached.retain(|cached| roster.get(&owner(cached)).is_none());
    if !cached.is_empty() {
        let released = roster.store.released()?;
        cached.retain(|cached| !released.contains(owner(cached).digest()));
    }
    Ok(cached)
}

/// Gives berth the ports of the pods that it attached before its entry took hostPorts.
pub fn take_over_ports(
    roster: &mut Roster,
    folder: &Path,
    joined: &Joined,
    pass: &mut Pass<'_>,
) -> anyhow::Result<Vec<Owner>> {
    let is_portless =
        |record: &Record| record.mappings.is_empty() && record.network == joined.network;
    let mut owners = Vec::new();
    if !joined.maps_ports || !roster.alive().any(is_portless) {
        return Ok(owners);
    }
    for cached in read_cache_except(roster.all().filter(|record| !is_portless(record)), folder) {
        if let Some(record) = roster
            .get(&owner(&cached))
            .filter(|record| is_portless(record))
            && !cached.mappings.is_empty()
            && let Some(_lock) = roster.lock_for(record)?
        {
            let record = Record {
                portmap_ran: cached.portmap().is_some(),
                mappings: cached.mappings,
                policy: joined.entry.policy.clone(),
                ..record.clone()
            };
            if roster.save(&record, pass) {
                pass.event(event("Adopted", &record, "berth now maps its hostPorts"));
                owners.push(record.owner);
            }
        }
    }
    roster.refresh()?;
    Ok(owners)
}

fn read_cache_except<'a>(known: impl Iterator<Item = &'a Record>, folder: &Path) -> Vec<Cached> {
    let names = known
        .map(|record| cache::file_name(&record.network, &record.container, &record.sandbox.ifname));
    cache::list_except(folder, &names.collect()).attachments
}

fn owner(cached: &Cached) -> Owner {
    Owner::of(&cached.container_id, &cached.ifname)
}

impl Strays {
    /// Judges `cached` by a census that was taken after it was read.
    pub fn find(
        roster: &Roster,
        kernel: &mut Kernel,
        cached: &[Cached],
        joined: Option<&Joined>,
    ) -> anyhow::Result<Self> {
        if cached.is_empty() {
            return Ok(Self::default());
        }
        let released = roster.store.released()?;
        // A file that has gone was at the end of a DEL.
        let dated = cached
            .iter()
            .filter_map(|cached| Some((modified(&cached.file)?, cached)));
        let mut dated: Vec<_> = dated
            .filter(|(_, cached)| !released.contains(owner(cached).digest()))
            .collect();
        dated.sort_by_key(|(written, _)| Reverse(*written));

        // Calico names a veth after its pod, so an old sandbox's file can describe the new one's.
        let census = &roster.census;
        let link_of = |record: &Record| Some(census.host_end(&record.sandbox)?.index);
        let mut taken: HashSet<_> = roster.live().into_iter().filter_map(link_of).collect();
        let mut strays = Vec::new();
        for (written, cached) in dated {
            let mut record = record(cached, written, joined);
            let netns = census.locate(&mut kernel.routes, &record.sandbox);
            // One clock dates both files, however it has been set since.
            let predates = |netns| modified(netns).is_some_and(|made| written + CLOCK_SLACK < made);
            let is_unnamed = record.sandbox.netns.is_none();
            let is_old = record.sandbox.is_unmounted()
                || (is_unnamed && netns.as_deref().is_some_and(predates));
            let liveness = if is_old || link_of(&record).is_some_and(|link| !taken.insert(link)) {
                Liveness::Dead
            } else {
                match census.liveness(&record.sandbox) {
                    // Nothing but its date, which a clock step can fake, says that it is old.
                    Liveness::Alive if netns.is_none() && record.claimed.is_zero() => {
                        Liveness::Unknown
                    }
                    liveness => liveness,
                }
            };
            if liveness == Liveness::Alive && netns.is_some() {
                record.sandbox.netns = netns;
            }
            strays.push(Stray { record, liveness });
        }
        Ok(Self(strays))
    }

    /// Records the live ones of the network that berth has joined, and returns them.
    pub fn adopt(
        &mut self,
        roster: &mut Roster,
        joined: &Joined,
        pass: &mut Pass<'_>,
    ) -> anyhow::Result<HashSet<Owner>> {
        let mut adopted = HashSet::new();
        let is_adoptable = |stray: &Stray| {
            stray.liveness == Liveness::Alive && stray.record.network == joined.network
        };
        if pass.mode == Mode::Observe {
            for Stray { record, .. } in self.0.iter().filter(|stray| is_adoptable(stray)) {
                let (evidence, remedy) = (
                    "it started without berth",
                    "manage mode adopts it, with no restart",
                );
                pass.finding(Finding::new(
                    "pod-unadopted",
                    Severity::Info,
                    record.to_string(),
                    evidence,
                    remedy,
                ));
            }
            return Ok(adopted);
        }
        if !self.0.iter().any(is_adoptable) {
            return Ok(adopted);
        }
        let _lock = roster.lock()?;
        let released = roster.store.released()?;
        self.0.retain(|stray @ Stray { record, .. }| {
            if !is_adoptable(stray) {
                return true;
            }
            if roster.get(&record.owner).is_some() || released.contains(record.owner.digest()) {
                return false;
            }
            let is_saved = roster.save(record, pass);
            if is_saved {
                let what = "it started without berth, and was adopted";
                pass.event(event("Adopted", record, what));
                adopted.insert(record.owner.clone());
            }
            !is_saved
        });
        roster.refresh()?;
        Ok(adopted)
    }

    /// Those that the runtime started in this boot and that have no network.
    pub fn dead(&self) -> impl Iterator<Item = &Record> {
        let dead = self
            .0
            .iter()
            .filter(|stray| stray.liveness == Liveness::Dead);
        dead.map(|stray| &stray.record)
            .filter(|record| !record.claimed.is_zero())
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|file| file.modified()).ok()
}

/// A file from the future predates a step of the clock, so it counts as the oldest.
fn age(written: SystemTime) -> Duration {
    written.elapsed().unwrap_or(Duration::MAX)
}

fn record(cached: &Cached, written: SystemTime, joined: Option<&Joined>) -> Record {
    let mut request = Request::from(cached);
    if !joined.is_some_and(|joined| joined.maps_ports) {
        request.mappings.clear();
    }
    Record {
        // A pod claimed its ports when it started, not now.
        claimed: since_boot().saturating_sub(age(written)),
        portmap_ran: cached.portmap().is_some(),
        ..Record::new(
            request,
            joined.map_or(&Entry::default(), |joined| &joined.entry),
        )
    }
}
