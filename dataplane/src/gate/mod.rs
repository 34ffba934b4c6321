//! The bounded wait for the primary.

mod hold;

use std::io;
use std::path::Path;
use std::time::Duration;

use berth_conflist::entry::{Gate, PrimaryName};

pub use self::hold::{Hold, since_boot};
use crate::netlink::{self, RouteSocket};
use crate::primary::{Pending, Primary, Signals};
use crate::watch::{self, Network};

/// A file is polled, not watched: closing an inotify descriptor takes longer than this, and a node
/// full of held pods would use up the 128 that root may have, which the primary needs to start.
const FILE_POLL: Duration = Duration::from_millis(5);
const CALICO_POLL: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} is not ready on this node: waiting for {pending}{}", subject(*.primary), outlook(*.bounded))]
    TimedOut {
        primary: Option<PrimaryName>,
        pending: Pending,
        /// Pods will pass regardless when the hold runs out.
        bounded: bool,
    },
    #[error(transparent)]
    Netlink(#[from] netlink::Error),
    #[error("cannot watch the node's links: {0}")]
    Watch(#[from] io::Error),
}

fn subject(primary: Option<PrimaryName>) -> &'static str {
    primary.map_or("the pod network", PrimaryName::as_str)
}

/// Without the seconds, so that the kubelet's repeated Events fold into one.
fn outlook(bounded: bool) -> &'static str {
    if bounded {
        " (after holdSeconds, pods start regardless)"
    } else {
        ""
    }
}

/// Returns once the pod may go on: the gate is open, or the outage has outlasted its hold.
pub fn wait(gate: &Gate, routes: &mut RouteSocket, state_dir: &Path) -> Result<(), Error> {
    let has_signals = gate
        .primary
        .map(Primary::of)
        .is_some_and(Primary::has_signals);
    if !has_signals && gate.wait_for.is_empty() {
        return Ok(());
    }
    let hold = Hold::new(gate, state_dir);
    let deadline = since_boot() + gate.wait;
    let (mut network, mut release) = (None, None);
    while let Some(pending) = Signals::observe(gate, routes)?.pending(gate) {
        release = release.or_else(|| gate.hold.map(|limit| hold.hold(limit, deadline)));
        let now = since_boot();
        if release.is_some_and(|release| release <= now) {
            return Ok(());
        }
        if deadline <= now {
            return Err(Error::TimedOut {
                primary: gate.primary,
                pending,
                bounded: release.is_some(),
            });
        }
        match &mut network {
            // What happened before the subscription raised no event, so look again first.
            None => network = Some(Network::open()?),
            Some(network) => sleep(network, &pending, deadline.min(release.unwrap_or(deadline)))?,
        }
    }
    // The outage is over. A clock that cannot be removed only shortens the next hold.
    let _ = hold.reset();
    Ok(())
}

/// Sleeps until `pending` may have happened, or the boot clock reaches `until`.
fn sleep(network: &mut Network, pending: &Pending, until: Duration) -> io::Result<()> {
    let until = match pending {
        // Under Canal the file may never come, and Felix is asked again.
        Pending::SubnetEnv(_) => until.min(since_boot() + CALICO_POLL),
        _ => until,
    };
    loop {
        let left = until.saturating_sub(since_boot());
        let nap = match pending {
            Pending::SubnetEnv(_) => left.min(FILE_POLL),
            _ if pending.depends_on_calico() => left.min(CALICO_POLL),
            _ => left,
        };
        let mut descriptors = [network.descriptor()];
        watch::sleep(&mut descriptors, nap)?;
        if descriptors.iter().any(watch::is_ready) {
            network.drain();
            return Ok(());
        }
        if nap == left || !matches!(pending, Pending::SubnetEnv(file) if !file.exists()) {
            return Ok(());
        }
    }
}
