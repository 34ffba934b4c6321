//! Calico, with IPIP, VXLAN, WireGuard or no encapsulation.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use berth_conflist::entry::PrimaryName;

use super::{Primary, Signal};
use crate::http;
use crate::netlink::{Result, RouteFilter, RouteKind, RouteSocket};

const BIRD: u8 = 12;
const FELIX: u8 = 80;
const FELIX_HEALTH: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9099);
const FELIX_PATIENCE: Duration = Duration::from_millis(200);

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

/// Whether the blackhole over one of this node's address blocks is in.
pub fn has_block_route(routes: &mut RouteSocket) -> Result<bool> {
    let blackholes = routes.routes(RouteFilter {
        kind: Some(RouteKind::BlackHole),
        ..RouteFilter::default()
    })?;
    let mut protocols = blackholes.iter().map(|route| route.protocol);
    Ok(protocols.any(|protocol| CALICO.direct_protocols.contains(&protocol)))
}

pub fn felix_is_ready() -> bool {
    http::get(FELIX_HEALTH, "/readiness", FELIX_PATIENCE)
        .is_ok_and(|response| (200..300).contains(&response.code))
}
