//! Stand-ins for primary CNIs. Each replays a daemon's start-up as steps that a test can pause,
//! repeat or shuffle. Node N has the pod subnet 10.244.N.0, and an uplink named `eth0`.

use std::collections::VecDeque;
use std::path::PathBuf;

use crate::bird;
use crate::files::{self, BIN_DIR, CONF_DIR};
use crate::host::Host;
use crate::node::LOCALHOST;

pub const POD_CIDR: &str = "10.244.0.0/16";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Flannel,
    FlannelHostGw,
    Canal,
    CalicoVxlan,
    /// With the real `tunl0` where the ipip module is loaded; elsewhere a VXLAN link of that name.
    CalicoIpip,
    CalicoNoEncap,
    Kindnet,
    /// A bridge named `weave`, with a VXLAN port in place of Open vSwitch.
    Weave,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Binaries and the conflist.
    Files,
    /// Calico's `/var/lib/calico/nodename`.
    NodeName,
    /// Calico's BIRD has heard from its peers, and answers on its control socket.
    Bird,
    /// The tunnel, down and without an address.
    Link,
    /// The tunnel's address; it comes up.
    Address,
    Netfilter,
    /// flannel's `/run/flannel/subnet.env`.
    SubnetEnv,
    /// Calico's blackhole route for the node's own block.
    Block,
    /// Routes to the peers; the tunnel comes up, with or without an address.
    Routes,
    /// The daemon's own health endpoint.
    Healthy,
}

impl Kind {
    pub const ALL: [Kind; 8] = [
        Kind::Flannel,
        Kind::FlannelHostGw,
        Kind::Canal,
        Kind::CalicoVxlan,
        Kind::CalicoIpip,
        Kind::CalicoNoEncap,
        Kind::Kindnet,
        Kind::Weave,
    ];

    /// The value of berth's `primary` key, and the name of the sample conflist.
    pub fn name(self) -> &'static str {
        match self {
            Kind::Flannel | Kind::FlannelHostGw => "flannel",
            Kind::Canal => "canal",
            Kind::CalicoVxlan | Kind::CalicoIpip | Kind::CalicoNoEncap => "calico",
            Kind::Kindnet => "kindnet",
            Kind::Weave => "weave",
        }
    }

    pub fn tunnel(self) -> Option<&'static str> {
        match self {
            Kind::Flannel | Kind::Canal => Some("flannel.1"),
            Kind::CalicoVxlan => Some("vxlan.calico"),
            Kind::CalicoIpip => Some("tunl0"),
            Kind::Weave => Some("weave"),
            Kind::FlannelHostGw | Kind::CalicoNoEncap | Kind::Kindnet => None,
        }
    }

    /// The steps, in the daemon's usual order.
    pub fn steps(self) -> &'static [Step] {
        use Step::*;
        match self {
            Kind::Flannel | Kind::Canal => {
                &[Files, Link, Address, Netfilter, SubnetEnv, Healthy, Routes]
            }
            Kind::FlannelHostGw => &[Files, Netfilter, SubnetEnv, Healthy, Routes],
            Kind::CalicoVxlan => &[
                Files, NodeName, Link, Address, Netfilter, Block, Routes, Healthy,
            ],
            Kind::CalicoIpip => &[
                Files, NodeName, Bird, Block, Link, Address, Routes, Netfilter, Healthy,
            ],
            Kind::CalicoNoEncap => &[Files, NodeName, Bird, Netfilter, Block, Routes, Healthy],
            Kind::Kindnet => &[Files, Routes],
            Kind::Weave => &[Files, Link, Routes, Address],
        }
    }

    fn is_calico(self) -> bool {
        self.name() == "calico"
    }
}

/// A node's place in the cluster.
#[derive(Clone, Debug)]
pub struct Site {
    pub number: u8,
    pub uplink: String,
}

impl Site {
    pub fn new(number: u8, uplink: &str) -> Self {
        let uplink = uplink.to_owned();
        Self { number, uplink }
    }

    /// The first address of its pod subnet, which its tunnel takes.
    fn base(&self) -> String {
        format!("10.244.{}.0", self.number)
    }

    fn mac(&self) -> String {
        format!("02:be:00:00:00:{:02x}", self.number)
    }
}

pub struct StandIn {
    pub kind: Kind,
    host: Host,
    site: Site,
    peers: Vec<Site>,
    remaining: VecDeque<Step>,
}

