//! UDP has no handshake: a flow keeps its first translation for as long as its sender keeps sending.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use berth_conflist::entry::Protocol;

use super::claims::{Claim, winners};
use super::slot::Port;
use crate::netlink::conntrack::{End, Flow};
use crate::netlink::{Errno, Family, Kernel, Result};

// What each way of finding flows costs, in nanoseconds, as (fixed, per tracked flow). A dump locks
// every bucket of the kernel's table, and a filtered delete skips the empty ones.
const DELETE_COST: (u64, u64) = (200_000, 310);
const ONE_PORT_DUMP_COST: (u64, u64) = (12_000_000, 210);
const FULL_DUMP_COST: (u64, u64) = (12_000_000, 1_900);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stale {
    /// Flows to the node's port that do not reach this new target.
    Bypassing(Port, SocketAddr),
    /// Flows that the port still sends to this former target.
    Reaching(Port, IpAddr),
}

/// The flows that a claim's ports may still be sending to its pod.
pub fn reaching(claim: &Claim<'_>) -> BTreeSet<Stale> {
    let udp = claim
        .ports()
        .filter(|(port, _)| port.protocol == Protocol::Udp);
    udp.map(|(port, target)| Stale::Reaching(port, target.ip()))
        .collect()
}

/// Call it after the rules have changed. Flows to other machines' ports are left alone.
pub fn flush(kernel: &mut Kernel, stale: &BTreeSet<Stale>) -> Result<()> {
    flush_by(kernel, stale, Method::Cheapest)
}

/// Flushes what bypasses the winners of `claims`, for when a writer may have died between its
/// transaction and its flush. Flows that are right are not disturbed.
pub fn flush_leftovers(kernel: &mut Kernel, claims: &[Claim<'_>]) -> Result<()> {
    let stale = (winners(claims).into_iter())
        .filter(|(port, _)| port.protocol == Protocol::Udp)
        .map(|(port, winner)| Stale::Bypassing(port, winner.target));
    flush_by(kernel, &stale.collect(), Method::Exact)
}

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Cheapest,
    Exact,
}

fn flush_by(kernel: &mut Kernel, stale: &BTreeSet<Stale>, method: Method) -> Result<()> {
    for family in Family::BOTH {
        let stale: Vec<_> = stale
            .iter()
            .copied()
            .filter(|stale| stale.port().family == family)
            .collect();
        if !stale.is_empty() {
            // Without conntrack's netlink module old flows stay, which is no reason to fail a pod.
            flush_family(kernel, family, &stale, method)
                .or_else(|error| error.or(&[Errno::EINVAL, Errno::EOPNOTSUPP], ()))?;
        }
    }
    Ok(())
}

fn flush_family(
    kernel: &mut Kernel,
    family: Family,
    stale: &[Stale],
    method: Method,
) -> Result<()> {
    let tracked = u64::from(kernel.netfilter()?.flow_count()?);
    if tracked == 0 {
        return Ok(());
    }
    let mut local = BTreeSet::new();
    if stale
        .iter()
        .any(|stale| matches!(stale, Stale::Bypassing(..)))
    {
        local.extend(
            kernel
                .routes
                .addresses_of_family(family)?
                .iter()
                .map(|address| address.ip()),
        );
    }
    let mut by_port = BTreeMap::<_, Vec<_>>::new();
    for stale in stale {
        by_port.entry(stale.port().number).or_default().push(*stale);
    }
    let cost = |(fixed, each): (u64, u64)| fixed + each * tracked;
    let by_port_cost = cost(ONE_PORT_DUMP_COST) * by_port.len() as u64;
    let affordable = (by_port_cost.min(cost(FULL_DUMP_COST)) / cost(DELETE_COST)) as usize;

    let socket = kernel.netfilter()?;
    let deletes: Vec<_> = stale
        .iter()
        .flat_map(|stale| stale.deletes(&local))
        .take(affordable + 1)
        .collect();
    if method == Method::Cheapest && family == Family::V4 && deletes.len() <= affordable {
        let mut supported = true;
        for (port, end) in deletes {
            supported = supported && socket.delete_udp_flows(port, end)?;
        }
        if supported {
            return Ok(());
        }
    }
    let ports = match by_port_cost < cost(FULL_DUMP_COST) {
        true => by_port.keys().copied().map(Some).collect(),
        false => vec![None],
    };
    let is_stale = |flow: &Flow| {
        let candidates = by_port.get(&flow.called.port());
        candidates.is_some_and(|stale| stale.iter().any(|stale| stale.covers(flow, &local)))
    };
    for port in ports {
        for flow in socket.udp_flows(family, port, is_stale)? {
            socket.delete_flow(flow)?;
        }
    }
    Ok(())
}

impl Stale {
    fn port(&self) -> Port {
        match self {
            Self::Bypassing(port, _) | Self::Reaching(port, _) => *port,
        }
    }

    fn covers(&self, flow: &Flow, local: &BTreeSet<IpAddr>) -> bool {
        let called = flow.called.ip();
        self.port().address.is_none_or(|address| address == called)
            && match *self {
                Self::Bypassing(_, target) => flow.answering != target && is_local(called, local),
                Self::Reaching(_, target) => flow.answering.ip() == target && called != target,
            }
    }

    /// The filtered deletes that would do, in IPv4. They also take flows that are translated
    /// rightly, which their next packet renews.
    fn deletes(&self, local: &BTreeSet<IpAddr>) -> Vec<(u16, End)> {
        let v4 = |address: &IpAddr| match address {
            IpAddr::V4(address) => Some(*address),
            IpAddr::V6(_) => None,
        };
        let ends: Vec<_> = match self {
            Self::Reaching(_, target) => v4(target).map(End::Answering).into_iter().collect(),
            Self::Bypassing(Port { address: None, .. }, _) => {
                local.iter().filter_map(v4).map(End::Called).collect()
            }
            Self::Bypassing(Port { address, .. }, _) => {
                let address = address.iter().filter(|address| is_local(**address, local));
                address.filter_map(v4).map(End::Called).collect()
            }
        };
        ends.into_iter()
            .map(|end| (self.port().number, end))
            .collect()
    }
}

fn is_local(address: IpAddr, local: &BTreeSet<IpAddr>) -> bool {
    address.is_loopback() || local.contains(&address)
}
