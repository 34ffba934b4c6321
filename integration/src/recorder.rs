//! Watches a booting machine from outside berth, and records when its primary gave each signal.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Result, ensure};
use berth_tests::agent::http_get;
use berth_tests::poll::stretched;
use berth_tests::{Kind, files};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use nix::time::{ClockId, clock_gettime};

use crate::berth::Berth;
use crate::load::SetOnDrop;
use crate::machine::Machine;

const PAUSE: Duration = Duration::from_millis(10);

/// The boot clock, which pods and machines share with the caller.
pub fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME)
        .expect("reading the boot clock")
        .into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    Tunnel,
    /// The tunnel is up and has an address.
    Address,
    SubnetEnv,
    /// Calico's blackhole over the node's own block.
    Block,
    /// A route to the peer's pod, other than the default route.
    PeerRoute,
    /// The daemon's own readiness endpoint.
    Healthy,
    /// berth's agent finds the primary ready.
    Gate,
}

#[derive(Clone, Debug)]
pub struct Sighting {
    /// It came after this time, and by [`Sighting::by`].
    pub after: Duration,
    pub by: Duration,
    pub text: String,
}

#[derive(Clone, Debug)]
pub struct Recording {
    kind: Kind,
    pub sightings: BTreeMap<Signal, Sighting>,
}

impl Recording {
    /// Records while `work` runs. `peer` is the address of a pod on another machine.
    pub fn of<T>(kind: Kind, machine: &Machine, peer: &str, work: impl FnOnce() -> T) -> (Self, T) {
        let watcher = Watcher {
            kind,
            machine,
            peer: peer.parse().expect("an IPv4 address"),
        };
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            let recorder = scope.spawn(|| machine.enter(|| watcher.record(&done)));
            let stop = SetOnDrop(&done);
            let result = work();
            drop(stop);
            (recorder.join().expect("the recorder"), result)
        })
    }

    /// The signal with which the primary became ready for pods. For Calico that is its first route,
    /// except that with IPIP the block route can come before the tunnel does.
    pub fn ready(&self) -> &Sighting {
        let signals: &[_] = match self.kind.name() {
            _ if self.kind == Kind::CalicoIpip => &[Signal::PeerRoute],
            "calico" => &[Signal::Block, Signal::PeerRoute],
            _ => &[Signal::SubnetEnv],
        };
        let seen = signals
            .iter()
            .filter_map(|signal| self.sightings.get(signal));
        let ready = seen.min_by_key(|sighting| sighting.by);
        ready.unwrap_or_else(|| panic!("the primary never became ready: {self:?}"))
    }
}

/// Asks the primary's own daemon whether it is ready, and says so in words.
pub fn health(kind: Kind, machine: &Machine) -> Result<String> {
    let (daemon, address, path) = match kind.name() {
        "calico" => ("Felix", "127.0.0.1:9099", "/readiness"),
        _ => ("flanneld", "127.0.0.1:8081", "/readyz"),
    };
    let code = match machine.enter(|| http_get(address, path))? {
        // flanneld has had `/readyz` since v0.28.9.
        (404, _) => machine.enter(|| http_get(address, "/healthz"))?.0,
        (code, _) => code,
    };
    ensure!(code / 100 == 2, "{daemon} is not ready");
    Ok(format!("{daemon} reports ready"))
}

struct Watcher<'a> {
    kind: Kind,
    machine: &'a Machine,
    peer: Ipv4Addr,
}

impl Watcher<'_> {
    fn record(&self, done: &AtomicBool) -> Recording {
        use Signal::*;
        let mut awaited = vec![Tunnel, Address, SubnetEnv, Block, PeerRoute, Healthy, Gate];
        let (mut sightings, mut after) = (BTreeMap::new(), now());
        loop {
            let (is_last, began) = (done.load(Ordering::Relaxed), now());
            for &signal in &awaited {
                if let Some(text) = self.look(signal) {
                    sightings.insert(
                        signal,
                        Sighting {
                            after,
                            by: now(),
                            text,
                        },
                    );
                }
            }
            awaited.retain(|signal| !sightings.contains_key(signal));
            let applies = |signal: &Signal| self.applies(*signal);
            if is_last || !awaited.iter().any(applies) {
                return Recording {
                    kind: self.kind,
                    sightings,
                };
            }
            after = began;
            sleep(stretched(PAUSE));
        }
    }

    fn applies(&self, signal: Signal) -> bool {
        match signal {
            Signal::Tunnel | Signal::Address => self.kind.tunnel().is_some(),
            Signal::SubnetEnv => !self.is_calico(),
            Signal::Block => self.is_calico(),
            Signal::PeerRoute | Signal::Healthy | Signal::Gate => true,
        }
    }

    fn is_calico(&self) -> bool {
        self.kind.name() == "calico"
    }

    fn look(&self, signal: Signal) -> Option<String> {
        let tunnel = self.kind.tunnel().unwrap_or_default();
        let links = || {
            getifaddrs()
                .into_iter()
                .flatten()
                .filter(|link| link.interface_name == tunnel)
        };
        match signal {
            Signal::Tunnel => links().next().map(|_| format!("{tunnel} appears")),
            Signal::Address => links()
                .filter(|link| link.flags.contains(InterfaceFlags::IFF_UP))
                .find_map(|link| Some(link.address?.as_sockaddr_in()?.ip()))
                .map(|address| format!("{tunnel} is up, with {address}")),
            Signal::SubnetEnv => {
                let written = self.machine.file("/run/flannel/subnet.env").exists();
                written.then(|| "flannel writes subnet.env".into())
            }
            Signal::Block => routes()
                .into_iter()
                .find(|route| route.link == BLACKHOLE)
                .map(|route| format!("Calico claims the block {}", route.prefix())),
            Signal::PeerRoute => routes()
                .into_iter()
                .find(|route| route.leads_to(self.peer))
                .map(|route| format!("a route to {} appears, over {}", route.prefix(), route.link)),
            Signal::Healthy => health(self.kind, self.machine).ok(),
            Signal::Gate => Berth(self.machine)
                .finds_primary_ready()
                .then(|| "berth's gate opens".into()),
        }
    }
}

/// What the kernel lists in place of a link.
const BLACKHOLE: &str = "*";

struct Route {
    link: String,
    destination: Ipv4Addr,
    mask: Ipv4Addr,
}

impl Route {
    fn leads_to(&self, address: Ipv4Addr) -> bool {
        self.link != BLACKHOLE
            && !self.mask.is_unspecified()
            && address & self.mask == self.destination
    }

    fn prefix(&self) -> String {
        format!("{}/{}", self.destination, self.mask.to_bits().count_ones())
    }
}

/// The main table of the calling thread's namespace, read without starting a program.
fn routes() -> Vec<Route> {
    let parse = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let address = |index: usize| {
            let raw = u32::from_str_radix(fields.get(index)?, 16).ok()?;
            Some(Ipv4Addr::from(raw.to_ne_bytes()))
        };
        Some(Route {
            link: (*fields.first()?).to_owned(),
            destination: address(1)?,
            mask: address(7)?,
        })
    };
    files::read("/proc/thread-self/net/route")
        .lines()
        .filter_map(parse)
        .collect()
}
