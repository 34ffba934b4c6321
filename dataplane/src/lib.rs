//! What berth observes and changes in the kernel.

pub mod finding;
pub mod netlink;
