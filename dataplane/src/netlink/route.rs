//! Routes, and the kernel's choice among them.

use std::fmt;
use std::net::IpAddr;

pub use berth_conflist::entry::MAIN_TABLE;
use ipnetwork::IpNetwork;
use netlink_packet_core::{DecodeError, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE, Parseable};
pub use netlink_packet_route::route::RouteType as RouteKind;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::{Errno, Family, Result, RouteSocket};

/// How a lookup fails on no route, or on an unreachable, blackhole or prohibit route.
const NO_ROUTE: [Errno; 4] = [
    Errno::ENETUNREACH,
    Errno::EHOSTUNREACH,
    Errno::EINVAL,
    Errno::EACCES,
];

/// How a listing fails on a table or a link that does not exist.
const NO_SUCH_PLACE: [Errno; 2] = [Errno::ENOENT, Errno::ENODEV];

/// A route. Of several next hops, it holds the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub destination: IpNetwork,
    pub kind: RouteKind,
    pub gateway: Option<IpAddr>,
    /// The index of the link that it leaves by.
    pub link: Option<u32>,
    /// The preferred source address.
    pub source: Option<IpAddr>,
    pub onlink: bool,
    pub table: u32,
    /// Who made it: 2 the kernel, 3 `ip route`, 12 BIRD.
    pub protocol: u8,
    pub scope: u8,
    pub priority: Option<u32>,
    pub mtu: Option<u32>,
    pub advmss: Option<u32>,
}

/// Which routes to list; the default is all of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct RouteFilter {
    pub family: Option<Family>,
    pub kind: Option<RouteKind>,
    pub table: Option<u32>,
    pub protocol: Option<u8>,
    pub link: Option<u32>,
}

/// How the kernel would send a packet now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lookup {
    pub link: Option<u32>,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
    /// The route that decided it.
    pub matched: Route,
}

impl Route {
    /// A unicast route in the main table, as `ip route add` would begin it.
    pub fn to(destination: IpNetwork) -> Self {
        Self {
            destination,
            kind: RouteKind::Unicast,
            gateway: None,
            link: None,
            source: None,
            onlink: false,
            table: MAIN_TABLE,
            protocol: nix::libc::RTPROT_BOOT,
            scope: nix::libc::RT_SCOPE_UNIVERSE,
            priority: None,
            mtu: None,
            advmss: None,
        }
    }

    pub fn is_default(&self) -> bool {
        self.destination.prefix() == 0
    }

    /// `None` for a family other than IP.
    pub fn parse(payload: &[u8]) -> std::result::Result<Option<Self>, DecodeError> {
        let RouteMessage {
            header, attributes, ..
        } = RouteMessage::parse(payload)?;
        let anywhere = match header.address_family {
            AddressFamily::Inet => Family::V4.unspecified(),
            AddressFamily::Inet6 => Family::V6.unspecified(),
            _ => return Ok(None),
        };
        let destination = attributes.iter().find_map(|attribute| match attribute {
            RouteAttribute::Destination(address) => ip(address),
            _ => None,
        });
        let prefix = header.destination_prefix_length;
        let Ok(destination) = IpNetwork::new(destination.unwrap_or(anywhere), prefix) else {
            return Ok(None);
        };
        let mut route = Self {
            kind: header.kind,
            onlink: header.flags.contains(RouteFlags::Onlink),
            table: header.table.into(),
            protocol: header.protocol.into(),
            scope: header.scope.into(),
            ..Self::to(destination)
        };
        route.absorb(&attributes);
        Ok(Some(route))
    }

    fn absorb(&mut self, attributes: &[RouteAttribute]) {
        for attribute in attributes {
            match attribute {
                RouteAttribute::Gateway(address) => self.gateway = ip(address),
                RouteAttribute::Via(RouteVia::Inet6(address)) => {
                    self.gateway = Some((*address).into())
                }
                RouteAttribute::PrefSource(address) => self.source = ip(address),
                RouteAttribute::Oif(index) => self.link = Some(*index),
                RouteAttribute::Table(table) => self.table = *table,
                RouteAttribute::Priority(priority) => self.priority = Some(*priority),
                RouteAttribute::MultiPath(hops) => {
                    if let Some(first) = hops.first() {
                        self.link = Some(first.interface_index);
                        self.absorb(&first.attributes);
                    }
                }
                RouteAttribute::Metrics(metrics) => {
                    for metric in metrics {
                        match metric {
                            RouteMetric::Mtu(mtu) => self.mtu = Some(*mtu),
                            RouteMetric::Advmss(advmss) => self.advmss = Some(*advmss),
                            _ => {}
                        }
                    }
                }
                _ => {}
            }
        }
    }

    fn message(&self) -> RouteMessage {
        let mut message = addressed_to(self.destination);
        message.header.kind = self.kind;
        message.header.protocol = self.protocol.into();
        message.header.scope = self.scope.into();
        message.header.flags.set(RouteFlags::Onlink, self.onlink);
        let metrics = [
            self.mtu.map(RouteMetric::Mtu),
            self.advmss.map(RouteMetric::Advmss),
        ];
        let metrics: Vec<_> = metrics.into_iter().flatten().collect();
        let gateway = self.gateway.map(|gateway| match gateway {
            IpAddr::V6(via) if self.destination.is_ipv4() => {
                RouteAttribute::Via(RouteVia::Inet6(via))
            }
            _ => RouteAttribute::Gateway(gateway.into()),
        });
        let attributes = [
            Some(RouteAttribute::Table(self.table)),
            gateway,
            self.link.map(RouteAttribute::Oif),
            (self.source).map(|source| RouteAttribute::PrefSource(source.into())),
            self.priority.map(RouteAttribute::Priority),
            (!metrics.is_empty()).then_some(RouteAttribute::Metrics(metrics)),
        ];
        message.attributes.extend(attributes.into_iter().flatten());
        message
    }
}

