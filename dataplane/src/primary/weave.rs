//! Weave Net. One bridge reaches every pod, so only a probe tells anything about a peer.

use berth_conflist::entry::PrimaryName;

use super::{Primary, Signal};

pub const WEAVE: Primary = Primary {
    name: PrimaryName::Weave,
    tunnels: &["weave"],
    numbered_tunnels: &[],
    signal: Signal::Tunnel,
    direct_protocols: &[],
    pod_links: &[],
    overlays: &[],
};
