//! Pods that started before berth, or past it, get a record from the runtime's cache.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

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

/// The sandboxes in the runtime's cache that have no record and no DEL, newest first.
#[derive(Default)]
pub struct Strays(pub Vec<Stray>);

pub struct Stray {
    /// As it would be stored.
    pub record: Record,
    pub liveness: Liveness,
}

/// The cache's files that no record accounts for.
pub fn read_cache(roster: &Roster, folder: &Path) -> Vec<Cached> {
    let name = |record: &Record| {
        cache::file_name(&record.network, &record.container, &record.sandbox.ifname)
    };
    let mut cached = cache::list_except(folder, &roster.all().map(name).collect()).attachments;
    cached.retain(|cached| {
        roster
            .get(&Owner::of(&cached.container_id, &cached.ifname))
            .is_none()
    });
    cached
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
        let mut records: Vec<_> = cached
            .iter()
            .filter_map(|cached| record(cached, joined))
            .collect();
        records.retain(|record| !released.contains(record.owner.digest()));
        records.sort_by_key(|record| std::cmp::Reverse(record.claimed));

        // Calico names a veth after its pod, so an old sandbox's file can describe the new one's.
        let link_of = |record: &Record| Some(roster.census.host_end(&record.sandbox)?.index);
        let mut taken: HashSet<_> = roster.live().into_iter().filter_map(link_of).collect();
        let mut strays = Vec::new();
        for record in records {
            let sandbox = &record.sandbox;
            // Without a namespace to tell by, a file from an earlier boot is that boot's.
            let is_old =
                sandbox.is_unmounted() || (sandbox.netns.is_none() && record.claimed.is_zero());
            let liveness = match is_old || link_of(&record).is_some_and(|link| !taken.insert(link))
            {
                true => Liveness::Dead,
                false => roster.census.liveness(sandbox),
            };
            strays.push(Stray { record, liveness });
        }
        for Stray { record, .. } in strays
            .iter_mut()
            .filter(|stray| stray.liveness == Liveness::Alive)
        {
            let found = roster.census.locate(&mut kernel.routes, &record.sandbox);
            record.sandbox.netns = found.or(record.sandbox.netns.take());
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
        if pass.mode != Mode::Manage {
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
        for Stray { record, .. } in self.0.extract_if(.., |stray| is_adoptable(stray)) {
            if roster.get(&record.owner).is_none() && !released.contains(record.owner.digest()) {
                roster.store.write(record.owner.as_str(), &record)?;
                pass.event(event(
                    "Adopted",
                    &record,
                    "it started without berth, and was adopted",
                ));
                adopted.insert(record.owner);
            }
        }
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

/// `None` if the file has gone, as it does at the end of a DEL.
fn record(cached: &Cached, joined: Option<&Joined>) -> Option<Record> {
    let age = fs::metadata(&cached.file)
        .and_then(|file| file.modified())
        .ok()?
        .elapsed();
    let request = Request {
        container: &cached.container_id,
        ifname: &cached.ifname,
        netns: cached.netns.as_ref().map(PathBuf::from),
        network: &cached.network,
        pod: cached.pod.clone(),
        result: &cached.result,
        mappings: match joined {
            Some(joined) if joined.maps_ports => cached.mappings.clone(),
            _ => Vec::new(),
        },
    };
    Some(Record {
        // A pod claimed its ports when it started, not now.
        claimed: since_boot().saturating_sub(age.unwrap_or(Duration::ZERO)),
        portmap_ran: cached.portmap().is_some(),
        ..Record::new(
            request,
            joined.map_or(&Entry::default(), |joined| &joined.entry),
        )
    })
}
