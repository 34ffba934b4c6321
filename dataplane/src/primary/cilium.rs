//! Cilium. With an overlay every pod route leads to `cilium_host`; without, the network may route.

use berth_conflist::entry::PrimaryName;
use nix::libc::{RTPROT_BOOT, RTPROT_KERNEL};

use super::{Primary, Signal};

pub const CILIUM: Primary = Primary {
    name: PrimaryName::Cilium,
    tunnels: &["cilium_host"],
    numbered_tunnels: &[],
    signal: Signal::None,
    direct_protocols: &[RTPROT_KERNEL, RTPROT_BOOT],
    pod_links: &["lxc"],
    overlays: &["cilium_vxlan", "cilium_geneve"],
};
