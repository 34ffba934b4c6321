//! Network sysctls inside an unprivileged container.

use std::path::Path;

use nix::mount::{MsFlags, mount};
use nix::sys::statvfs::{FsFlags, statvfs};

const OWN: &str = "/proc/sys/net";
/// Where the chart mounts the node's. Runtimes refuse a volume under `/proc` itself.
const VOLUME: &str = "/host/proc/sys/net";

/// Lays the volume over the container's read-only copy, for the agent and for the portmap that it runs.
pub fn make_writable() -> nix::Result<()> {
    if !Path::new(VOLUME).is_dir() || !statvfs(OWN)?.flags().contains(FsFlags::ST_RDONLY) {
        return Ok(());
    }
    mount(
        Some(VOLUME),
        OWN,
        None::<&str>,
        MsFlags::MS_BIND,
        None::<&str>,
    )
}
