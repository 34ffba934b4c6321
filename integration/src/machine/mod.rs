//! Machines: hosts with a root file system and processes of their own, which can be rebooted.

pub(crate) mod cgroup;
mod init;
mod lan;
pub(crate) mod root;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{env, fs, thread};

use berth_tests::isolate::PATH;
use berth_tests::{Host, Outcome, ROUTER, Running, Site, eventually};
use nix::sys::signal::Signal;

use self::init::Init;
pub use self::lan::{Lan, site};
use self::root::Root;

/// A folder that the caller writes and every machine reads.
pub const SHARED: &str = "/run/rig/shared";

/// As a [`Host`], it runs the caller's tools in its network namespace; [`Machine::exec`] and
/// [`Machine::spawn`] run programs wholly inside. A failing test prints their logs.
pub struct Machine {
    pub name: String,
    pub site: Site,
    root: Root,
    lan: Host,
    boot: Option<Boot>,
}

struct Boot {
    host: Host,
    /// Declared before `init`, so that they are reaped first.
    daemons: Mutex<BTreeMap<String, Running>>,
    init: Init,
}

impl Deref for Machine {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.booted().host
    }
}

impl Machine {
    /// Its uplink's address.
    pub fn address(&self) -> &str {
        &self.site.uplink
    }

    /// Cuts the power. Its files stay, except those in `/run`.
    pub fn halt(&mut self) {
        if let Some(mut boot) = self.boot.take() {
            boot.host.stop_serving();
            boot.init.cut_power();
            // The kernel would remove the veth only in its own time.
            self.lan
                .try_run(&["ip", "link", "del", &format!("to-{}", self.name)], "");
        }
    }

    /// Halts it if it runs, and boots it to an uplink and a default route. Nothing else starts.
    pub fn reboot(&mut self) {
        self.halt();
        let (name, Site { number, uplink }) = (&self.name, &self.site);
        let init = Init::start(&self.root, name).expect("booting a machine");
        let host = Host::of_process(name, init.pid());
        self.lan.ip(&format!(
            "link add to-{name} master lan up type veth \
             peer name eth0 address 02:00:00:00:00:{number:02x} netns {}",
            init.pid()
        ));
        host.ip(&format!(
            "link set lo up; link set eth0 up; addr add {uplink}/24 dev eth0
             route add default via {ROUTER}"
        ));
        host.forward();
        host.sysctl("bridge/bridge-nf-call-iptables", "1");
        let daemons = Mutex::default();
        self.boot = Some(Boot {
            host,
            daemons,
            init,
        });
    }

    /// As [`Machine::reboot`], from an empty disk.
    pub fn reinstall(&mut self) {
        self.halt();
        self.root
            .format(&self.name)
            .expect("laying out a machine's files");
        self.reboot();
    }

    /// Runs a command line to its end. It is split at spaces, and may begin with `NAME=value`s.
    pub fn exec(&self, line: &str) -> Outcome {
        self.start(line).wait()
    }

    /// Starts such a line in the background, in place of any daemon of that `name`.
    pub fn spawn(&self, name: &str, line: &str) {
        self.daemons().remove(name);
        let daemon = self.start(line);
        self.daemons().insert(name.to_owned(), daemon);
    }

    /// Sends a daemon SIGTERM, and waits for its end.
    #[track_caller]
    pub fn stop(&self, name: &str) {
        self.daemon(name, |daemon| daemon.signal(Signal::SIGTERM));
        self.wait(name);
    }

    /// Waits for a daemon to end by itself.
    #[track_caller]
    pub fn wait(&self, name: &str) -> Outcome {
        eventually(|| {
            anyhow::ensure!(!self.daemon(name, Running::is_running), "{name} still runs");
            Ok(())
        });
        self.daemons().remove(name).expect("a daemon").wait()
    }

    /// What a daemon has printed so far.
    pub fn log(&self, name: &str) -> String {
        self.daemon(name, |daemon| daemon.log())
    }

    /// Acts on a daemon that [`Machine::spawn`] started in this boot.
    pub fn daemon<T>(&self, name: &str, act: impl FnOnce(&mut Running) -> T) -> T {
        match self.daemons().get_mut(name) {
            Some(daemon) => act(daemon),
            None => panic!("{} has no daemon named {name}", self.name),
        }
    }

    fn start(&self, line: &str) -> Running {
        let mut command = Command::new("env");
        command.env_clear().env("PATH", PATH).env("HOME", "/root");
        command.args(line.split_whitespace());
        self.booted()
            .init
            .spawn(command)
            .expect("entering a machine")
    }

    fn daemons(&self) -> MutexGuard<'_, BTreeMap<String, Running>> {
        self.booted()
            .daemons
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn booted(&self) -> &Boot {
        self.boot
            .as_ref()
            .unwrap_or_else(|| panic!("{} is halted", self.name))
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if thread::panicking() && self.boot.is_some() {
            for (name, daemon) in self.daemons().iter() {
                report_log(&format!("{}-{name}", self.name), &daemon.log());
            }
            for (name, words) in [
                ("rules", &["nft", "list", "ruleset"][..]),
                ("routes", &["ip", "route"]),
            ] {
                report_log(
                    &format!("{}-{name}", self.name),
                    &self.try_run(words, "").stdout,
                );
            }
        }
        self.halt();
    }
}

/// Prints the end of a log, and keeps all of it if `BERTH_LOGS` names a folder.
pub fn report_log(title: &str, log: &str) {
    if let Some(folder) = env::var_os("BERTH_LOGS") {
        // Failing here would hide the failure that is being reported.
        let _ = fs::write(Path::new(&folder).join(title), log);
    }
    let lines: Vec<_> = log.lines().collect();
    eprintln!("--- {title} ---");
    for line in &lines[lines.len().saturating_sub(10)..] {
        eprintln!("{line:.300}");
    }
}
