//! Keeps the table equal to the live pods' claims.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use berth_dataplane::attachment::{Owner, Record, findings};
use berth_dataplane::finding::Finding;
use berth_dataplane::hostport::{self, Claim, Plan, Reach, flows};
use berth_dataplane::netlink::{Kernel, RouteSocket};
use berth_dataplane::sandbox::Census;

use super::roster::Roster;
use super::{PATIENCE, event};
use crate::config::Mode;
use crate::reconcile::Pass;
use crate::status;

/// Says whether every claim is in force. The `adopted` had no ports to lose, so are not "healed".
pub fn keep(
    roster: &mut Roster,
    kernel: &mut Kernel,
    adopted: &HashSet<Owner>,
    pass: &mut Pass<'_>,
) -> anyhow::Result<bool> {
    // A first look without the lock keeps the agent out of the plugin's way.
    let mut look = |roster: &Roster| {
        for_node(roster, |claims, reach| {
            hostport::plan(kernel, claims, reach)
        })
    };
    let mut plan = look(roster);
    if !plan.as_ref().is_ok_and(Plan::is_empty) {
        // Observe mode creates nothing, not even the lock's file.
        let lock = (pass.mode == Mode::Manage)
            .then(|| roster.lock())
            .transpose()?;
        plan = look(roster);
        let damage = plan
            .as_ref()
            .ok()
            .and_then(Plan::damage)
            .filter(|_| adopted.is_empty());
        if lock.is_some() && damage.is_none_or(|damage| pass.may_repair(&damage, PATIENCE)) {
            let done = for_node(roster, |claims, reach| {
                hostport::converge(kernel, claims, reach)
            })?;
            drop(lock);
            flows::flush(kernel, &done.stale)?;
            for (record, fault) in faults(roster, &done) {
                if !adopted.contains(&record.owner) {
                    pass.event(event(
                        "Healed",
                        record,
                        format_args!("mended: {}", fault.evidence),
                    ));
                }
            }
            plan = Ok(Plan::default());
        }
    }
    let plan = plan?;
    pass.facts.ports = listing(roster, &plan);
    match plan.rebuilds && !pass.facts.ports.is_empty() {
        true => pass.finding(findings::table()),
        false => faults(roster, &plan).for_each(|(_, fault)| pass.finding(fault)),
    }
    Ok(plan.damage().is_none())
}

/// Whether every live pod in the table has a record.
pub fn accounts_for_all(roster: &mut Roster, kernel: &mut Kernel) -> anyhow::Result<bool> {
    let _lock = roster.lock()?;
    Ok(for_node(roster, |claims, reach| {
        hostport::plan(kernel, claims, reach)
    })?
    .speaks_for_all)
}

/// Speaks for the whole table, but for live pods without a record: theirs may be the newest claim.
fn for_node<T>(roster: &Roster, act: impl FnOnce(&[Claim<'_>], &Reach<'_>) -> T) -> T {
    let live = roster.live();
    let owners: HashSet<_> = roster.all().map(|record| record.owner.as_str()).collect();
    let recorded: HashSet<_> = live
        .iter()
        .flat_map(|record| record.sandbox.ips())
        .collect();
    // Taken after the table was read, so that it cannot predate the stranger.
    let census =
        LazyCell::new(|| RouteSocket::open().and_then(|mut socket| Census::take(&mut socket)));
    let is_stranger = |owner: &str, target: IpAddr| {
        !owners.contains(owner)
            && !recorded.contains(&target)
            && census
                .as_ref()
                .map_or(true, |census| census.is_in_use(target))
    };
    let claims: Vec<_> = live.iter().map(|record| record.claim()).collect();
    act(
        &claims,
        &Reach::Node {
            is_stranger: &is_stranger,
        },
    )
}

/// Each pod whose ports the plan mends, and what is wrong with them.
fn faults<'a>(roster: &'a Roster, plan: &Plan) -> impl Iterator<Item = (&'a Record, Finding)> {
    let mut by_owner = BTreeMap::<_, Vec<_>>::new();
    for (port, wrong) in &plan.wrong {
        by_owner
            .entry(wrong.winner.as_str())
            .or_default()
            .push((port, wrong));
    }
    roster.live().into_iter().filter_map(move |record| {
        let fault = match by_owner.get(record.owner.as_str()) {
            Some(wrong) => findings::ports(record, wrong),
            None => (plan.rebuilds && !record.mappings.is_empty()).then(findings::table),
        };
        Some((record, fault?))
    })
}

fn listing(roster: &Roster, plan: &Plan) -> Vec<status::Port> {
    let live = roster.live();
    let claims: Vec<_> = live.iter().map(|record| record.claim()).collect();
    let ports = hostport::winners(&claims)
        .into_iter()
        .map(|(port, winner)| {
            let record = live[winner.claim];
            status::Port {
                protocol: port.protocol.to_string(),
                host_ip: port.address,
                host_port: port.number,
                pod: match &record.pod {
                    Some(pod) => pod.to_string(),
                    None => record.container.clone(),
                },
                pod_ip: winner.target.ip(),
                container_port: winner.target.port(),
                ready: !plan.rebuilds && !plan.wrong.contains_key(&port),
            }
        });
    ports.collect()
}
