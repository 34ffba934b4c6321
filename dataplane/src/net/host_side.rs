//! The host's end of a pod that its primary routes over a veth of its own.

use std::net::IpAddr;

use berth_conflist::entry::PrimaryName;
use berth_conflist::result::CniResult;
use serde::{Deserialize, Serialize};

use super::Step;
use crate::netlink::{Address, Link, MAIN_TABLE, Result, Route, RouteFilter, RouteSocket};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostSide {
    pub veth: String,
    /// The addresses that ptp puts on the veth. Setting it down takes the IPv6 one.
    pub gateways: Vec<IpAddr>,
}

/// What the veth lacks.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    unrouted: Vec<IpAddr>,
    unassigned: Vec<IpAddr>,
}

impl HostSide {
    /// Recognises Calico and ptp. Other results have the same shape, such as Cilium's, but
    /// their veths rightly have no route.
    pub fn of(result: &CniResult, ifname: &str, primary: Option<PrimaryName>) -> Option<Self> {
        let veth = result.host_links().next()?;
        let is_calico = veth.starts_with("cali")
            || (matches!(primary, Some(PrimaryName::Calico | PrimaryName::Canal))
                && result.host_links().count() == 1);
        let gateways: Vec<_> = result.pod_ips(ifname).filter_map(|ip| ip.gateway).collect();
        let is_ptp = veth.starts_with("veth") && !gateways.is_empty();
        (is_calico || is_ptp).then(|| Self {
            veth: veth.to_owned(),
            gateways: if is_ptp { gateways } else { Vec::new() },
        })
    }

    pub fn observe(
        &self,
        socket: &mut RouteSocket,
        veth: &Link,
        pod: impl Iterator<Item = IpAddr>,
    ) -> Result<Observed> {
        let mut observed = Observed::default();
        // A port of a bridge or switch is not routed, whatever its name.
        if veth.controller.is_some() {
            return Ok(observed);
        }
        for address in pod {
            if socket
                .matching_route(address)?
                .is_none_or(|route| route.link != Some(veth.index))
            {
                observed.unrouted.push(address);
            }
        }
        if !observed.unrouted.is_empty() {
            // The route may be there, behind a policy rule that is not berth's to judge.
            let routes = socket.routes(RouteFilter {
                link: Some(veth.index),
                table: Some(MAIN_TABLE),
                ..RouteFilter::default()
            })?;
            (observed.unrouted).retain(|address| {
                !routes
                    .iter()
                    .any(|route| route.destination.contains(*address))
            });
        }
        if !self.gateways.is_empty()
            && (!observed.unrouted.is_empty() || self.gateways.iter().any(IpAddr::is_ipv6))
        {
            let held = socket.addresses_of(veth.index)?;
            let gateways = self.gateways.iter().copied();
            observed.unassigned = gateways
                .filter(|gateway| held.iter().all(|held| held.ip() != *gateway))
                .collect();
        }
        Ok(observed)
    }
}

/// The route is the primary's own, so it is made as the primary makes it and never removed.
pub fn plan(veth: &Link, observed: &Observed) -> Vec<Step> {
    let up = (!veth.up).then(|| Step::SetUp(veth.clone()));
    let addresses = observed.unassigned.iter().map(|gateway| {
        Step::AddAddress(Address {
            link: veth.index,
            network: (*gateway).into(),
            tentative: false,
        })
    });
    let routes = observed.unrouted.iter().map(|address| {
        Step::ReplaceRoute(Route {
            link: Some(veth.index),
            scope: nix::libc::RT_SCOPE_LINK,
            ..Route::to((*address).into())
        })
    });
    up.into_iter().chain(addresses).chain(routes).collect()
}
