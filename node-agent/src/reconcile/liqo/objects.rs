//! What Liqo's objects say, as plain values.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;

use crate::config::Probe;
use crate::reconcile::PodTarget;

/// Begins the name of a gateway's target. No configured name holds a colon.
pub const TARGET_PREFIX: &str = "liqo:";

/// Those that concern one node. Objects that are being deleted are left out.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Objects {
    /// This node's name.
    pub node: String,
    pub own: Option<InternalNode>,
    pub peerings: Vec<Peering>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct InternalNode {
    /// Its `resourceVersion`.
    pub version: String,
    /// The name of this node's link in each gateway.
    pub link: String,
    /// The node's address inside the tunnels.
    pub inner: Ipv4Addr,
    /// `status.nodeIP`: where gateways expect the node's tunnel packets to come from.
    pub sources: BTreeMap<Side, Ipv4Addr>,
}

/// Where a gateway runs, as seen from a node; also the key in `status.nodeIP`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Local,
    Remote,
}

#[derive(Clone, Debug, PartialEq)]
pub struct InternalFabric {
    pub namespace: String,
    pub name: String,
    /// The name of this gateway's link on each node.
    pub link: String,
    /// The gateway's address inside the tunnels.
    pub inner: Ipv4Addr,
    /// Where nodes send their tunnel packets.
    pub gateway_ip: Ipv4Addr,
    pub mtu: Option<u32>,
}

/// An active gateway pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Gateway {
    pub namespace: String,
    pub name: String,
    pub node: String,
    pub address: Ipv4Addr,
}

/// One InternalFabric, and what belongs to it.
#[derive(Clone, Debug, PartialEq)]
pub struct Peering {
    pub fabric: InternalFabric,
    pub gateway: Option<Gateway>,
    /// The id of this node's GeneveTunnel.
    pub id: Option<u32>,
    /// Every node's tunnel; known only on the gateway's own node.
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    pub node: InternalNode,
    pub id: u32,
}

impl Objects {
    /// A target for each active gateway.
    pub fn targets(&self, probe: Probe) -> impl Iterator<Item = PodTarget> {
        self.peerings.iter().filter_map(move |peering| {
            Some(PodTarget {
                name: peering.target(),
                probe,
                addresses: vec![peering.gateway.as_ref()?.address.into()],
            })
        })
    }
}

impl Peering {
    /// The name of the target whose path leads to the gateway.
    pub fn target(&self) -> String {
        format!("{TARGET_PREFIX}{}", self.fabric.namespace)
    }
}

impl Gateway {
    pub fn side(&self, node: &str) -> Side {
        if self.node == node {
            Side::Local
        } else {
            Side::Remote
        }
    }
}

impl fmt::Display for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Local => "local",
            Self::Remote => "remote",
        })
    }
}
