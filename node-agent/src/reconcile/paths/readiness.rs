//! The primary as the gate sees it, and the tunnels that the next boot should wait for.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use berth_conflist::entry::{Gate, PrimaryName};
use berth_dataplane::STATE_DIR;
use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::gate::{Hold, since_boot};
use berth_dataplane::netlink::RouteSocket;
use berth_dataplane::primary::{Pending, Primary, Proof, Signals};

use crate::reconcile::Pass;
use crate::status::{self, Event};

/// How long a primary must work without a link before that is taken for its mode, not its start.
const SETTLE: Duration = Duration::from_secs(60);
/// While the gate is closed: the hold clock and Felix raise no event.
const POLL: Duration = Duration::from_millis(500);

/// Tells when something has been true without a break for [`SETTLE`].
#[derive(Default)]
struct Steady(Option<Instant>);

impl Steady {
    fn holds(&mut self, is_true: bool, now: Instant) -> bool {
        self.0 = is_true.then(|| self.0.unwrap_or(now));
        self.0.is_some_and(|since| now >= since + SETTLE)
    }
}

#[derive(Default)]
pub struct Readiness {
    primary: Option<PrimaryName>,
    tunnels: Option<BTreeSet<String>>,
    without_tunnel: Steady,
    without_overlay: Steady,
    hold: Option<Hold>,
}

impl Readiness {
    /// Updates `facts.primary`, and returns what to judge routes against.
    pub fn observe(
        &mut self,
        routes: &mut RouteSocket,
        pass: &mut Pass<'_>,
    ) -> anyhow::Result<Proof> {
        let chain = &pass.facts.chain;
        // An operator's own entry may wait for less than the primary's signals.
        let entry = chain.gate.clone();
        let mut gate = entry.clone().unwrap_or_default();
        let lease = chain.subnet_file();
        // Where the entry names a primary, the plugin waits for the entry's file and no other.
        if gate.primary.is_none() {
            gate.primary = chain.primary;
            gate.subnet_file = lease.map(Path::to_owned);
        }
        if self.primary != gate.primary {
            *self = Self {
                primary: gate.primary,
                ..Self::default()
            };
        }
        let own = self.tunnels.iter().flatten();
        let unlisted: Vec<String> = own
            .filter(|name| !gate.wait_for.contains(name))
            .cloned()
            .collect();
        gate.wait_for.extend(unlisted);

        let signals = Signals::observe(&gate, routes)?;
        let proof = self.observe_tunnels(&gate, &signals, lease, routes)?;
        let pending = signals.pending(&gate);
        let entry = entry.unwrap_or(gate);
        let held = signals.pending(&entry).is_some();
        let hold_expired = self.follow_hold(&entry, held, signals.is_partial, pass);
        let primary = status::Primary {
            name: self.primary,
            ready: pending.is_none(),
            waiting_for: pending.as_ref().map(Pending::to_string),
            passes_pods: !held || hold_expired,
            hold_expired,
            tunnels: self
                .tunnels
                .as_ref()
                .map(|names| names.iter().cloned().collect()),
        };
        report(primary, pass);
        Ok(proof)
    }

    /// A tunnel that has been seen at work stays expected when it goes, so that its loss closes the
    /// gate. It is forgotten only when the primary has long been reaching peers some other way.
    fn observe_tunnels(
        &mut self,
        gate: &Gate,
        signals: &Signals,
        lease: Option<&Path>,
        routes: &mut RouteSocket,
    ) -> anyhow::Result<Proof> {
        let Some(primary) = gate.primary.map(Primary::of) else {
            return Ok(Proof::default());
        };
        let now = Instant::now();
        if self
            .without_overlay
            .holds(primary.runs_without_overlay(routes)?, now)
        {
            return Ok(Proof::default());
        }
        let expected = || gate.wait_for.iter().filter(|name| primary.is_tunnel(name));
        let missing = expected().find_map(|name| signals.pending_link(name));
        let proof = Proof::observe(Some(primary), missing, lease);

        let started = primary.has_signals() && signals.pending_of(gate).is_none();
        let ready = signals.tunnels(primary).filter(|link| link.is_ready());
        let mut tunnels: BTreeSet<String> = ready.map(|link| link.name.clone()).collect();
        let replaced = started
            && proof.tunnel_pending.is_some()
            && (!tunnels.is_empty() || proof.has_direct_routes(routes)?);
        if !self.without_tunnel.holds(replaced, now) {
            tunnels.extend(expected().cloned());
        }
        if started {
            self.tunnels = Some(tunnels);
        }
        Ok(proof)
    }

    /// Resets the hold clock when an outage ends, and says whether it has run out.
    /// After a `partial` look the plugin may still be holding pods, and its clock must run on.
    fn follow_hold(&mut self, gate: &Gate, held: bool, partial: bool, pass: &mut Pass<'_>) -> bool {
        let hold = Hold::new(gate, Path::new(STATE_DIR));
        let mut kept = match (held, partial) {
            (true, _) => hold.confirm(),
            (false, true) => Ok(()),
            (false, false) => hold.reset(),
        };
        let release = gate.hold.zip(held.then(|| hold.since()).flatten());
        // The clock of a gate that the chain no longer has would cut short a later outage.
        if let Some(earlier) = self.hold.replace(hold)
            && self.hold.as_ref() != Some(&earlier)
        {
            kept = kept.and(earlier.reset());
        }
        if let Err(error) = kept {
            pass.finding(Finding::new(
                "hold-unkept",
                Severity::Warning,
                STATE_DIR,
                format!("the hold clock cannot be changed ({error}), so a hold may be cut short"),
                "make room in /run, or make it writable; the agent keeps trying",
            ));
        }
        release.is_some_and(|(limit, since)| since + limit <= since_boot())
    }
}

fn report(primary: status::Primary, pass: &mut Pass<'_>) {
    let earlier = std::mem::replace(&mut pass.facts.primary, primary.clone());
    let name = primary.name.map_or("the primary CNI", PrimaryName::as_str);
    let Some(awaited) = primary.waiting_for else {
        if !earlier.ready {
            pass.event(Event::normal("PrimaryReady", format!("{name} is ready")));
        }
        return;
    };
    pass.again_in(POLL);
    if primary.passes_pods {
        let (code, why) = match primary.hold_expired {
            true => ("hold-expired", "holdSeconds has run out"),
            false => ("gate-unset", "berth's entry does not wait for it"),
        };
        let evidence = format!("still waiting for {awaited}; pods start regardless, as {why}");
        if primary.hold_expired && !earlier.hold_expired {
            pass.event(Event::warning("HoldExpired", &evidence));
        }
        let remedy = format!("read the logs of {name}'s daemon on this node");
        pass.finding(Finding::new(code, Severity::Error, name, evidence, remedy));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_break_restarts_the_settling() {
        let (mut steady, start) = (Steady::default(), Instant::now());
        assert!(!steady.holds(true, start));
        assert!(!steady.holds(false, start + SETTLE));
        assert!(!steady.holds(true, start + SETTLE * 2));
        assert!(steady.holds(true, start + SETTLE * 3));
    }
}
