//! Keeps running pods right: restores their ports and routes, adopts those that started without
//! berth, and collects what dead ones left.

mod adopt;
mod collect;
mod graves;
mod mend;
mod monitors;
mod ports;
mod removal;
mod roster;

use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use berth_conflist::cache;
use berth_conflist::chain::Active;
use berth_conflist::entry::Entry;
use berth_dataplane::attachment::{Record, findings};
use berth_dataplane::hostport::{IPVS_LINK, flows};
use berth_dataplane::netlink::{Kernel, Link};
use berth_dataplane::watch::{Change, PodChange};
use nix::poll::PollFd;

use self::adopt::Strays;
use self::collect::Residents;
use self::graves::Graves;
use self::monitors::{Heard, Monitors};
pub use self::removal::{hand_back, remove_all};
use self::roster::Roster;
use super::{Cause, Pass, Patience, Reconciler};
use crate::config::Mode;
use crate::firewall::portmap::{self, Container};
use crate::host::folders::Folders;
use crate::status::Event;

/// For what raises no event.
const PATROL: Duration = Duration::from_secs(10);
/// While every change does.
const RESYNC: Duration = Duration::from_secs(300);
/// Of one and the same repair. A few firewall reloads in a row are no fight.
const PATIENCE: Patience = Patience {
    repairs: 30,
    within: Duration::from_secs(15),
};

pub struct Pods {
    kernel: Kernel,
    roster: Roster,
    monitors: Monitors,
    graves: Graves,
    strays: Strays,
    watched: Vec<PathBuf>,
    /// Pods' addresses that were seen without a record; portmap may have served them.
    unrecorded: HashSet<IpAddr>,
    portmap_has_rules: bool,
    /// Not so at the start or after a failure, which may have come between a repair and its flush.
    flows_are_flushed: bool,
    /// The last pass left something to report or retry, so the next may skip nothing.
    unsettled: bool,
    looked_everywhere: Instant,
}

/// berth's entry in the chain that new pods get.
struct Joined {
    network: String,
    entry: Entry,
    maps_ports: bool,
}

/// Where a pass has cause to look.
struct Scope {
    everything: bool,
    /// berth's entry may have changed.
    settings: bool,
    files: bool,
    /// The node's links, and the pods' namespaces, in which a link or an address has changed.
    links: BTreeSet<u32>,
    namespaces: BTreeSet<i32>,
    heard: Heard,
}

impl Scope {
    fn has_links(&self) -> bool {
        self.everything || !self.links.is_empty() || !self.namespaces.is_empty()
    }
}

impl Pods {
    pub fn new() -> anyhow::Result<Self> {
        Ok(Self {
            kernel: Kernel::open()?,
            roster: Roster::new(),
            monitors: Monitors::open(),
            graves: Graves::default(),
            strays: Strays::default(),
            watched: Vec::new(),
            unrecorded: HashSet::new(),
            portmap_has_rules: false,
            flows_are_flushed: false,
            unsettled: true,
            looked_everywhere: Instant::now(),
        })
    }