impl StandIn {
    pub fn new(kind: Kind, host: &Host, site: Site, peers: Vec<Site>) -> Self {
        Self {
            kind,
            host: host.clone(),
            site,
            peers,
            remaining: kind.steps().iter().copied().collect(),
        }
    }

    /// Leaves a step out.
    pub fn without(mut self, step: Step) -> Self {
        self.remaining.retain(|other| *other != step);
        self
    }

    /// Keeps only links, addresses and routes: for a host that has no files of its own.
    pub fn kernel_only(mut self) -> Self {
        let kept = [Step::Link, Step::Address, Step::Routes];
        self.remaining.retain(|step| kept.contains(step));
        self
    }

    /// Puts the remaining steps in any order in which the link precedes what needs it.
    pub fn shuffled(mut self, seed: u64) -> Self {
        let steps = self.remaining.make_contiguous();
        fastrand::Rng::with_seed(seed).shuffle(steps);
        let needs_link = |step: &Step| matches!(step, Step::Link | Step::Address | Step::Routes);
        let link = steps.iter().position(|step| *step == Step::Link);
        if let (Some(link), Some(first)) = (link, steps.iter().position(needs_link)) {
            steps.swap(link, first);
        }
        self
    }

    /// Takes the next step, if one is left.
    pub fn advance(&mut self) -> Option<Step> {
        let step = *self.remaining.front()?;
        self.take(step);
        Some(step)
    }

    /// Carries on up to and including `last`.
    pub fn until(&mut self, last: Step) {
        while self.remaining.contains(&last) {
            self.advance();
        }
    }

    pub fn finish(&mut self) {
        while self.advance().is_some() {}
    }

    /// Takes one step now, in its turn or not, for the first time or again.
    pub fn take(&mut self, step: Step) {
        self.remaining.retain(|other| *other != step);
        let (host, base) = (&self.host, self.site.base());
        match step {
            Step::Files => {
                files::install_sample(self.kind.name(), host.file(CONF_DIR), host.file(BIN_DIR));
            }
            Step::NodeName => files::write(host.file("/var/lib/calico/nodename"), &host.name),
            Step::Bird => {
                let is_ipip = self.kind == Kind::CalicoIpip;
                let tunnelled = if is_ipip { self.peers.len() } else { 0 };
                bird::serve(host, tunnelled, || false);
            }
            Step::Link => self.add_link(),
            Step::Address => {
                let (link, source) = (self.device(), self.source());
                let length = if self.kind == Kind::Weave { 16 } else { 32 };
                host.ip(&format!(
                    "addr replace {source}/{length} dev {link}; link set {link} up"
                ));
            }
            Step::Netfilter if self.kind.is_calico() => host.iptables(&calico_rules()),
            Step::Netfilter => host.iptables(&flannel_rules(&base)),
            Step::SubnetEnv => files::replace(
                host.file("/run/flannel/subnet.env"),
                format!(
                    "FLANNEL_NETWORK={POD_CIDR}\nFLANNEL_SUBNET=10.244.{}.1/24\n\
                     FLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n",
                    self.site.number
                ),
            ),
            Step::Block => {
                let vxlan = self.kind == Kind::CalicoVxlan;
                let protocol = if vxlan { 80 } else { 12 };
                host.ip(&format!(
                    "route replace blackhole {base}/26 proto {protocol}"
                ));
            }
            Step::Routes => self.peers.iter().for_each(|peer| self.add_route(peer)),
            Step::Healthy => {
                host.serve_health(LOCALHOST, if self.kind.is_calico() { 9099 } else { 8081 });
            }
        }
    }

    /// The source address that peers see once the primary is up.
    pub fn source(&self) -> String {
        match self.kind.tunnel() {
            None => self.site.uplink.clone(),
            Some("weave") => format!("10.244.{}.254", self.site.number),
            Some(_) => self.site.base(),
        }
    }

