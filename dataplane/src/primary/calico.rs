//! Calico, with IPIP, VXLAN, WireGuard or no encapsulation.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use berth_conflist::entry::PrimaryName;
use ipnetwork::IpNetwork;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

use super::{Primary, Signal};
use crate::http;
use crate::netlink::{Family, Result, RouteFilter, RouteKind, RouteSocket};

/// The protocol numbers of BIRD's and Felix's routes.
pub const BIRD: u8 = 12;
pub const FELIX: u8 = 80;
const FELIX_HEALTH: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9099);
const BIRD_CONTROL: &str = "/run/calico/bird.ctl";
const PATIENCE: Duration = Duration::from_millis(200);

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
    Started,
}

impl Progress {
    /// A tunnel's address and Felix's readiness both come before the routes, by seconds where BIRD
    /// makes them. The block route comes with them, so this is needed only until that is in.
    pub fn ask_daemons() -> Self {
        if bird_is_starting() {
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

/// Whether the blackhole over one of this node's address blocks is in.
pub fn has_block_route(routes: &mut RouteSocket) -> Result<bool> {
    // Each listing walks all of a family's routes, and IPv6 has three for every veth.
    Ok(!blocks_of(Family::V4, routes)?.is_empty() || !blocks_of(Family::V6, routes)?.is_empty())
}

/// This node's address blocks, by the blackholes over them.
pub fn blocks(routes: &mut RouteSocket) -> Result<Vec<IpNetwork>> {
    Ok([
        blocks_of(Family::V4, routes)?,
        blocks_of(Family::V6, routes)?,
    ]
    .concat())
}

fn blocks_of(family: Family, routes: &mut RouteSocket) -> Result<Vec<IpNetwork>> {
    let blackholes = routes.routes(RouteFilter {
        family: Some(family),
        kind: Some(RouteKind::BlackHole),
        ..RouteFilter::default()
    })?;
    let own = (blackholes.iter()).filter(|route| CALICO.direct_protocols.contains(&route.protocol));
    Ok(own.map(|route| route.destination).collect())
}

/// BIRD makes its socket before it reads its configuration, and leaves it when it ends for want of
/// one. Once it runs, it keeps its routes from the kernel until it has heard from its peers.
fn bird_is_starting() -> bool {
    match bird_status() {
        Ok(status) => status.contains("recovery in progress"),
        Err(error) => matches!(
            error.kind(),
            ErrorKind::ConnectionRefused | ErrorKind::WouldBlock
        ),
    }
}

fn bird_status() -> io::Result<String> {
    const LAST_LINE: &str = "0013 ";
    const LONGEST: u64 = 4096;
    // Without blocking, since the queue of a BIRD that is stuck fills up.
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    connect(socket.as_raw_fd(), &UnixAddr::new(BIRD_CONTROL)?)?;
    let mut stream = UnixStream::from(socket);
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"show status\n")?;
    let lines = BufReader::new(stream.take(LONGEST)).lines();
    let ends = |line: &String| line.starts_with(LAST_LINE);
    lines
        .take_while(|line| !line.as_ref().is_ok_and(ends))
        .collect()
}
