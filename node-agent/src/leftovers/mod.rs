//! What an old CNI left on a node: observed once, attributed without I/O, removed in a safe order.

mod attribute;
mod backup;
mod cni;
mod guard;
mod item;
mod lookup;
mod observe;
mod pods;
mod routes;

use std::path::{Path, PathBuf};

pub use attribute::Leftovers;
pub use backup::Backup;
pub use cni::{Cni, bridge_of, is_standalone};
pub use item::{Item, Tally, remove};
pub use observe::{Observed, Source, Unread};
pub use pods::Pod;
pub use routes::is_tunnel;

pub const CILIUM_CLEANUP: &str = "in a privileged pod of Cilium's image on this node, run: cilium-dbg post-uninstall-cleanup --all-state";

/// The network that flannel's manifest and k3s name.
const FLANNEL_NETWORK: &str = "cbr0";

/// Where the host-local plugin keeps a network's leases; `None` if the name would lead elsewhere.
fn leases(network: &str) -> Option<PathBuf> {
    let plain = !network.is_empty() && !network.contains('/') && !network.starts_with('.');
    plain.then(|| Path::new("/var/lib/cni/networks").join(network))
}
