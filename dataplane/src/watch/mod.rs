//! Netlink and inotify, reduced to "look again".
//!
//! No event is trusted to describe state. A watcher that overruns or cannot be set up says so,
//! and its user looks at everything.

mod folders;
mod network;
mod pods;

use std::io;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, ppoll};

pub use folders::Folders;
pub use network::{Change, Network};
pub use pods::{PodChange, Pods};

/// Sleeps until a descriptor is ready, a signal arrives or `limit` passes.
pub fn sleep(descriptors: &mut [PollFd<'_>], limit: Duration) -> io::Result<()> {
    match ppoll(descriptors, Some(limit.into()), None) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// Whether the last [`sleep`] found something on this descriptor, an error included.
pub fn is_ready(descriptor: &PollFd<'_>) -> bool {
    descriptor.any().unwrap_or(true)
}
