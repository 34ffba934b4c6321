//! Makes `iptables` mean to a child what it means on the host. In the agent's image it may not.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use berth_dataplane::STATE_DIR;

use super::{Backend, Ruleset, tool};

/// The kubelet makes this chain with the host's iptables, for containers to go by.
const HINT_CHAIN: &str = "KUBE-IPTABLES-HINT";

/// A `PATH` for a child. Without the kubelet's hint, the `iptables` at hand is the host's.
pub fn search_path() -> OsString {
    let folders = hinted()
        .and_then(link_to)
        .into_iter()
        .chain(tool::folders());
    env::join_paths(folders).unwrap_or_default()
}

fn hinted() -> Option<&'static str> {
    let mangle = Ruleset::read(|id| id.name == "mangle" && id.backend != Backend::Nftables);
    let hinted = mangle
        .tables
        .iter()
        .find(|table| table.chains.iter().any(|chain| chain.name == HINT_CHAIN))?;
    Some(if hinted.id.backend == Backend::IptablesLegacy {
        "legacy"
    } else {
        "nft"
    })
}

/// A folder in which the plain names lead to the variant. It goes with the rest of berth's state.
fn link_to(variant: &str) -> Option<PathBuf> {
    let folder = Path::new(STATE_DIR).join(format!("iptables-{variant}"));
    fs::create_dir_all(&folder).ok()?;
    for name in ["iptables", "ip6tables"] {
        if !folder.join(name).exists() {
            symlink(tool::find(&format!("{name}-{variant}"))?, folder.join(name)).ok()?;
        }
    }
    Some(folder)
}
