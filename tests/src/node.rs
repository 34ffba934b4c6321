//! The networks that tests start from. None has a route to anything else.

use std::ops::Deref;

use crate::host::Host;
use crate::pod::PodSpec;
use crate::primary::{Kind, Site, StandIn};

pub const NODE: &str = "192.0.2.1";
/// A second address on a [`Node`]'s uplink.
pub const NODE_B: &str = "192.0.2.2";
pub const NODE6: &str = "2001:db8:1::1";
pub const CLIENT: &str = "192.0.2.100";
pub const CLIENT6: &str = "2001:db8:1::100";
pub const FAR: &str = "198.51.100.100";
pub const LOCALHOST: &str = "127.0.0.1";
/// Where every pod answers.
pub const POD_PORT: u16 = 80;

pub const PEER: &str = "192.0.2.11";
pub const ROUTER: &str = "192.0.2.254";
/// A pod of the peer's.
pub const TARGET: &str = "10.244.1.7";
pub const TARGET_PORT: u16 = 8083;
/// An address of the router's, in 10.71.0.0/16, that answers on [`POD_PORT`].
pub const REMOTE: &str = "10.71.0.1";

/// The namespace that the test runs in, with a client outside.
///
/// ```text
/// client 192.0.2.100 --- to-client 192.0.2.1, .2  NODE --- pods
/// ```
pub struct Node {
    host: Host,
    pub client: Host,
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Node {
    pub fn boot() -> Self {
        Self::on(Host::current("node"), "client")
    }

    /// A further node, in a namespace of its own. Call plugins for it inside [`Host::enter`].
    pub fn another(name: &str) -> Self {
        Self::on(Host::new(name), &format!("{name}c"))
    }

    fn on(host: Host, client: &str) -> Self {
        let host = booted(host);
        let v4 = (&*format!("{NODE}/24"), &*format!("{CLIENT}/24"));
        let v6 = (&*format!("{NODE6}/64"), &*format!("{CLIENT6}/64"));
        let client = host.attach(client, &[v4, v6]);
        host.ip(&format!(
            "addr add {NODE_B}/24 dev to-{}; route add default via {CLIENT}",
            client.name
        ));
        Self { host, client }
    }

    pub fn pod(&self, name: &str) -> PodSpec {
        PodSpec::new(&self.host, name)
    }

    /// Adds a host at [`FAR`], which the client and the pods reach only through the node.
    pub fn attach_far(&self) -> Host {
        self.attach("far", &[("198.51.100.1/24", &format!("{FAR}/24"))])
    }

    /// Whether bridged packets pass through the IP hooks. They do at first.
    pub fn bridge_netfilter(&self, on: bool) {
        bridge_netfilter(self, on);
    }

    /// What a firewall reload does first.
    pub fn flush_ruleset(&self) {
        self.nft("flush ruleset");
    }
}

fn bridge_netfilter(host: &Host, on: bool) {
    for family in ["iptables", "ip6tables"] {
        let key = format!("bridge/bridge-nf-call-{family}");
        host.sysctl(&key, if on { "1" } else { "0" });
    }
}

fn booted(host: Host) -> Host {
    host.forward();
    host.ip("link set lo up");
    bridge_netfilter(&host, true);
    // On a real node conntrack runs before any hostPort exists.
    host.nft(
        "table inet rig {
            chain track { type filter hook prerouting priority 0; ct state new accept; }
        }",
    );
    host
}

/// Node 0 of two, just booted: an uplink, a default route and no primary.
///
/// ```text
///                 router 192.0.2.254 (the node's `client`)
///                    |
/// NODE eth0 192.0.2.1 +--- peer 192.0.2.11 --- target 10.244.1.7
/// ```
///
/// The router reaches the target too, so a probe is answered before the primary is up.
pub struct Cluster {
    node: Node,
    pub peer: Host,
    pub target: Host,
}

impl Deref for Cluster {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl Cluster {
    pub fn boot() -> Self {
        let (host, router, peer) = (
            booted(Host::current("node")),
            Host::new("router"),
            Host::new("peer"),
        );
        router.ip(&format!(
            "link set lo up; addr add {REMOTE}/32 dev lo
             link add lan up type bridge; addr add {ROUTER}/24 dev lan
             link add to-node master lan up type veth peer name eth0 netns node
             link add to-peer master lan up type veth peer name eth0 netns peer
             route add 10.244.0.0/24 via {NODE}; route add 10.244.1.0/24 via {PEER}"
        ));
        for (member, address) in [(&host, NODE), (&peer, PEER)] {
            member.ip(&format!(
                "link set lo up; link set eth0 up; addr add {address}/24 dev eth0
                 route add default via {ROUTER}"
            ));
        }
        router.forward();
        peer.forward();
        router.serve(REMOTE, POD_PORT);
        let target = peer.attach("target", &[("10.244.1.1/24", &format!("{TARGET}/24"))]);
        target.serve(TARGET, TARGET_PORT);
        let node = Node {
            host,
            client: router,
        };
        Self { node, peer, target }
    }

    /// Brings the peer's side of a primary up, and returns the node's, with no step taken.
    pub fn primary(&self, kind: Kind) -> StandIn {
        let (own, peer) = (Site::new(0, NODE), Site::new(1, PEER));
        StandIn::new(kind, &self.peer, peer.clone(), vec![own.clone()])
            .kernel_only()
            .finish();
        StandIn::new(kind, self, own, vec![peer])
    }

    /// Plugs the peer's cable in, or pulls it.
    pub fn plug_peer(&self, plugged: bool) {
        let state = if plugged { "up" } else { "down" };
        self.client.ip(&format!("link set to-peer {state}"));
    }
}
