//! The network that joins the machines.
//!
//! ```text
//! the caller's namespace: bridge `lan`, 192.0.2.254, with no uplink
//!     |-- n1  eth0 192.0.2.11, pods in 10.244.1.0/24
//!     '-- n2  eth0 192.0.2.12, pods in 10.244.2.0/24 ...
//! ```

use std::fs;
use std::ops::Deref;

use berth_tests::{Host, ROUTER, Site};

use super::root::Root;
use super::{Machine, SHARED};
use crate::vm;

/// The caller's own namespace: the machines' switch and default gateway, and a client outside the
/// pod network. It forwards nothing.
pub struct Lan(Host);

impl Deref for Lan {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.0
    }
}

impl Lan {
    pub fn create() -> Self {
        let host = Host::current("lan");
        fs::create_dir_all(SHARED).expect("making the shared folder");
        host.ip(&format!(
            "link set lo up; link add lan up address 02:00:00:00:00:fe type bridge
             addr add {ROUTER}/24 dev lan"
        ));
        host.sysctl("ipv4/ip_forward", "0");
        host.sysctl("bridge/bridge-nf-call-iptables", "0");
        Self(host)
    }

    /// Its own address, which is not the machines' gateway in the VM.
    pub fn address(&self) -> &'static str {
        if vm::is_guest() { vm::GUEST } else { ROUTER }
    }

    /// Installs and boots machine `number`, counting from 1.
    pub fn machine(&self, number: u8) -> Machine {
        let name = format!("n{number}");
        let mut machine = Machine {
            root: Root(format!("/run/rig/machines/{name}").into()),
            name,
            site: site(number),
            lan: self.0.clone(),
            boot: None,
        };
        machine.reinstall();
        machine
    }
}

/// The place of machine `number`.
pub fn site(number: u8) -> Site {
    Site::new(number, &format!("192.0.2.{}", 10 + number))
}
