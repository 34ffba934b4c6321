//! UDP has no handshake: a flow keeps its first translation for as long as its sender keeps sending.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use berth_conflist::entry::Protocol;

use super::IPVS_LINK;
use super::claims::{Claim, winners};
use super::slot::Port;
use crate::netlink::conntrack::{End, Filter, Flow};
use crate::netlink::{Errno, Family, Kernel, NetfilterSocket, Result, RouteSocket};

// What each way of finding flows costs, in nanoseconds, as (fixed, per tracked flow). A dump locks
// every bucket of the kernel's table, and a filtered delete skips the empty ones.
const DELETE_COST: (u64, u64) = (120_000, 310);
const FILTERED_DUMP_COST: (u64, u64) = (12_000_000, 210);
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
/// transaction and its flush. Flows that reach their winner are not disturbed.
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
    let (v4, v6): (Vec<_>, Vec<_>) = stale
        .iter()
        .partition(|stale| stale.port().family == Family::V4);
    flush_family(kernel, &v4, method)?;
    flush_family(kernel, &v6, method)
}

/// Not the Services' addresses, which IPVS parks on a link of its own.
fn local_addresses(socket: &mut RouteSocket, family: Family) -> Result<BTreeSet<IpAddr>> {
    let ipvs = socket.link_by_name(IPVS_LINK)?.map(|link| link.index);
    let addresses = match family {
        Family::V4 => socket.addresses_of_family(family)?,
        Family::V6 => RouteSocket::routable_ipv6_addresses()?,
    };
    Ok((addresses.iter())
        .filter(|address| Some(address.link) != ipvs)
        .map(|address| address.ip())
        .collect())
}

fn flush_family(kernel: &mut Kernel, stale: &[Stale], method: Method) -> Result<()> {
    let Some(family) = stale.first().map(|stale| stale.port().family) else {
        return Ok(());
    };
    let is_bypassing = |stale: &Stale| matches!(stale, Stale::Bypassing(..));
    let local = match stale.iter().any(is_bypassing) {
        true => local_addresses(&mut kernel.routes, family)?,
        false => BTreeSet::new(),
    };
    // Without conntrack's netlink module old flows stay, which is no reason to fail a pod.
    delete(kernel.netfilter()?, family, stale, &local, method)
        .or_else(|error| error.or(&[Errno::EINVAL, Errno::EOPNOTSUPP], ()))
}

fn delete(
    socket: &mut NetfilterSocket,
    family: Family,
    stale: &[Stale],
    local: &BTreeSet<IpAddr>,
    method: Method,
) -> Result<()> {
    let tracked = u64::from(socket.flow_count()?);
    if tracked == 0 {
        return Ok(());
    }
    let mut by_port = BTreeMap::<_, Vec<_>>::new();
    for stale in stale {
        by_port.entry(stale.port().number).or_default().push(*stale);
    }
    let cost = |(fixed, each): (u64, u64)| fixed + each * tracked;
    let (dumps, dumps_cost) = cheapest_dumps(stale, local, cost);
    let affordable = (dumps_cost / cost(DELETE_COST)) as usize;

    let each_end = |stale: &Stale| {
        let port = stale.port().number;
        stale.ends(local).into_iter().map(move |end| (port, end))
    };
    let deletes: Vec<_> = stale
        .iter()
        .flat_map(each_end)
        .take(affordable + 1)
        .collect();
    // Trying the filter is one more walk.
    let walks = deletes.len() + usize::from(family == Family::V6);
    if method == Method::Cheapest
        && walks <= affordable
        && (family == Family::V4 || socket.filters_ipv6())
    {
        let mut supported = true;
        for (port, end) in deletes {
            supported = supported && socket.delete_udp_flows(port, end)?;
        }
        if supported {
            return Ok(());
        }
    }
    let is_stale = |flow: &Flow| {
        let candidates = by_port
            .get(&flow.called.port())
            .map_or(&[][..], Vec::as_slice);
        // A claim on one address beats the one on all.
        candidates.iter().any(|stale| stale.covers(flow, local))
            && !candidates
                .iter()
                .any(|stale| stale.is_served_on_its_address(flow))
    };
    for filter in dumps {
        for flow in socket.udp_flows(family, filter, is_stale)? {
            socket.delete_flow(flow)?;
        }
    }
    Ok(())
}

/// What to filter each dump by, so that they find all of `stale`; and their cost.
fn cheapest_dumps(
    stale: &[Stale],
    local: &BTreeSet<IpAddr>,
    cost: impl Fn((u64, u64)) -> u64,
) -> (BTreeSet<Filter>, u64) {
    let by_port = stale.iter().map(|stale| Filter {
        port: Some(stale.port().number),
        end: None,
    });
    let mut choices = vec![BTreeSet::from_iter(by_port)];
    if stale.iter().all(|stale| stale.port().family == Family::V4) {
        // The ports on every address all have the same ends.
        let (wide, narrow): (Vec<&Stale>, _) =
            stale.iter().partition(|stale| stale.is_on_every_address());
        let ends = wide
            .iter()
            .take(1)
            .chain(&narrow)
            .flat_map(|stale| stale.ends(local));
        choices.push(
            ends.map(|end| Filter {
                port: None,
                end: Some(end),
            })
            .collect(),
        );
    }
    let whole = (BTreeSet::from([Filter::default()]), cost(FULL_DUMP_COST));
    choices.into_iter().fold(whole, |best, dumps| {
        let price = cost(FILTERED_DUMP_COST) * dumps.len() as u64;
        if price < best.1 { (dumps, price) } else { best }
    })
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

    fn is_served_on_its_address(&self, flow: &Flow) -> bool {
        matches!(self, Self::Bypassing(port, target)
            if port.address == Some(flow.called.ip()) && flow.answering == *target)
    }

    fn is_on_every_address(&self) -> bool {
        matches!(self, Self::Bypassing(Port { address: None, .. }, _))
    }

    /// The addresses by which the kernel can pick these flows. They also pick flows that are
    /// translated rightly, which their next packet renews if they are deleted.
    fn ends(&self, local: &BTreeSet<IpAddr>) -> Vec<End> {
        match *self {
            Self::Reaching(_, target) => vec![End::Answering(target)],
            Self::Bypassing(Port { address: None, .. }, _) => {
                local.iter().copied().map(End::Called).collect()
            }
            Self::Bypassing(Port { address, .. }, _) => Vec::from_iter(
                address
                    .filter(|address| is_local(*address, local))
                    .map(End::Called),
            ),
        }
    }
}

fn is_local(address: IpAddr, local: &BTreeSet<IpAddr>) -> bool {
    (address.is_ipv4() && address.is_loopback()) || local.contains(&address)
}
