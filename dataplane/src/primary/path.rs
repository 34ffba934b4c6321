//! Whether the kernel's route to a destination is the primary's, with the right source.

use std::net::IpAddr;
use std::path::Path;

use berth_conflist::entry::PrimaryName;
use ipnetwork::IpNetwork;

use super::{Lease, LinkState, Pending, Primary, Signal};
use crate::netlink::{Result, Route, RouteFilter, RouteKind, RouteSocket};

/// Without a lease to go by, a hand-made route wider than this is taken for the site's own.
const WIDEST_SUBNET_V4: u8 = 17;
const WIDEST_SUBNET_V6: u8 = 56;

/// The kernel's answer for one destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hop {
    pub route: Route,
    pub link: LinkState,
    pub carrier: bool,
    pub source: Option<IpAddr>,
}

/// A route and source that only a probe has yet to prove.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Way {
    pub source: IpAddr,
    pub device: String,
    /// A link made again under the same name must be proven again.
    pub index: u32,
    /// As `ip route` would print it.
    pub route: String,
}

/// Why a destination has no such way.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the kernel has no route to it")]
    NoRoute,
    #[error("{primary} has no route to it; the kernel would use \"{route}\"")]
    Foreign { primary: PrimaryName, route: String },
    #[error("the route \"{route}\" bypasses {primary}'s tunnel; waiting for {pending}")]
    Bypass {
        primary: PrimaryName,
        route: String,
        pending: Pending,
    },
    #[error("the route \"{route}\" leaves by a link that has no carrier")]
    NoCarrier { route: String },
    #[error("the route \"{route}\" has no source address")]
    NoSource { route: String },
    #[error("the route \"{route}\" would not use an address of that tunnel's own")]
    BorrowedSource { route: String },
    #[error("the route \"{route}\" would use an address outside this node's flannel subnet")]
    StaleSource { route: String },
}

/// What routes are judged against.
#[derive(Default)]
pub struct Proof {
    /// `None` where the probe alone proves a path.
    pub primary: Option<&'static Primary>,
    pub lease: Lease,
    /// What a tunnel that the primary is known to use still lacks.
    pub tunnel_pending: Option<Pending>,
}

impl Hop {
    pub fn observe(destination: IpAddr, routes: &mut RouteSocket) -> Result<Option<Self>> {
        let Some(lookup) = routes.lookup(destination)? else {
            return Ok(None);
        };
        let link = lookup.link.map(|index| routes.link(index)).transpose()?;
        let Some(link) = link.flatten() else {
            return Ok(None);
        };
        Ok(Some(Self {
            route: Route {
                // Of several next hops, the one chosen.
                gateway: lookup.gateway,
                ..lookup.matched
            },
            carrier: link.carrier,
            link: LinkState::observe(link, routes)?,
            source: lookup.source,
        }))
    }
}

impl Proof {
    pub fn observe(
        primary: Option<&'static Primary>,
        tunnel_pending: Option<Pending>,
        subnet_file: Option<&Path>,
    ) -> Self {
        let leased = primary.is_some_and(|primary| primary.signal == Signal::Lease);
        Self {
            primary,
            lease: if leased {
                Lease::read(subnet_file)
            } else {
                Lease::default()
            },
            tunnel_pending,
        }
    }

    pub fn judge(&self, hop: Option<&Hop>) -> std::result::Result<Way, Fault> {
        let hop = hop.ok_or(Fault::NoRoute)?;
        let route = format!("{} dev {}", hop.route, hop.link.name);
        if let Some(primary) = self.primary {
            self.judge_route(primary, hop, route.clone())?;
        }
        let link_local =
            |source: &IpAddr| matches!(source, IpAddr::V6(v6) if v6.is_unicast_link_local());
        match hop.source.filter(|source| !link_local(source)) {
            None => Err(Fault::NoSource { route }),
            Some(_) if !hop.carrier => Err(Fault::NoCarrier { route }),
            Some(source) => Ok(Way {
                source,
                device: hop.link.name.clone(),
                index: hop.link.index,
                route,
            }),
        }
    }

