//! Making a stopped process lose netlink events, and showing that it has.

use crate::files;
use crate::host::Host;

/// Several times what a socket's default buffer holds.
const EVENTS: usize = 4000;

/// The subscriptions that a process can hold, by protocol.
#[derive(Clone, Copy)]
pub enum Netlink {
    Route = 0,
    Netfilter = 12,
}

impl Netlink {
    /// Raises more events on `host` than a socket can queue, none of which concerns berth.
    pub fn flood(self, host: &Host) {
        let addresses = (0..EVENTS).map(|n| format!("172.16.{}.{}", n / 250, n % 250));
        match self {
            Self::Route => {
                let add = |address| format!("route replace blackhole {address} table 77\n");
                let adds: String = addresses.map(add).collect();
                host.ip(&(adds + "route flush table 77"));
            }
            Self::Netfilter => {
                let add = |address| format!("add rule ip flood rules ip daddr {address} counter\n");
                let adds: String = addresses.map(add).collect();
                host.nft(&format!("table ip flood {{ chain rules {{}}; }}\n{adds}"));
            }
        }
    }

    /// How many of the node's sockets of this protocol have dropped events.
    pub fn overrun_sockets(self) -> usize {
        let protocol = (self as u8).to_string();
        let has_dropped = |line: &&str| {
            let fields: Vec<_> = line.split_whitespace().collect();
            fields[1] == protocol && fields[8] != "0"
        };
        let sockets = files::read("/proc/net/netlink");
        sockets.lines().filter(has_dropped).count()
    }
}
