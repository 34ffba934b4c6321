//! The gate's signals: observing them, and the pure decision that the plugin and the agent share.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_conflist::entry::{Gate, PrimaryName};
use nix::libc::RTPROT_KERNEL;

use super::calico::Progress;
use super::{Lease, Primary, Proof, Signal, bird, calico};
use crate::netlink::{Family, Link, Result, RouteFilter, RouteSocket};

/// flanneld's rules and routes follow its tunnel's address by seconds. A node that has no route
/// after this long is taken to have no peer.
const FLANNEL_START: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LinkState {
    pub name: String,
    pub index: u32,
    pub up: bool,
    /// Those that can be a source: neither link-local nor tentative.
    pub addresses: Vec<IpAddr>,
    /// A daemon's routes leave by it. Looked up only where it decides the gate.
    pub routed: bool,
}

impl LinkState {
    pub fn observe(link: Link, routes: &mut RouteSocket) -> Result<Self> {
        let addresses = routes.addresses_of(link.index)?.into_iter();
        let usable = addresses.filter(|address| !address.is_link_local() && !address.tentative);
        Ok(Self {
            name: link.name,
            index: link.index,
            up: link.up,
            addresses: usable.map(|address| address.ip()).collect(),
            routed: false,
        })
    }

    pub fn is_ready(&self) -> bool {
        self.pending().is_none()
    }

    fn pending(&self) -> Option<Pending> {
        match (self.up, self.addresses.is_empty()) {
            (false, _) => Some(Pending::Down(self.name.clone())),
            (true, true) => Some(Pending::Unaddressed(self.name.clone())),
            (true, false) => None,
        }
    }
}

/// What a gate is waiting for. It reads on from "waiting for".
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pending {
    Absent(String),
    Down(String),
    Unaddressed(String),
    /// Raises no netlink event.
    SubnetEnv(PathBuf),
    /// Felix's readiness raises none either.
    Calico,
    /// One of Calico's daemons, which may finish without an event.
    Starting(&'static str),
}

impl Pending {
    /// Whether a daemon of Calico's turning ready could end the wait.
    pub fn depends_on_calico(&self) -> bool {
        matches!(self, Self::Calico | Self::Starting(_))
            || matches!(self, Self::Unaddressed(link) if link == calico::IPIP)
    }
}

impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent(link) => write!(f, "the link {link} to be created"),
            Self::Down(link) => write!(f, "the link {link} to come up"),
            Self::Unaddressed(link) => write!(f, "the link {link} to get an address"),
            Self::SubnetEnv(path) => write!(f, "flannel to start and write {}", path.display()),
            Self::Starting(daemon) => write!(f, "Calico's {daemon} to install its routes"),
            Self::Calico => f.write_str(
                "calico-node to start: there is no tunnel or block route, and Felix is not ready",
            ),
        }
    }
}

/// What was seen of the things that one gate waits for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Signals {
    /// Those of the primary's tunnels and the `waitFor` links that exist.
    pub links: Vec<LinkState>,
    pub subnet_env: bool,
    pub calico: Progress,
    /// BIRD could have shut the gate, and was out of sight. The plugin may see more.
    pub is_partial: bool,
}

impl Signals {
    /// Asks for links by name and has the kernel filter routes, so that large nodes stay cheap.
    pub fn observe(gate: &Gate, routes: &mut RouteSocket) -> Result<Self> {
        let primary = gate.primary.map(Primary::of);
        let signal = primary.map_or(Signal::None, |primary| primary.signal);
        let mut signals = Self {
            // Before the links: flannel makes its link first, so none is missed in between.
            subnet_env: signal == Signal::Lease && subnet_file(gate).exists(),
            ..Self::default()
        };
        let mut links = match primary.filter(|primary| primary.has_signals()) {
            Some(primary) => primary.tunnel_links(routes)?,
            None => Vec::new(),
        };
        for name in &gate.wait_for {
            if !links.iter().any(|link| link.name == *name) {
                links.extend(routes.link_by_name(name)?);
            }
        }
        for link in links {
            signals.links.push(LinkState::observe(link, routes)?);
        }
        if signal == Signal::Felix {
            signals.observe_calico(routes)?;
        }
        if gate.primary == Some(PrimaryName::Canal) && !signals.subnet_env {
            signals.subnet_env = signals.canal_has_started(routes)?;
        }
        Ok(signals)
    }

    /// The first thing that `gate` still waits for; `None` when it is open.
    pub fn pending(&self, gate: &Gate) -> Option<Pending> {
        let link = gate
            .wait_for
            .iter()
            .find_map(|name| self.pending_link(name));
        link.or_else(|| self.pending_of(gate))
    }

