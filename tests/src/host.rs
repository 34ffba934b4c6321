//! A network namespace that runs commands.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use nix::mount::{MntFlags, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use serde_json::Value;

use crate::files;
use crate::isolate::bind;
use crate::process::{Outcome, Running};
use crate::traffic::Listener;

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

/// A handle on a network namespace; clones refer to the same one.
#[derive(Clone)]
pub struct Host {
    pub name: String,
    /// The file that stands for its network namespace.
    pub netns: String,
    root: PathBuf,
    pub(crate) listeners: Arc<Mutex<Vec<Listener>>>,
}

impl Host {
    /// A new, empty namespace.
    pub fn new(name: &str) -> Self {
        thread::scope(|scope| {
            let maker = scope.spawn(|| {
                unshare(CloneFlags::CLONE_NEWNET).expect("making a network namespace");
                Self::current(name)
            });
            maker.join().expect("making a host")
        })
    }

    /// The namespace that the caller is in.
    pub fn current(name: &str) -> Self {
        let netns = format!("/run/netns/{name}");
        assert!(Path::new("/run/rig").exists(), "hosts need `isolated`");
        assert!(!Path::new(&netns).exists(), "two hosts are named {name}");
        files::write(&netns, "");
        bind(OWN_NAMESPACE, &netns);
        Self::at(name, netns, "/".into())
    }

    /// The network namespace and the files of a process.
    pub fn of_process(name: &str, pid: u32) -> Self {
        let root = format!("/proc/{pid}/root");
        Self::at(name, format!("/proc/{pid}/ns/net"), root.into())
    }

    /// The network namespace that a file stands for.
    pub fn of_file(name: &str, netns: &Path) -> Self {
        Self::at(name, netns.display().to_string(), "/".into())
    }

    fn at(name: &str, netns: String, root: PathBuf) -> Self {
        let host = Self {
            name: name.to_owned(),
            netns,
            root,
            listeners: Arc::default(),
        };
        // A new namespace inherits some of these from the machine.
        for scope in ["all", "default"] {
            host.sysctl(&format!("ipv6/conf/{scope}/accept_dad"), "0");
            host.sysctl(&format!("ipv4/conf/{scope}/rp_filter"), "0");
            host.sysctl(&format!("ipv4/conf/{scope}/route_localnet"), "0");
            host.sysctl(&format!("ipv4/conf/{scope}/send_redirects"), "0");
        }
        host
    }

    /// Where the caller finds this host's file at the absolute `path`.
    pub fn file(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    /// Runs `work` with the calling thread in this network namespace. Sockets and children that
    /// it makes stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Return(File);
        impl Drop for Return {
            fn drop(&mut self) {
                setns(&self.0, CloneFlags::CLONE_NEWNET).expect("leaving a namespace");
            }
        }
        let _home = Return(File::open(OWN_NAMESPACE).expect("opening this thread's namespace"));
        let there = File::open(&self.netns).unwrap_or_else(|_| panic!("{} is gone", self.name));
        setns(there, CloneFlags::CLONE_NEWNET).expect("entering a namespace");
        work()
    }

    /// Runs a program here, whatever its outcome.
    pub fn try_run(&self, words: &[&str], stdin: &str) -> Outcome {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]);
        self.enter(|| Running::start(&mut command, stdin)).wait()
    }

    /// Runs a command line, split at spaces, that must succeed; returns what it printed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.feed(line, "")
    }

    /// As [`Host::run`], with `stdin`.
    #[track_caller]
    pub fn feed(&self, line: &str, stdin: &str) -> String {
        let outcome = self.try_run(&line.split_whitespace().collect::<Vec<_>>(), stdin);
        let name = &self.name;
        assert!(outcome.success(), "`{line}` on {name}: {stdin}\n{outcome}");
        outcome.stdout
    }

    /// Runs `ip` commands, one to a line or separated by `;`.
    #[track_caller]
    pub fn ip(&self, commands: &str) {
        self.feed("ip -batch -", &(commands.replace(';', "\n") + "\n"));
    }

    /// What `ip -json QUERY` prints: null if it fails.
    pub fn show(&self, query: &str) -> Value {
        let words: Vec<_> = ["ip", "-json"]
            .into_iter()
            .chain(query.split(' '))
            .collect();
        serde_json::from_str(&self.try_run(&words, "").stdout).unwrap_or_default()
    }

    /// The route that this host would use: null if there is none.
    pub fn route_to(&self, address: &str) -> Value {
        self.show(&format!("route get fibmatch {address}"))[0].clone()
    }

    pub fn link_is_up(&self, link: &str) -> bool {
        let shown = self.show(&format!("link show dev {link}"));
        let flags = shown[0]["flags"].as_array();
        flags.is_some_and(|flags| flags.contains(&"UP".into()))
    }

    /// Loads an nftables script.
    #[track_caller]
    pub fn nft(&self, script: &str) {
        self.feed("nft -f -", &format!("{script}\n"));
    }

    pub fn ruleset(&self) -> String {
        self.run("nft list ruleset")
    }

    /// Adds rules, in the form that `iptables-save` prints, through the nftables backend.
    #[track_caller]
    pub fn iptables(&self, rules: &str) {
        let lines = rules
            .trim()
            .lines()
            .map(|line| line.trim().to_owned() + "\n");
        self.feed("iptables-restore --noflush", &lines.collect::<String>());
    }

    /// Sets a key under `/proc/sys/net`; one that this kernel lacks is skipped.
    pub fn sysctl(&self, key: &str, value: &str) {
        match self.enter(|| fs::write(format!("/proc/sys/net/{key}"), value)) {
            Err(error) if error.kind() != ErrorKind::NotFound => panic!("setting {key}: {error}"),
            _ => {}
        }
    }

    pub fn forward(&self) {
        self.sysctl("ipv4/ip_forward", "1");
        self.sysctl("ipv6/conf/all/forwarding", "1");
    }

    /// Makes a host that is joined to this one by the veth `to-NAME` and routed through it. Each
    /// pair holds this end's address and the other's, with prefix lengths.
    pub fn attach(&self, name: &str, addresses: &[(&str, &str)]) -> Host {
        let host = Host::new(name);
        let mut near = format!("link add to-{name} up type veth peer name eth0 netns {name}");
        let mut far = String::from("link set lo up; link set eth0 up");
        for (own, theirs) in addresses {
            near += &format!("; addr add {own} dev to-{name}");
            far += &format!("; addr add {theirs} dev eth0");
            far += &format!("; route add default via {}", without_prefix(own));
        }
        self.ip(&near);
        host.ip(&far);
        host
    }

    /// Lets go of the namespace. The kernel then removes it, and its veths, in its own time.
    pub fn destroy(&self) {
        self.stop_serving();
        umount2(self.netns.as_str(), MntFlags::MNT_DETACH).expect("unmounting a namespace");
        fs::remove_file(&self.netns).expect("removing a namespace's file");
    }
}

/// `10.0.0.1` of `10.0.0.1/24`.
pub fn without_prefix(cidr: &str) -> &str {
    cidr.split_once('/').map_or(cidr, |(address, _)| address)
}
