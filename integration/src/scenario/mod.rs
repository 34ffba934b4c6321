//! Scenarios: they observe and return what they saw. Tests assert on that, and the demo prints it.

pub mod boot_race;
pub mod coexistence;
pub mod fabric;
pub mod late_primary;
mod timeline;

use berth_tests::{POD_PORT, eventually_within};

pub use self::timeline::Timeline;
use crate::SLOW;
use crate::berth::TARGET;
use crate::load::Endpoint;
use crate::machine::Machine;

/// Where the pod under test answers on its node.
pub const HOST_PORT: u16 = 8080;

/// What a program gets that asks the kernel, once, for its source address toward `address`.
fn look_up_source(machine: &Machine, address: &str) -> String {
    let route = machine.show(&format!("route get {address}"));
    route[0]["prefsrc"]
        .as_str()
        .unwrap_or("no address")
        .to_owned()
}

/// The source address that the gateway pod sees, once `machine` can reach it.
fn true_source(machine: &Machine, address: &str) -> String {
    let gateway = Endpoint {
        pod: TARGET,
        address,
        port: POD_PORT,
    };
    eventually_within(SLOW / 3, || gateway.answers(machine))
}
