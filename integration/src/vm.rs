//! A test in two halves: one here, beside a control plane, and one in the VM, for its kernel.
//!
//! ```text
//! bridge `lan`, 192.0.2.254 --- tap === the VM: bridge `lan`, 192.0.2.253 --- machines
//! ```

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use berth_tests::isolate::repository;
use berth_tests::poll::{SLOWDOWN, setting};
use berth_tests::{ROUTER, Running, isolated_for};

use crate::SLOW;
use crate::kubernetes::{ControlPlane, isolated_cluster};
use crate::machine::Lan;

const TAP: &str = "BERTH_VM_TAP";
pub(crate) const GUEST: &str = "192.0.2.253";
/// Keeps the namespace that has the VM's network device open, for the isolated test.
const HOLD_NAMESPACE: &str = r#"exec 9</proc/self/ns/net; exec "$@""#;

/// Whether this is the half that [`Lan::run_guest`] started.
pub fn is_guest() -> bool {
    env::var_os(TAP).is_some()
}

/// As [`isolated_cluster`], for a case whose workers need the VM's kernel. The control plane stays
/// outside, since it would starve them of emulated processors.
pub fn with_workers_inside(limit: Duration, body: impl FnOnce()) {
    if is_guest() {
        return isolated_cluster(limit, body);
    }
    isolated_for(limit + SLOW, || {
        let lan = Lan::create();
        let api = ControlPlane::start(&[]);
        let slowdown = (SLOWDOWN, setting(SLOWDOWN, 5).to_string());
        lan.run_guest_with(limit, &[api.hand_over(), slowdown]);
    });
}

impl Lan {
    /// Runs the calling test again in the VM, whose only cable leads to this network.
    pub fn run_guest(&self, limit: Duration) {
        self.run_guest_with(limit, &[]);
    }

    fn run_guest_with(&self, limit: Duration, variables: &[(&str, String)]) {
        self.ip("tuntap add to-vm mode tap; link set to-vm master lan up");
        let thread = thread::current();
        let name = thread.name().expect("a test's thread bears its name");
        let mut command = Command::new(repository().join("scripts/vm"));
        command
            .envs(variables.iter().cloned())
            .env(TAP, "to-vm")
            .env("BERTH_VM_TIMEOUT", limit.as_secs().to_string())
            .args(["bash", "-c", HOLD_NAMESPACE, "guest"])
            .arg(env::current_exe().expect("this program's path"))
            .args([name, "--exact", "--include-ignored", "--nocapture"]);
        let outcome = Running::start(&mut command, "").wait();
        eprint!("{}{}", outcome.stdout, outcome.stderr);
        assert!(outcome.success(), "failed in the VM");
    }

    /// In the VM: the far part of the network that started it.
    pub fn join() -> Self {
        let lan = Self::create();
        lan.run("modprobe virtio_net");
        lan.run("nsenter --net=/proc/1/fd/9 ip link set eth0 netns 1");
        lan.ip(&format!(
            "addr del {ROUTER}/24 dev lan; addr add {GUEST}/24 dev lan
             link set lan address 02:00:00:00:00:fd; link set eth0 master lan up"
        ));
        lan
    }
}
