//! What berth observes and changes in the kernel.

pub mod attachment;
pub mod finding;
pub mod gate;
pub mod hostport;
pub mod http;
pub mod net;
pub mod netlink;
pub mod primary;
pub mod sandbox;
pub mod store;
pub mod watch;

/// Where berth keeps what lasts for one boot.
pub const STATE_DIR: &str = "/run/berth";
