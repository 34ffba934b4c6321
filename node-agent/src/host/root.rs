//! Working on the host from a `kubectl debug node` pod, which has the host's root at `/host`.

use std::env;
use std::path::Path;

use anyhow::Context;

use super::folders::{CUSTOMARY_ROOT, on_host};
use crate::config::Flags;

/// Makes a whole host that is mounted here this process's root, so that its files, links, processes
/// and tools are the ones seen. Returns the flags as they read from there.
///
/// The agent's own pod has only some of the host's folders, and stays where it is.
pub fn enter(flags: &Flags) -> anyhow::Result<Flags> {
    let root = std::path::absolute(
        flags
            .host_root
            .as_deref()
            .unwrap_or(Path::new(CUSTOMARY_ROOT)),
    )?;
    let mut flags = flags.clone();
    if root == Path::new("/") || !root.join("proc/1").is_dir() || !root.join("etc").is_dir() {
        return Ok(flags);
    }
    for folder in flags
        .cni_conf_dir
        .iter_mut()
        .chain(&mut flags.cni_bin_dir)
        .chain([&mut flags.cni_cache_dir])
    {
        *folder = on_host(&root, &std::path::absolute(&folder)?);
    }
    flags.host_root = None;
    super::tool::keep_own_root(&root).context("cannot open the root folder")?;
    (nix::unistd::chroot(&root)
        .map_err(Into::into)
        .and_then(|()| env::set_current_dir("/")))
    .with_context(|| {
        format!(
            "cannot enter the host at {} (kubectl debug needs --profile=sysadmin)",
            root.display()
        )
    })?;
    Ok(flags)
}