    /// The same, of the primary's own signals alone.
    pub fn pending_of(&self, gate: &Gate) -> Option<Pending> {
        let primary = Primary::of(gate.primary?);
        match primary.signal {
            Signal::None => None,
            Signal::Tunnel => primary
                .tunnels
                .iter()
                .find_map(|name| self.pending_link(name)),
            Signal::Lease => (self.tunnels(primary).find_map(LinkState::pending))
                .or((!self.subnet_env).then(|| Pending::SubnetEnv(subnet_file(gate).to_owned()))),
            Signal::Felix => {
                let tunnels = || self.calico_tunnels();
                if let Some(bare) = tunnels().find(|link| link.routed && link.addresses.is_empty())
                {
                    return Some(Pending::Unaddressed(bare.name.clone()));
                }
                match (tunnels().next(), self.calico) {
                    (_, Progress::AwaitsIpip) => self
                        .pending_link(calico::IPIP)
                        .or(Some(Pending::Starting("BIRD"))),
                    (_, Progress::Started) if self.has_only_idle_ipip() => None,
                    (Some(first), _) if !tunnels().any(LinkState::is_ready) => first.pending(),
                    (_, Progress::Starting(daemon)) => Some(Pending::Starting(daemon)),
                    (None, Progress::Silent) => Some(Pending::Calico),
                    _ => None,
                }
            }
        }
    }

    pub fn tunnels(&self, primary: &Primary) -> impl Iterator<Item = &LinkState> {
        self.links
            .iter()
            .filter(|link| primary.is_tunnel(&link.name))
    }

    pub fn pending_link(&self, name: &str) -> Option<Pending> {
        match self.links.iter().find(|link| link.name == name) {
            Some(link) => link.pending(),
            None => Some(Pending::Absent(name.to_owned())),
        }
    }

    /// The tunnels that Calico has begun to set up.
    fn calico_tunnels(&self) -> impl Iterator<Item = &LinkState> {
        let begun =
            |link: &&LinkState| link.name != calico::IPIP || link.up || !link.addresses.is_empty();
        self.tunnels(&calico::CALICO).filter(begun)
    }

    /// No tunnel, or only a bare `tunl0`: one that is being set up, or that a change of mode left.
    fn has_only_idle_ipip(&self) -> bool {
        let idle = |link: &LinkState| {
            link.name == calico::IPIP && link.addresses.is_empty() && !link.routed
        };
        self.calico_tunnels().all(idle)
    }

    /// Canal's manifests keep `subnet.env` inside flannel's container, so its work stands in for it.
    fn canal_has_started(&self, routes: &mut RouteSocket) -> Result<bool> {
        let canal = Primary::of(PrimaryName::Canal);
        let mut is_routing = false;
        for link in self.tunnels(canal).filter(|link| link.is_ready()) {
            let leaving = RouteFilter {
                link: Some(link.index),
                ..RouteFilter::default()
            };
            is_routing = is_routing
                || routes.addressed_for(link.index)? >= Some(FLANNEL_START)
                || RouteSocket::has_route(leaving, |route| route.protocol != RTPROT_KERNEL)?;
        }
        is_routing =
            is_routing || Proof::observe(Some(canal), None, None).has_direct_routes(routes)?;
        Ok(is_routing && Progress::ask_daemons() == Progress::Started)
    }

    fn observe_calico(&mut self, routes: &mut RouteSocket) -> Result<()> {
        for link in &mut self.links {
            let decides = link.addresses.is_empty() || link.name == calico::IPIP;
            if link.up && decides && calico::CALICO.is_tunnel(&link.name) {
                let leaving = RouteFilter {
                    family: (link.name == calico::IPIP).then_some(Family::V4),
                    link: Some(link.index),
                    ..RouteFilter::default()
                };
                link.routed =
                    RouteSocket::has_route(leaving, |route| route.protocol != RTPROT_KERNEL)?;
            }
        }
        // BIRD's block route may precede the address of a tunnel that Felix has just set up.
        let is_bare = self.calico_tunnels().next().is_some() && self.has_only_idle_ipip();
        let block = calico::block_protocol(routes)?;
        let is_routed = self
            .links
            .iter()
            .any(|link| link.name == calico::IPIP && link.routed)
            || block == Some(calico::FELIX);
        self.is_partial = (block.is_none() || !is_routed) && !bird::is_in_sight();
        let wants_ipip = if is_routed {
            Some(false)
        } else {
            bird::wants_ipip()
        };
        let has_ipip = self.links.iter().any(|link| link.name == calico::IPIP);
        self.calico = if wants_ipip == Some(true) {
            Progress::AwaitsIpip
        } else if wants_ipip.is_none() && has_ipip && !calico::bird_reaches_a_peer()? {
            Progress::Starting("BIRD")
        } else if is_bare || block.is_none() {
            Progress::ask_daemons()
        } else {
            Progress::Started
        };
        Ok(())
    }
}

impl Primary {
    fn tunnel_links(&self, routes: &mut RouteSocket) -> Result<Vec<Link>> {
        let mut links = Vec::new();
        for name in self.tunnels {
            links.extend(routes.link_by_name(name)?);
        }
        if !self.numbered_tunnels.is_empty() && may_have_vxlan() {
            let other =
                |link: &Link| self.is_tunnel(&link.name) && !self.tunnels.contains(&&*link.name);
            links.extend(routes.links_of_kind("vxlan")?.into_iter().filter(other));
        }
        Ok(links)
    }
}

fn subnet_file(gate: &Gate) -> &Path {
    Lease::file(gate.subnet_file.as_deref())
}

/// Asked for a kind whose module is not loaded, the kernel would list every link.
fn may_have_vxlan() -> bool {
    Path::new("/sys/module/vxlan").exists() || !Path::new("/sys/module").exists()
}