/// As `ip route` would begin it; the link's name is the caller's to add.
impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            RouteKind::BlackHole => f.write_str("blackhole ")?,
            RouteKind::Unreachable => f.write_str("unreachable ")?,
            RouteKind::Prohibit => f.write_str("prohibit ")?,
            _ => {}
        }
        match self.is_default() {
            true => f.write_str("default")?,
            false => write!(f, "{}", self.destination)?,
        }
        if let Some(gateway) = self.gateway {
            write!(f, " via {gateway}")?;
        }
        if self.table != MAIN_TABLE {
            write!(f, " table {}", self.table)?;
        }
        Ok(())
    }
}

impl RouteFilter {
    fn families(self) -> impl Iterator<Item = Family> {
        let is_wanted = move |family: &Family| self.family.is_none_or(|wanted| wanted == *family);
        Family::BOTH.into_iter().filter(is_wanted)
    }

    fn message(self, family: Family) -> Message {
        let mut message = RouteMessage::default();
        message.header.address_family = family.into();
        message.header.kind = self.kind.unwrap_or(RouteKind::Unspec);
        message.header.protocol = self.protocol.unwrap_or(0).into();
        (message.attributes).extend(self.table.map(RouteAttribute::Table));
        (message.attributes).extend(self.link.map(RouteAttribute::Oif));
        Message::GetRoute(message)
    }
}

impl RouteSocket {
    /// The kernel does the filtering. A table or link that does not exist has no routes.
    pub fn routes(&mut self, filter: RouteFilter) -> Result<Vec<Route>> {
        let mut routes = Vec::new();
        for family in filter.families() {
            let found = (self.query(
                "read routes",
                filter.message(family),
                NLM_F_DUMP,
                Route::parse,
            ))
            .or_else(|error| error.or(&NO_SUCH_PLACE, Vec::new()))?;
            // A kernel without IPv6 answers for every family that it has.
            routes.extend(
                found
                    .iter()
                    .filter(|route| Family::of(route.destination.ip()) == family),
            );
        }
        Ok(routes)
    }

    /// Whether the caller's namespace has such a route. It reads no further than the first.
    pub fn has_route(
        filter: RouteFilter,
        mut is_wanted: impl FnMut(Route) -> bool,
    ) -> Result<bool> {
        for family in filter.families() {
            let request = super::request(&filter.message(family), NLM_F_DUMP);
            let is_wanted = |payload: &[u8]| {
                Route::parse(payload).is_ok_and(|route| route.is_some_and(&mut is_wanted))
            };
            if (Self::open()?.0.find("read routes", &request, is_wanted))
                .or_else(|error| error.or(&NO_SUCH_PLACE, false))?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The route that a packet to `destination` would take; `None` if it could not be sent.
    pub fn matching_route(&mut self, destination: IpAddr) -> Result<Option<Route>> {
        self.get_route(destination, RouteFlags::FibMatch | RouteFlags::LookupTable)
    }

    /// That route, with the link and source address that the kernel would choose.
    pub fn lookup(&mut self, destination: IpAddr) -> Result<Option<Lookup>> {
        // An answer assembled across a change could pair a tunnel's route with the uplink's source.
        let mut matched = self.matching_route(destination)?;
        for _ in 0..8 {
            let chosen = self.get_route(destination, RouteFlags::empty())?;
            let before = std::mem::replace(&mut matched, self.matching_route(destination)?);
            if before == matched {
                return Ok(chosen.zip(matched).map(|(chosen, matched)| Lookup {
                    link: chosen.link,
                    gateway: chosen.gateway,
                    source: chosen.source,
                    matched,
                }));
            }
        }
        Ok(None)
    }

    /// Adds the route ahead of any IPv4 route with the same destination, table and priority.
    pub fn add_route(&mut self, route: &Route) -> Result<()> {
        let message = Message::NewRoute(route.message());
        (self.change(&format!("add the route {route}"), message, NLM_F_CREATE))
            .or_else(|error| error.or(&[Errno::EEXIST], ()))
    }

    /// Adds the route, in place of one with the same destination, table and priority.
    pub fn replace_route(&mut self, route: &Route) -> Result<()> {
        let message = Message::NewRoute(route.message());
        self.change(
            &format!("add the route {route}"),
            message,
            NLM_F_CREATE | NLM_F_REPLACE,
        )
    }

    /// Succeeds if the route is gone already.
    pub fn delete_route(&mut self, route: &Route) -> Result<()> {
        let message = Message::DelRoute(route.message());
        (self.change(&format!("delete the route {route}"), message, 0))
            .or_else(|error| error.or(&[Errno::ESRCH, Errno::ENODEV], ()))
    }

    fn get_route(&mut self, destination: IpAddr, mut flags: RouteFlags) -> Result<Option<Route>> {
        if destination.is_ipv6() {
            flags.remove(RouteFlags::LookupTable);
        }
        let mut message = addressed_to(destination.into());
        message.header.flags = flags;
        match self.query(
            "look up a route",
            Message::GetRoute(message),
            0,
            Route::parse,
        ) {
            Ok(mut routes) => Ok(routes.pop()),
            Err(error) => error.or(&NO_ROUTE, None),
        }
    }
}

fn addressed_to(destination: IpNetwork) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = Family::of(destination.ip()).into();
    message.header.destination_prefix_length = destination.prefix();
    (message.attributes).push(RouteAttribute::Destination(destination.ip().into()));
    message
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some((*address).into()),
        RouteAddress::Inet6(address) => Some((*address).into()),
        _ => None,
    }
}