    fn keep(
        &mut self,
        scope: &Scope,
        folders: &Folders,
        pass: &mut Pass<'_>,
    ) -> anyhow::Result<()> {
        let joined = Joined::of(pass);
        let (mut unseen, mut adopted) = (HashSet::new(), HashSet::new());
        let had_ipvs = self.roster.census.link(IPVS_LINK).is_some();
        let mut suspects_portmap = scope.everything || scope.heard.portmap;
        if scope.files || scope.has_links() {
            self.roster.refresh()?;
            let cached = adopt::read_cache(&self.roster, &folders.cache)?;
            if scope.has_links() || self.roster.has_unjudged() || !cached.is_empty() {
                let Scope {
                    links, namespaces, ..
                } = scope;
                unseen.extend(
                    match scope.everything || !cached.is_empty() || self.monitors.is_deaf() {
                        true => self.roster.judge(&mut self.kernel)?,
                        false => self
                            .roster
                            .judge_changes(&mut self.kernel, links, namespaces)?,
                    },
                );
                suspects_portmap |= self.portmap_has_rules;
            }
            suspects_portmap |= self.has_lost_unrecorded();
            self.strays = Strays::find(&self.roster, &mut self.kernel, &cached, joined.as_ref())?;
            if let Some(joined) = &joined {
                adopted = self.strays.adopt(&mut self.roster, joined, pass)?;
            }
            if let Some(joined) = joined
                .as_ref()
                .filter(|_| scope.settings && pass.mode == Mode::Manage)
            {
                adopted.extend(adopt::take_over_ports(
                    &mut self.roster,
                    &folders.cache,
                    joined,
                    pass,
                )?);
            }
            if !adopted.is_empty() {
                unseen.extend(self.roster.judge(&mut self.kernel)?);
                suspects_portmap = true;
            }
        }
        let mut is_serving = true;
        // Under IPVS the table follows the node's addresses too.
        let has_new_services =
            scope.has_links() && (had_ipvs || self.roster.census.link(IPVS_LINK).is_some());
        if self.roster.take_change() || has_new_services || scope.heard.table || suspects_portmap {
            let were_flushed = std::mem::take(&mut self.flows_are_flushed);
            is_serving = ports::keep(&mut self.roster, &mut self.kernel, &adopted, pass)?;
            let manages = pass.mode == Mode::Manage;
            if manages && !were_flushed {
                let claims: Vec<_> = self.roster.live().into_iter().map(Record::claim).collect();
                flows::flush_leftovers(&mut self.kernel, &claims)?;
            }
            self.flows_are_flushed = manages;
        }
        for record in self.roster.alive() {
            let is_due = scope.everything || unseen.contains(&record.owner);
            let veth = self.roster.census.host_end(&record.sandbox);
            if let Some(finding) = findings::unplugged(record, &self.roster.census) {
                pass.finding(finding);
            }
            let socket = &mut self.kernel.routes;
            let mut mended = Ok(());
            if is_due || veth.is_some_and(|veth| has_changed(veth, pass)) {
                mended = mend::host_side(&self.roster, socket, record, pass);
            }
            if is_due || veth.is_some_and(|veth| scope.heard.concerns(veth)) {
                let wanted = match joined
                    .as_ref()
                    .filter(|joined| joined.network == record.network)
                {
                    Some(joined) => record.applicable(&joined.entry.routes),
                    None => record.routes.clone(),
                };
                let is_new = adopted.contains(&record.owner);
                mended = mended.and(mend::routes(
                    &self.roster,
                    socket,
                    record,
                    wanted,
                    is_new,
                    pass,
                ));
            }
            // A pod that was deleted under the repair is no fault.
            if let Err(error) = mended
                && veth.is_none_or(|veth| socket.link(veth.index).is_ok_and(|link| link.is_some()))
            {
                pass.finding(mend::failure(record, &error));
                pass.again_in(PATROL);
            }
        }
        if suspects_portmap {
            self.collect(
                is_serving && joined.is_some_and(|joined| joined.maps_ports),
                pass,
            )?;
        }
        self.graves
            .tend(&self.roster, &mut self.kernel, &self.strays, pass)
    }

    /// Such a pod may leave elements that no record tells of, or rules in the legacy iptables
    /// backend, which raises no event.
    fn has_lost_unrecorded(&mut self) -> bool {
        let census = &self.roster.census;
        let is_lost = self
            .unrecorded
            .iter()
            .any(|address| !census.is_in_use(*address));
        self.unrecorded = census.addresses().collect();
        for address in self.roster.all().flat_map(|record| record.sandbox.ips()) {
            self.unrecorded.remove(&address);
        }
        is_lost
    }

    fn collect(&mut self, berth_serves: bool, pass: &mut Pass<'_>) -> anyhow::Result<()> {
        let survey = portmap::survey();
        collect::unreadable(&survey).for_each(|finding| pass.finding(finding));
        self.portmap_has_rules = !survey.containers.is_empty();
        if !self.portmap_has_rules {
            return Ok(());
        }
        let manages = pass.mode == Mode::Manage;
        let residents = Residents::new(
            &self.roster,
            &self.strays,
            &mut self.kernel,
            berth_serves && manages,
        )?;
        let needless = residents.needless(&survey);
        let kept = survey.containers.iter();
        collect::report_shadows(
            kept.filter(|container| {
                !needless
                    .iter()
                    .any(|other| std::ptr::eq(*other, *container))
            }),
            pass,
        );
        if !manages {
            needless
                .iter()
                .for_each(|container| pass.finding(collect::stale_rules(container)));
        } else if !needless.is_empty() && pass.may_repair("portmap's rules", PATIENCE) {
            residents.remove(&mut self.kernel, &needless)?;
            self.portmap_has_rules = needless.len() < survey.containers.len();
            for container in needless
                .iter()
                .filter(|container| residents.is_dead(container))
            {
                let Container { id, table, .. } = container;
                let message =
                    format!("removed portmap's rules in {table} for the dead container {id}");
                pass.event(Event::normal("Collected", message));
            }
        }
        Ok(())
    }

