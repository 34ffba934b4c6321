//! The plugins that are compared, and the timing of whole processes.

use std::fs;
use std::io::{Seek, Write};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use berth_tests::isolate::{PATH, REFERENCE};
use berth_tests::{Call, Pod, cni};

use crate::report::milliseconds;

#[derive(Clone, Copy)]
pub struct Contender {
    pub name: &'static str,
    /// portmap's `backend`; berth has none.
    pub backend: Option<&'static str>,
    /// Which build of iptables the node has.
    pub iptables: &'static str,
}

impl Contender {
    pub const ALL: [Self; 4] = [
        Self::new("berth", None, "nft"),
        Self::new("nftables", Some("nftables"), "nft"),
        Self::new("iptables-nft", Some("iptables"), "nft"),
        Self::new("legacy", Some("iptables"), "legacy"),
    ];

    const fn new(
        name: &'static str,
        backend: Option<&'static str>,
        iptables: &'static str,
    ) -> Self {
        Self {
            name,
            backend,
            iptables,
        }
    }

    pub fn program(self) -> String {
        self.backend
            .map_or(cni::PLUGIN.into(), |_| format!("{REFERENCE}/portmap"))
    }

    pub fn call(self, verb: &str, pod: &Pod) -> Call {
        let call = pod
            .call(verb)
            .env("PATH", &format!("{}:{PATH}", self.tools()));
        match self.backend {
            Some(backend) => call.reference("portmap").set("backend", backend),
            None => call,
        }
    }

    /// Makes `iptables` in `folder` this contender's.
    pub fn link_tools(self, folder: &Path) {
        fs::create_dir_all(folder).expect("making a folder");
        let program = format!("/usr/sbin/xtables-{}-multi", self.iptables);
        for tool in ["iptables", "ip6tables"] {
            symlink(&program, folder.join(tool)).expect("linking iptables");
        }
    }

    fn tools(self) -> String {
        let folder = format!("/run/rig/iptables-{}", self.iptables);
        if !Path::new(&folder).exists() {
            self.link_tools(Path::new(&folder));
        }
        folder
    }
}

/// Starts every call at once. Returns the ms until all have exited and closed their output, which
/// is what a runtime waits for.
pub fn time(calls: impl IntoIterator<Item = Call>) -> f64 {
    let mut commands: Vec<Command> = calls.into_iter().map(|call| prepared(&call)).collect();
    let started = Instant::now();
    let spawn = |command: &mut Command| command.spawn().expect("starting a plugin");
    let children: Vec<_> = commands.iter_mut().map(spawn).collect();
    for child in children {
        let output = child.wait_with_output().expect("waiting for a plugin");
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stdout)
        );
    }
    milliseconds(started.elapsed())
}

fn prepared(call: &Call) -> Command {
    let mut stdin = tempfile::tempfile().expect("making a temporary file");
    stdin
        .write_all(call.conf.to_string().as_bytes())
        .expect("writing stdin");
    stdin.rewind().expect("rewinding stdin");
    let mut command = call.command();
    command.stdin(stdin).stdout(Stdio::piped());
    command
}

/// The peak RSS of the call's largest process, in MiB. GNU time is the parent because the kernel
/// would count this program's own memory into a direct child's peak.
pub fn peak_memory(call: &Call) -> f64 {
    let plugin = call.command();
    let mut command = call.clone().program("/usr/bin/time").command();
    command.args(["--format", "%M"]).arg(plugin.get_program());
    let outcome = berth_tests::Running::start(&mut command, call.conf.to_string()).wait();
    outcome.ok();
    let kib = outcome
        .stderr
        .lines()
        .last()
        .and_then(|line| line.parse::<f64>().ok());
    kib.expect("GNU time's report") / 1024.0
}
