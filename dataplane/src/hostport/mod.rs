//! hostPorts, as elements of the maps in the nftables table `inet berth`.

mod claims;
pub mod flows;
mod layout;
mod observe;
mod plan;
mod release;
mod slot;

use std::fs;
use std::net::IpAddr;

use berth_conflist::entry::Masquerade;

use self::claims::Wanted;
pub use self::claims::{Claim, Winner, winners};
use self::layout::{GUARD_CHAIN, Loopback};
use self::observe::Observed;
pub use self::observe::{IPVS_LINK, translations};
pub use self::plan::{Plan, Wrong};
pub use self::release::{Release, release};
pub use self::slot::Port;
use crate::netlink::nft::Change;
use crate::netlink::{self, Errno, Kernel, RouteSocket};

pub const TABLE: &str = "berth";

/// How often a plan is made afresh when a flush gets between it and its transaction.
const TRIES: usize = 5;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0}. hostPorts need Linux 5.2 or later with the modules nf_tables, nft_chain_nat, \
         nft_nat, nft_masq, nft_ct and nft_fib_inet, and conntrack labels"
    )]
    Unsupported(netlink::Error),
    #[error(transparent)]
    Kernel(#[from] netlink::Error),
}

/// How much of the table a set of claims speaks for.
pub enum Reach<'a> {
    /// One attachment's, as the newest claim.
    Owner { owner: &'a str, held: Held<'a> },
    /// All of it, but for the elements of strangers, which are told by owner and target.
    Node {
        is_stranger: &'a dyn Fn(&str, IpAddr) -> bool,
    },
}

/// What an owner may have in the table already.
pub enum Held<'a> {
    Nothing,
    Claim(Claim<'a>),
    Unknown,
}

/// What it would take to honour `claims`, which are oldest first.
pub fn plan(kernel: &mut Kernel, claims: &[Claim<'_>], reach: &Reach<'_>) -> netlink::Result<Plan> {
    let wanted = Wanted::of(claims);
    let observed = observe::observe(kernel, &wanted, reach)?;
    Ok(plan::plan(
        &wanted,
        reach,
        &observed,
        loopback_of(&observed),
    ))
}

/// Honours `claims` in one transaction. Hold the node lock, and flush the plan's flows after it.
pub fn converge(
    kernel: &mut Kernel,
    claims: &[Claim<'_>],
    reach: &Reach<'_>,
) -> Result<Plan, Error> {
    let wanted = Wanted::of(claims);
    let (mut forced, mut tries) = (None, 0);
    loop {
        tries += 1;
        let observed = observe::observe(kernel, &wanted, reach).map_err(classify)?;
        let loopback = forced.unwrap_or(loopback_of(&observed));
        let mut plan = plan::plan(&wanted, reach, &observed, loopback);
        // Some edits by hand, such as a renamed chain, leave references that no plan can undo.
        if tries == TRIES && observed.layout.is_some() && plan.speaks_for_all {
            let nothing = Observed {
                services: observed.services,
                ..Observed::default()
            };
            plan = plan::plan(&wanted, reach, &nothing, loopback);
            plan.changes.insert(0, Change::DeleteTable);
        }
        let Err(error) = kernel.netfilter()?.commit(TABLE, &plan.changes) else {
            if loopback == Loopback::Routed {
                route_localnet(&mut kernel.routes, claims)?;
            }
            return Ok(plan);
        };
        match error.errno() {
            Some(Errno::EPERM) if loopback == Loopback::Hidden => forced = Some(Loopback::Routed),
            Some(Errno::ENOENT | Errno::EEXIST | Errno::EBUSY) if tries < TRIES => {}
            _ => return Err(classify(error)),
        }
    }
}

pub fn is_present(kernel: &mut Kernel) -> netlink::Result<bool> {
    kernel.netfilter()?.has_table(TABLE)
}

/// Deletes the table, if it is there.
pub fn remove_all(kernel: &mut Kernel) -> netlink::Result<()> {
    match is_present(kernel)? {
        true => kernel.netfilter()?.commit(TABLE, &[Change::DeleteTable]),
        false => Ok(()),
    }
}

fn loopback_of(observed: &Observed) -> Loopback {
    match &observed.layout {
        Some(layout) if layout.has_chain(GUARD_CHAIN) => Loopback::Routed,
        _ => Loopback::Hidden,
    }
}

/// The kernel has no clearer word for a missing module than these.
fn classify(error: netlink::Error) -> Error {
    match error.errno() {
        Some(
            Errno::ENOENT
            | Errno::EOPNOTSUPP
            | Errno::EPROTONOSUPPORT
            | Errno::EAFNOSUPPORT
            | Errno::EINVAL,
        ) => Error::Unsupported(error),
        _ => Error::Kernel(error),
    }
}

/// Where `/proc/sys` is read-only only 127.0.0.1 goes unserved, which is no reason to fail a pod.
fn route_localnet(socket: &mut RouteSocket, claims: &[Claim<'_>]) -> netlink::Result<()> {
    let served = claims
        .iter()
        .filter(|claim| claim.policy.masquerade != Masquerade::None);
    for (_, target) in served.filter_map(|claim| claim.ports().find(|(_, target)| target.is_ipv4()))
    {
        let route = socket
            .matching_route(target.ip())?
            .filter(|route| !route.is_default());
        if let Some(index) = route.and_then(|route| route.link)
            && let Some(link) = socket.link(index)?
        {
            let _ = fs::write(
                format!("/proc/sys/net/ipv4/conf/{}/route_localnet", link.name),
                "1",
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
