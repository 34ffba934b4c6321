//! Sandboxes that died without a DEL: collected once the runtime lets go, and named until then.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use berth_dataplane::attachment::{Owner, Record, findings};
use berth_dataplane::hostport::flows;
use berth_dataplane::netlink::Kernel;

use super::adopt::Strays;
use super::roster::Roster;
use super::{PATROL, event};
use crate::config::Mode;
use crate::reconcile::Pass;
use crate::status::Event;

/// A pod that is being deleted past berth also has a namespace and no veth, for a moment.
const GRACE: Duration = Duration::from_secs(2);

/// The pods that are cut off: when each is to be reported, or `None` once it has been.
#[derive(Default)]
pub struct Graves(HashMap<Owner, Option<Instant>>);

impl Graves {
    pub fn tend(
        &mut self,
        roster: &Roster,
        kernel: &mut Kernel,
        strays: &Strays,
        pass: &mut Pass<'_>,
    ) -> anyhow::Result<()> {
        if pass.mode == Mode::Manage {
            // Where a pod's elements went before it did, only its record knows of its flows.
            let fresh = roster
                .dead()
                .filter(|record| !self.0.contains_key(&record.owner));
            let stale = fresh.flat_map(|record| flows::reaching(&record.claim()));
            flows::flush(kernel, &stale.collect())?;
        }
        let earlier = std::mem::take(&mut self.0);
        for record in roster.dead().chain(strays.dead()) {
            if record.sandbox.is_cut_off() {
                let due = earlier.get(&record.owner).copied();
                let due = report(record, due.unwrap_or(Some(Instant::now() + GRACE)), pass);
                self.0.insert(record.owner.clone(), due);
            } else if pass.mode == Mode::Manage
                && roster.get(&record.owner).is_some()
                && let Some(_lock) = roster.lock_for(record)?
            {
                roster.store.remove(record.owner.as_str())?;
                let message = format!("{record} went without a DEL; what it left was removed");
                pass.event(Event::normal("Collected", message));
            }
        }
        Ok(())
    }
}

fn report(record: &Record, due: Option<Instant>, pass: &mut Pass<'_>) -> Option<Instant> {
    if let Some(due) = due.filter(|due| Instant::now() < *due) {
        pass.again_at(due);
        return Some(due);
    }
    let finding = findings::veth_gone(record);
    if due.is_some() {
        let what = format_args!("{}; {}", finding.evidence, finding.remedy);
        pass.event(Event {
            warning: true,
            ..event("BeyondRepair", record, what)
        });
    }
    pass.finding(finding);
    // Nothing announces that the runtime has let the namespace go.
    pass.again_in(PATROL);
    None
}
