//! The difference between the claims and the table. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use berth_conflist::entry::Protocol;

use super::claims::Wanted;
use super::flows::Stale;
use super::layout::{self, Loopback};
use super::observe::Observed;
use super::slot::{Port, Role, Slot, decode_target};
use super::{Reach, TABLE};
use crate::netlink::Family;
use crate::netlink::nft::{Change, Element, Extent, Layout, LayoutPlan, Value};

#[derive(Debug, Default)]
pub struct Plan {
    pub(super) changes: Vec<Change>,
    pub(super) deleted: Vec<Slot>,
    /// Whether the claims account for every live pod in the table.
    pub speaks_for_all: bool,
    /// Whether chains, rules or sets that the claims need are missing or differ.
    pub rebuilds: bool,
    /// The ports that do not lead to their winners.
    pub wrong: BTreeMap<Port, Wrong>,
    /// The UDP flows that would outlive the change.
    pub stale: BTreeSet<Stale>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wrong {
    pub winner: String,
    /// Where the port leads instead, if another owner has it.
    pub rival: Option<SocketAddr>,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// Names what is broken, alike each time that the same thing is; `None` if nothing is.
    pub fn damage(&self) -> Option<String> {
        match self.changes.first().filter(|_| self.rebuilds) {
            Some(first) => Some(format!("table inet {TABLE} ({first})")),
            None => self
                .wrong
                .keys()
                .next()
                .map(|port| format!("hostPort {port}")),
        }
    }
}

pub(super) fn plan(
    wanted: &Wanted<'_>,
    reach: &Reach<'_>,
    observed: &Observed,
    loopback: Loopback,
) -> Plan {
    if wanted.elements.is_empty() && observed.layout.is_none() && observed.elements.is_empty() {
        let speaks_for_all = true;
        return Plan {
            speaks_for_all,
            ..Plan::default()
        };
    }
    let strangers = strangers(reach, observed);
    let is_strangers = |element: &Element| {
        element
            .comment
            .as_deref()
            .is_some_and(|owner| strangers.contains(owner))
    };
    let bare = Element {
        value: Value::Nothing,
        comment: None,
        expiring: false,
    };
    let services = observed.services.iter().copied().map(Slot::Spared);
    let shared: BTreeMap<_, _> = (services.chain(host_ips(wanted, reach, observed)))
        .map(|slot| (slot, bare.clone()))
        .collect();
    let wish = |slot| wanted.elements.get(slot).or(shared.get(slot));

    let speaks_for_all = matches!(reach, Reach::Node { .. }) && strangers.is_empty();
    let mut plan = Plan {
        speaks_for_all,
        ..Plan::default()
    };
    let mut deleted = BTreeMap::<_, Vec<_>>::new();
    for (slot, found) in &observed.elements {
        let is_evicted = slot.port().is_some_and(|port| {
            wanted
                .elements
                .contains_key(&Slot::Target(port.on_every_address()))
        });
        let may_go = match reach {
            _ if found.expiring => wish(slot).is_some(),
            Reach::Owner { owner, .. } => {
                let is_service = matches!(slot, Slot::Spared(_)) && !observed.services.is_empty();
                wish(slot).is_some()
                    || is_evicted
                    || is_service
                    || found.comment.as_deref() == Some(owner)
            }
            Reach::Node { .. } => !is_strangers(found),
        };
        if wish(slot) != Some(found) && may_go {
            deleted.entry(slot.set()).or_default().push(slot.key());
            plan.deleted.push(*slot);
            plan.note_deleted(*slot, found, wanted);
        }
    }
    let mut added = BTreeMap::<_, Vec<_>>::new();
    for (slot, element) in wanted.elements.iter().chain(&shared) {
        if observed
            .elements
            .get(slot)
            .is_none_or(|found| found != element && !is_strangers(found))
        {
            added
                .entry(slot.set())
                .or_default()
                .push((slot.key(), element.clone()));
            if let Some(port) = slot.port() {
                plan.note_wrong(port, element, observed.elements.get(&Slot::Target(port)));
            }
        }
    }

    let layout = match reach {
        Reach::Owner { .. }
            if wanted.elements.is_empty()
                || observed.layout.as_ref().is_some_and(Layout::suffices) =>
        {
            LayoutPlan::default()
        }
        _ => {
            let table = layout::table(loopback, wanted.policies.iter().copied(), &wanted.subnets);
            let steps = |extent| {
                let mut steps = table.plan(observed.layout.as_ref(), extent);
                steps
                    .build
                    .retain(|change| !Family::BOTH.map(add_host_ips).contains(change));
                steps
            };
            let needed = steps(Extent::AtLeast);
            plan.rebuilds = !needed.build.is_empty();
            // A stranger's policy and subnet are not known, so nothing shared may be pruned.
            if speaks_for_all {
                steps(Extent::Exactly)
            } else {
                needed
            }
        }
    };
    for (slot, element) in &wanted.elements {
        if let (Slot::Target(port), Some(target)) = (slot, target_of(element))
            && port.protocol == Protocol::Udp
            && (plan.rebuilds || plan.wrong.contains_key(port))
        {
            plan.stale.insert(Stale::Bypassing(*port, target));
        }
    }
    plan.changes = layout.build;
    // Packets do without these sets, so a table that lacks them is not damaged.
    let is_unlisted = |family: &Family| {
        let all = Slot::all_host_ips(*family);
        shared.contains_key(&all) && !observed.elements.contains_key(&all)
    };
    plan.changes.extend(
        Family::BOTH
            .into_iter()
            .filter(is_unlisted)
            .map(add_host_ips),
    );
    (plan.changes).extend(
        deleted
            .into_iter()
            .map(|(set, keys)| Change::DeleteElements(set, keys)),
    );
    (plan.changes).extend(
        added
            .into_iter()
            .map(|(set, elements)| Change::AddElements(set, elements)),
    );
    plan.changes.extend(layout.prune);
    plan
}

fn add_host_ips(family: Family) -> Change {
    Change::AddSet(Role::HostIps.set(family))
}

/// The addresses that claims name, in each family of which enough has been read to tell.
fn host_ips(wanted: &Wanted<'_>, reach: &Reach<'_>, observed: &Observed) -> BTreeSet<Slot> {
    let mut families: BTreeSet<_> = wanted.elements.keys().map(|slot| slot.place().1).collect();
    if matches!(reach, Reach::Node { .. }) {
        families.extend(observed.elements.keys().map(|slot| slot.place().1));
    }
    let standing = observed
        .elements
        .iter()
        .filter(|(_, found)| !found.expiring);
    let named = (wanted.elements.iter().chain(standing)).filter_map(|(slot, _)| {
        slot.port()
            .filter(|port| families.contains(&port.family))?
            .address
    });
    let all = families.iter().copied().map(Slot::all_host_ips);
    named.map(Slot::HostIp).chain(all).collect()
}

/// The owners in the table that the goal does not speak for, and whose claim may be the newest.
fn strangers<'a>(reach: &Reach<'_>, observed: &'a Observed) -> BTreeSet<&'a str> {
    let Reach::Node { is_stranger } = reach else {
        return BTreeSet::new();
    };
    let owners = observed.elements.values().filter_map(|element| {
        let owner = element.comment.as_deref().filter(|_| !element.expiring)?;
        is_stranger(owner, target_of(element)?.ip()).then_some(owner)
    });
    owners.collect()
}

impl Plan {
    fn note_deleted(&mut self, slot: Slot, found: &Element, wanted: &Wanted<'_>) {
        let (Slot::Target(port), Some(target)) = (slot, target_of(found)) else {
            return;
        };
        match wanted
            .elements
            .get(&slot)
            .or(wanted.elements.get(&Slot::Target(port.on_every_address())))
        {
            Some(heir) if heir.comment != found.comment || heir.value != found.value => {
                let port = if wanted.elements.contains_key(&slot) {
                    port
                } else {
                    port.on_every_address()
                };
                self.note_wrong(port, heir, Some(found));
            }
            _ if port.protocol == Protocol::Udp => {
                self.stale.insert(Stale::Reaching(port, target.ip()));
            }
            _ => {}
        }
    }

    fn note_wrong(&mut self, port: Port, wanted: &Element, found: Option<&Element>) {
        self.wrong.entry(port).or_insert_with(|| Wrong {
            winner: wanted.comment.clone().unwrap_or_default(),
            rival: found
                .filter(|found| found.comment != wanted.comment)
                .and_then(target_of),
        });
    }
}

pub(super) fn target_of(element: &Element) -> Option<SocketAddr> {
    match &element.value {
        Value::Data(bytes) => decode_target(bytes),
        _ => None,
    }
}
