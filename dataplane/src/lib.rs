//! What berth observes and changes in the kernel.

pub mod finding;
pub mod gate;
pub mod http;
pub mod netlink;
pub mod primary;
pub mod watch;

/// Where berth keeps what lasts for one boot.
pub const STATE_DIR: &str = "/run/berth";
