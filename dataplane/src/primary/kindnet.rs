//! kindnet: a route to each peer's subnet, and no link of its own.

use berth_conflist::entry::PrimaryName;
use nix::libc::RTPROT_BOOT;

use super::{Primary, Signal};

pub const KINDNET: Primary = Primary {
    name: PrimaryName::Kindnet,
    tunnels: &[],
    numbered_tunnels: &[],
    signal: Signal::None,
    direct_protocols: &[RTPROT_BOOT],
    pod_links: &["veth", "knet", "kind-br"],
    overlays: &[],
};