    fn scope(&mut self, pass: &Pass<'_>) -> Scope {
        self.monitors.drain();
        let heard = self.monitors.take();
        let is_wide =
            |cause| [Cause::Resync, Cause::Config, Cause::Facts, Cause::Timer].contains(cause);
        let everything = self.unsettled
            || pass.causes.iter().any(is_wide)
            || heard.pods.contains(&PodChange::Lost);
        let links = pass.changes.iter().filter_map(|change| match change {
            Change::Link(index) | Change::Address(index) => Some(*index),
            _ => None,
        });
        let namespaces = heard.pods.iter().filter_map(|change| match change {
            PodChange::Link(id) => Some(*id),
            _ => None,
        });
        Scope {
            everything,
            settings: [Cause::Facts, Cause::Resync, Cause::Timer]
                .iter()
                .any(|cause| pass.causes.contains(cause)),
            files: pass.causes.contains(&Cause::Files),
            links: links.collect(),
            namespaces: namespaces.collect(),
            heard,
        }
    }
}

impl Reconciler for Pods {
    fn name(&self) -> &'static str {
        "pods"
    }

    fn causes(&self) -> &'static [Cause] {
        &[Cause::Network, Cause::Facts]
    }

    fn folders(&self) -> Vec<PathBuf> {
        self.watched.clone()
    }

    fn descriptors(&self) -> Vec<PollFd<'_>> {
        self.monitors.descriptors()
    }

    fn drain(&mut self) -> bool {
        self.monitors.drain()
    }

    fn resync(&self) -> Duration {
        RESYNC
    }

    fn reconcile(&mut self, pass: &mut Pass<'_>) -> anyhow::Result<()> {
        let scope = self.scope(pass);
        self.unsettled = true;
        let folders = Folders::discover(pass.flags)?;
        self.watched = cache::folders(&folders.cache);
        self.watched.push(self.roster.store.records_folder());
        if pass.mode == Mode::Remove {
            // The chain's reconciler leads a removal; what it has yet to remove is counted here.
            self.roster.refresh()?;
            pass.facts.pods.attached = self.roster.all().count();
            pass.facts.ports.retain(|_| !self.roster.is_empty());
            return Ok(());
        }
        if scope.everything {
            self.looked_everywhere = Instant::now();
        }
        self.keep(&scope, &folders, pass)?;
        pass.facts.pods.attached = self.roster.live().len();
        self.unsettled = !pass.report.findings.is_empty() || pass.report.again.is_some();

        let deaf = self.monitors.refusals().cloned();
        self.roster
            .unreadable()
            .chain(deaf)
            .for_each(|finding| pass.finding(finding));
        // A pod that no veth leads to, such as macvlan's, raises no event on the node.
        let is_silent = |record: &Record| self.roster.census.host_end(&record.sandbox).is_none();
        if self.monitors.is_deaf() || self.roster.live().into_iter().any(is_silent) {
            pass.again_at(self.looked_everywhere + PATROL);
        }
        Ok(())
    }
}

impl Joined {
    /// `None` unless the chain holds an entry that berth can honour.
    fn by(active: &Active) -> Option<Self> {
        Some(Self {
            network: active.network.clone(),
            entry: Entry::parse(active.berth()?).ok()?,
            maps_ports: active.berth_maps_ports(),
        })
    }

    fn of(pass: &Pass<'_>) -> Option<Self> {
        let active = pass.facts.chain.active.as_ref()?;
        let joined = Self::by(active).filter(|_| pass.facts.chain.holds_berth);
        // Observe mode reports the pods that it would adopt.
        let would_be = || Self {
            network: active.network.clone(),
            entry: Entry::default(),
            maps_ports: false,
        };
        joined.or_else(|| (pass.mode == Mode::Observe).then(would_be))
    }
}

fn has_changed(veth: &Link, pass: &Pass<'_>) -> bool {
    let changes = [
        Change::Link(veth.index),
        Change::Address(veth.index),
        Change::Route(Some(veth.index)),
    ];
    changes.iter().any(|change| pass.changes.contains(change))
}

/// An event on the record's pod.
fn event(reason: &'static str, record: &Record, what: impl Display) -> Event {
    Event::normal(reason, format!("{record}: {what}")).on_pod(record.pod.clone())
}
