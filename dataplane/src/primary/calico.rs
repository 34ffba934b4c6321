//! Calico, with IPIP, VXLAN, WireGuard or no encapsulation.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use berth_conflist::entry::PrimaryName;
use ipnetwork::IpNetwork;

use super::{Primary, Signal, bird};
use crate::http;
use crate::netlink::{Family, Result, Route, RouteFilter, RouteKind, RouteSocket};

/// The protocol numbers of BIRD's and Felix's routes.
pub const BIRD: u8 = 12;
pub const FELIX: u8 = 80;
const FELIX_HEALTH: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9099);
/// For the answer of one of its daemons.
pub const PATIENCE: Duration = Duration::from_millis(200);

/// The ipip module makes this link, down, whether or not Calico uses it.
pub const IPIP: &str = "tunl0";

pub const CALICO: Primary = Primary {
    name: PrimaryName::Calico,
    tunnels: &[
        IPIP,
        "vxlan.calico",
        "vxlan-v6.calico",
        "wireguard.cali",
        "wg-v6.cali",
    ],
    numbered_tunnels: &[],
    signal: Signal::Felix,
    direct_protocols: &[BIRD, FELIX],
    pod_links: &["cali"],
    overlays: &[],
};

/// How far calico-node has come, apart from its tunnels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Progress {
    /// It gives no sign.
    #[default]
    Silent,
    /// This daemon runs, and has yet to install its routes.
    Starting(&'static str),
    /// BIRD has routes for `tunl0` that are not in. It does not wait for Felix to set that link up.
    AwaitsIpip,
    Started,
}

impl Progress {
    /// A tunnel's address and Felix's readiness both come before the routes, by seconds where BIRD
    /// makes them. The block route comes with them, so this is needed only until that is in.
    pub fn ask_daemons() -> Self {
        if bird::is_starting() {
            return Self::Starting("BIRD");
        }
        let answer = http::get(FELIX_HEALTH, "/readiness", PATIENCE);
        match answer
            .map(|response| response.code)
            .map_err(|error| error.kind())
        {
            Ok(200..300) => Self::Started,
            Ok(503) | Err(ErrorKind::TimedOut) => Self::Starting("Felix"),
            _ => Self::Silent,
        }
    }
}

/// The protocol of the blackhole over one of this node's address blocks, if one is in.
pub fn block_protocol(routes: &mut RouteSocket) -> Result<Option<u8>> {
    // Each listing walks all of a family's routes, and IPv6 has three for every veth.
    for family in Family::BOTH {
        if let Some(block) = block_routes(family, routes)?.first() {
            return Ok(Some(block.protocol));
        }
    }
    Ok(None)
}

pub fn bird_reaches_a_peer() -> Result<bool> {
    let birds = RouteFilter {
        protocol: Some(BIRD),
        ..RouteFilter::default()
    };
    RouteSocket::has_route(birds, |route| route.gateway.is_some())
}

/// This node's address blocks, by the blackholes over them.
pub fn blocks(routes: &mut RouteSocket) -> Result<Vec<IpNetwork>> {
    let mut all = block_routes(Family::V4, routes)?;
    all.extend(block_routes(Family::V6, routes)?);
    Ok(all.iter().map(|route| route.destination).collect())
}

fn block_routes(family: Family, routes: &mut RouteSocket) -> Result<Vec<Route>> {
    let mut blackholes = routes.routes(RouteFilter {
        family: Some(family),
        kind: Some(RouteKind::BlackHole),
        ..RouteFilter::default()
    })?;
    blackholes.retain(|route| CALICO.direct_protocols.contains(&route.protocol));
    Ok(blackholes)
}
