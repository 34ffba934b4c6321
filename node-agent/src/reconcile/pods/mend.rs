//! A live pod's routes, and the host's end of its veth.

use berth_conflist::entry::Route;
use berth_dataplane::attachment::{self, Record, findings};
use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::net::{self, Step};
use berth_dataplane::netlink::RouteSocket;

use super::roster::Roster;
use super::{PATIENCE, event};
use crate::config::Mode;
use crate::reconcile::Pass;

pub fn host_side(
    roster: &Roster,
    socket: &mut RouteSocket,
    record: &Record,
    pass: &mut Pass<'_>,
) -> anyhow::Result<()> {
    let veth = record
        .host_side
        .as_ref()
        .and_then(|side| roster.census.link(&side.veth));
    let Some(veth) = veth else {
        return Ok(());
    };
    let steps = attachment::host_side_steps(socket, record, veth)?;
    if let Some(fault) = findings::host_side(record, &steps)
        && repair(roster, socket, record, &steps, &fault, pass)?
    {
        pass.event(event(
            "Healed",
            record,
            format_args!("mended: {}", fault.evidence),
        ));
    }
    Ok(())
}

/// Gives the pod `wanted` in place of its record's routes. `is_new` pods had none to lose.
pub fn routes(
    roster: &Roster,
    socket: &mut RouteSocket,
    record: &Record,
    wanted: Vec<Route>,
    is_new: bool,
    pass: &mut Pass<'_>,
) -> anyhow::Result<()> {
    if wanted.is_empty() && record.routes.is_empty() {
        return Ok(());
    }
    let mut pod = roster.census.enter(socket, &record.sandbox)?;
    let steps = attachment::route_steps(&mut pod, record, &wanted)?;
    let is_changing = wanted != record.routes;
    let mut record = record.clone();
    // A record lists routes whenever the pod may have some, so that DEL and removal look there.
    if is_changing
        && !wanted.is_empty()
        && !set_routes(roster, &mut record, &wanted, pass)?
        && record.routes.is_empty()
    {
        return Ok(());
    }
    if let Some(fault) = findings::pod_routes(&record, &steps) {
        if !repair(roster, &mut pod.socket, &record, &steps, &fault, pass)? {
            return Ok(());
        }
        if is_changing {
            pass.event(event(
                "RoutesChanged",
                &record,
                "it now has the routes of berth's entry",
            ));
        } else if !is_new {
            pass.event(event(
                "Healed",
                &record,
                format_args!("mended: {}", fault.evidence),
            ));
        }
    }
    if wanted.is_empty() {
        set_routes(roster, &mut record, &wanted, pass)?;
    }
    Ok(())
}

pub fn failure(record: &Record, error: &anyhow::Error) -> Finding {
    let remedy = "the agent needs CAP_SYS_ADMIN, CAP_NET_ADMIN and the runtime's namespace folder; \
                  a route's gw must be reachable from the pod";
    Finding::new(
        "pod-unmended",
        Severity::Error,
        record.to_string(),
        error.to_string(),
        remedy,
    )
}

/// False if the record could not be written.
fn set_routes(
    roster: &Roster,
    record: &mut Record,
    routes: &[Route],
    pass: &mut Pass<'_>,
) -> anyhow::Result<bool> {
    if pass.mode == Mode::Manage
        && let Some(_lock) = roster.lock_for(record)?
    {
        let changed = Record {
            routes: routes.to_vec(),
            ..record.clone()
        };
        if !roster.save(&changed, pass) {
            return Ok(false);
        }
        *record = changed;
    }
    Ok(true)
}

/// Applies `steps` unless a DEL has come first, and says whether it did.
fn repair(
    roster: &Roster,
    socket: &mut RouteSocket,
    record: &Record,
    steps: &[Step],
    fault: &Finding,
    pass: &mut Pass<'_>,
) -> anyhow::Result<bool> {
    let object = format!("{record} ({})", fault.evidence);
    if pass.mode != Mode::Manage || !pass.may_repair(&object, PATIENCE) {
        pass.finding(fault.clone());
        return Ok(false);
    }
    let lock = roster.lock_for(record)?;
    if lock.is_some() {
        net::apply(socket, steps)?;
    }
    Ok(lock.is_some())
}
