//! What berth knows about each primary CNI: its links, its signals and its routes.

mod bird;
mod calico;
mod cilium;
mod flannel;
pub mod footprint;
mod kindnet;
mod path;
mod signals;
mod weave;

use berth_conflist::entry::PrimaryName;

pub use self::calico::blocks as calico_blocks;
pub use self::calico::{BIRD as BIRD_ROUTE, FELIX as FELIX_ROUTE, IPIP};
pub use self::flannel::{Lease, SUBNET_ENV};
pub use self::path::{Fault, Hop, Proof, Way};
pub use self::signals::{LinkState, Pending, Signals};

/// One primary, as data.
pub struct Primary {
    pub name: PrimaryName,
    /// The links that carry pod traffic to other nodes, and whose address peers see.
    tunnels: &'static [&'static str],
    /// Its VXLAN tunnels are these prefixes followed by a configurable id.
    numbered_tunnels: &'static [&'static str],
    signal: Signal,
    /// The protocols of its routes to peers that leave by an uplink.
    direct_protocols: &'static [u8],
    /// How the names of its links toward this node's own pods begin.
    pod_links: &'static [&'static str],
    /// Links whose absence means that it leaves routing to the network, as in a cloud.
    overlays: &'static [&'static str],
}

/// What opens the gate.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Signal {
    /// Its own ADD is the proof.
    None,
    /// Its one tunnel is up and addressed.
    Tunnel,
    /// `subnet.env` exists, and each tunnel that exists is up and addressed.
    Lease,
    /// One tunnel is up and addressed; with no tunnel, the block route is in or Felix is ready.
    Felix,
}

impl Primary {
    pub fn of(name: PrimaryName) -> &'static Self {
        match name {
            PrimaryName::Flannel => &flannel::FLANNEL,
            PrimaryName::Canal => &flannel::CANAL,
            PrimaryName::Calico => &calico::CALICO,
            PrimaryName::Weave => &weave::WEAVE,
            PrimaryName::Kindnet => &kindnet::KINDNET,
            PrimaryName::Cilium => &cilium::CILIUM,
        }
    }

    /// Whether there is anything to wait for.
    pub fn has_signals(&self) -> bool {
        self.signal != Signal::None
    }

    pub fn is_tunnel(&self, link: &str) -> bool {
        let numbered = |prefix| {
            link.strip_prefix(prefix)
                .is_some_and(|id| id.parse::<u32>().is_ok())
        };
        self.tunnels.contains(&link) || self.numbered_tunnels.iter().any(numbered)
    }
}

#[cfg(test)]
mod tests;
