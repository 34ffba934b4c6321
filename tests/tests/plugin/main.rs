//! Black-box tests of the built plugin. They judge by packets, exit codes and printed JSON.
//!
//! The suite runs on this machine's kernel and again in the VM, which skips the tests whose names
//! end in `exhaustively` and adds the ignored ones.

mod bad_input;
mod claims;
mod coexistence;
mod conditions;
mod crashes;
mod drivers;
mod faults;
mod gate;
mod host_side;
mod ports;
mod protocol;
mod routes;
mod stand_ins;
mod udp_flows;

use berth_tests::{Cluster, Node, isolated};

/// The hostPort of most tests.
const PORT: u16 = 8080;

fn on_node(test: impl FnOnce(&Node)) {
    isolated(|| test(&Node::boot()));
}

fn in_cluster(test: impl FnOnce(&Cluster)) {
    isolated(|| test(&Cluster::boot()));
}