    /// Whether the primary routes to any peer without a tunnel.
    pub fn has_direct_routes(&self, routes: &mut RouteSocket) -> Result<bool> {
        let Some(primary) = self.primary else {
            return Ok(false);
        };
        for &protocol in primary.direct_protocols {
            let made = routes.routes(RouteFilter {
                protocol: Some(protocol),
                ..RouteFilter::default()
            })?;
            if made
                .iter()
                .any(|route| !route.onlink && self.is_peer_route(primary, route))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn judge_route(
        &self,
        primary: &Primary,
        hop: &Hop,
        route: String,
    ) -> std::result::Result<(), Fault> {
        let name = primary.name;
        if hop.route.is_default() || hop.route.kind != RouteKind::Unicast {
            return Err(Fault::Foreign {
                primary: name,
                route,
            });
        }
        if primary.is_tunnel(&hop.link.name) {
            return match hop.source {
                Some(source) if !hop.link.addresses.contains(&source) => {
                    Err(Fault::BorrowedSource { route })
                }
                Some(source) if self.is_outside_lease(source) => Err(Fault::StaleSource { route }),
                _ => Ok(()),
            };
        }
        if self.is_pod_route(primary, hop) {
            return Ok(());
        }
        match &self.tunnel_pending {
            _ if !self.is_peer_route(primary, &hop.route) => Err(Fault::Foreign {
                primary: name,
                route,
            }),
            // BIRD installs routes whether or not Felix has made the tunnel that they should take.
            Some(pending) if primary.signal == Signal::Felix => Err(Fault::Bypass {
                primary: name,
                route,
                pending: pending.clone(),
            }),
            _ => Ok(()),
        }
    }

    /// Toward a pod of this node.
    fn is_pod_route(&self, primary: &Primary, hop: &Hop) -> bool {
        let named = primary
            .pod_links
            .iter()
            .any(|prefix| hop.link.name.starts_with(prefix));
        let leased = self
            .lease
            .subnets
            .iter()
            .any(|&subnet| covers(subnet, hop.route.destination));
        hop.route.gateway.is_none() && (named || leased)
    }

    /// Toward another node's pods, by that node's own address.
    fn is_peer_route(&self, primary: &Primary, route: &Route) -> bool {
        let subnet = route.destination;
        let fits = match primary.signal {
            // Canal keeps its lease from the host.
            Signal::Lease
                if primary.name != PrimaryName::Canal || self.lease != Lease::default() =>
            {
                (self.lease.networks.iter())
                    .any(|&network| covers(network, subnet) && subnet.prefix() > network.prefix())
            }
            Signal::Felix => !route.is_default(),
            _ if subnet.is_ipv4() => subnet.prefix() >= WIDEST_SUBNET_V4,
            _ => subnet.prefix() >= WIDEST_SUBNET_V6,
        };
        fits && route.gateway.is_some() && primary.direct_protocols.contains(&route.protocol)
    }

    fn is_outside_lease(&self, source: IpAddr) -> bool {
        let subnets = || {
            self.lease
                .subnets
                .iter()
                .filter(|subnet| subnet.is_ipv4() == source.is_ipv4())
        };
        subnets().next().is_some() && !subnets().any(|subnet| subnet.contains(source))
    }
}

impl Primary {
    /// Whether it runs, and has none of the overlays by which it would route to peers itself.
    pub fn runs_without_overlay(&self, routes: &mut RouteSocket) -> Result<bool> {
        let ([own], [_, ..]) = (self.tunnels, self.overlays) else {
            return Ok(false);
        };
        for overlay in self.overlays {
            if routes.link_by_name(overlay)?.is_some() {
                return Ok(false);
            }
        }
        match routes.link_by_name(own)? {
            Some(link) => Ok(LinkState::observe(link, routes)?.is_ready()),
            None => Ok(false),
        }
    }
}

fn covers(outer: IpNetwork, inner: IpNetwork) -> bool {
    outer.contains(inner.ip()) && outer.prefix() <= inner.prefix()
}
