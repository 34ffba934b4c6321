//! The test rig: throwaway namespaces, hosts that serve and ask, pods wired by real plugins, and
//! stand-ins for a container runtime and for primary CNIs.
//!
//! A method that sets something up panics when it cannot. A method that judges comes in two forms:
//! one returns a `Result`, for [`eventually`] and [`steadily`], and an `expect` form panics.

pub mod agent;
pub mod bird;
pub mod cni;
mod crash;
mod disk;
pub mod files;
pub mod host;
pub mod isolate;
pub mod node;
mod overrun;
pub mod pod;
pub mod poll;
pub mod primary;
pub mod process;
pub mod runtime;
pub mod traffic;
pub mod wiring;

pub use agent::Agent;
pub use cni::{Call, CniError, mapping, tcp, tcp_and_udp, udp};
pub use disk::{Disk, DiskFault};
pub use host::Host;
pub use isolate::{isolated, isolated_for};
pub use node::{
    CLIENT, CLIENT6, Cluster, FAR, LOCALHOST, NODE, NODE_B, NODE6, Node, PEER, POD_PORT, REMOTE,
    ROUTER, TARGET, TARGET_PORT,
};
pub use overrun::Netlink;
pub use pod::{Pod, PodSpec};
pub use poll::{eventually, eventually_within, in_parallel, settles, steadily};
pub use primary::{Kind, Site, StandIn, Step};
pub use process::{Outcome, Running};
pub use runtime::{Runtime, Sandbox};
pub use traffic::{Answer, Connection, Proto};
pub use wiring::{Families, Wiring};