    /// The link by which routes to the peers leave.
    pub fn device(&self) -> &'static str {
        self.kind.tunnel().unwrap_or("eth0")
    }

    /// The primary's own configuration file.
    pub fn conflist(&self) -> PathBuf {
        let name = self.kind.name();
        self.host.file(&format!("{CONF_DIR}/10-{name}.conflist"))
    }

    fn has_real_ipip(&self) -> bool {
        self.kind == Kind::CalicoIpip && self.host.show("link show tunl0")[0]["link_type"] == "ipip"
    }

    fn add_link(&self) {
        if self.has_real_ipip() {
            return self.host.ip("link set tunl0 mtu 1480");
        }
        let (link, mac, uplink) = (self.device(), self.site.mac(), &self.site.uplink);
        let vxlan = |id: u32, port: u16| {
            format!("mtu 1450 type vxlan id {id} dstport {port} local {uplink} dev eth0")
        };
        self.host.ip(&match self.kind {
            Kind::Weave => format!(
                "link add weave address {mac} type bridge
                 link add vxlan-6784 master weave up {}",
                vxlan(1, 6784)
            ),
            Kind::Flannel | Kind::Canal => {
                format!(
                    "link add {link} address {mac} {} nolearning",
                    vxlan(1, 8472)
                )
            }
            _ => format!(
                "link add {link} address {mac} {} nolearning",
                vxlan(4096, 4789)
            ),
        });
        if self.kind == Kind::Weave {
            // The pods are behind this bridge rather than on it.
            self.host.sysctl("ipv4/conf/weave/proxy_arp", "1");
            self.host.sysctl("ipv4/neigh/weave/proxy_delay", "0");
        }
    }

    fn add_route(&self, peer: &Site) {
        let (host, link) = (&self.host, self.device());
        let (base, mac, uplink) = (peer.base(), peer.mac(), &peer.uplink);
        let length = if self.kind.is_calico() { 26 } else { 24 };
        let route = format!("route replace {base}/{length} dev {link} via");
        let (next_hop, options) = match self.kind {
            Kind::Weave => {
                let everyone = "00:00:00:00:00:00";
                host.run(&format!(
                    "bridge fdb append {everyone} dev vxlan-6784 dst {uplink}"
                ));
                return;
            }
            Kind::FlannelHostGw | Kind::Kindnet => return host.ip(&format!("{route} {uplink}")),
            Kind::CalicoNoEncap => return host.ip(&format!("{route} {uplink} proto 12")),
            Kind::CalicoIpip => (uplink, "onlink proto 12"),
            Kind::Flannel | Kind::Canal | Kind::CalicoVxlan => (&base, "onlink"),
        };
        let mut commands = format!("link set {link} up");
        if !self.has_real_ipip() {
            host.run(&format!("bridge fdb replace {mac} dev {link} dst {uplink}"));
            commands +=
                &format!("; neigh replace {next_hop} lladdr {mac} dev {link} nud permanent");
        }
        host.ip(&format!("{commands}; {route} {next_hop} {options}"));
    }
}

fn flannel_rules(base: &str) -> String {
    format!(
        "*filter
         :FLANNEL-FWD - [0:0]
         -A FORWARD -m comment --comment \"flanneld forward\" -j FLANNEL-FWD
         -A FLANNEL-FWD -s {POD_CIDR} -j ACCEPT
         -A FLANNEL-FWD -d {POD_CIDR} -j ACCEPT
         COMMIT
         *nat
         :FLANNEL-POSTRTG - [0:0]
         -A POSTROUTING -m comment --comment \"flanneld masq\" -j FLANNEL-POSTRTG
         -A FLANNEL-POSTRTG -s {base}/24 -d {POD_CIDR} -j RETURN
         -A FLANNEL-POSTRTG -d {base}/24 -j RETURN
         -A FLANNEL-POSTRTG -s {POD_CIDR} ! -d 224.0.0.0/4 -j MASQUERADE
         -A FLANNEL-POSTRTG ! -s {POD_CIDR} -d {POD_CIDR} -j MASQUERADE
         COMMIT"
    )
}

/// Felix's hooks, with no policy behind them.
fn calico_rules() -> String {
    let mut rules = String::new();
    for (table, hooks) in [
        ("filter", ["INPUT", "FORWARD", "OUTPUT"]),
        ("nat", ["PREROUTING", "OUTPUT", "POSTROUTING"]),
    ] {
        rules += &format!("*{table}\n");
        for hook in hooks {
            rules += &format!(":cali-{hook} - [0:0]\n");
            rules += &format!("-I {hook} -m comment --comment cali:stand-in -j cali-{hook}\n");
        }
        rules += "COMMIT\n";
    }
    rules
}
