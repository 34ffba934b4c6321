//! What Kubernetes tells the fabrics, and what a node tells their gateways.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
/// Twice the pods of a full dual-stack node, should each need a route of its own.
pub const MAX_PREFIXES: usize = 1024;

/// `None`, or a missing key, stands for what the API server has not said yet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Input {
    pub node: String,
    /// The Node's own `podCIDRs`.
    pub pod_cidrs: Option<Vec<IpNetwork>>,
    /// The cluster's service ranges, Calico's pools and the API server's addresses.
    pub ranges: Option<Vec<Range>>,
    /// By fabric; the value is `None` while no pod qualifies.
    pub gateways: BTreeMap<String, Option<Gateway>>,
    /// Only on a gateway's node. Where two claim the same, the earlier one wins.
    pub peers: Option<Arc<[Peer]>>,
}

/// Addresses that are in use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Range {
    pub cidr: IpNetwork,
    /// Such as `the service range kubernetes`.
    pub what: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gateway {
    pub namespace: String,
    pub name: String,
    pub node: String,
    /// The pod's first address, to which the tunnel runs.
    pub address: IpAddr,
    /// Its address in the other family, if the fabric carries that family.
    pub second: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub node: String,
    pub member: Arc<Member>,
}

/// The annotation `berth.cni/fabric`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    version: u32,
    /// Where the node's pods have their addresses.
    pub prefixes: Vec<IpNetwork>,
    /// By fabric.
    pub ends: BTreeMap<String, Endpoint>,
}

/// A node's end of one tunnel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// The proven source toward the gateway's first address.
    pub source: IpAddr,
    /// The same toward its second.
    pub second: Option<IpAddr>,
    pub mtu: u32,
}

impl Gateway {
    pub fn pod(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        [self.address].into_iter().chain(self.second).collect()
    }
}

impl Endpoint {
    /// The node's own addresses inside the tunnel.
    pub fn sources(&self) -> impl Iterator<Item = IpAddr> + use<> {
        [self.source].into_iter().chain(self.second)
    }
}

impl Member {
    /// `None` for a node with no end.
    pub fn new(prefixes: Vec<IpNetwork>, ends: BTreeMap<String, Endpoint>) -> Option<Self> {
        (!ends.is_empty()).then_some(Self {
            version: VERSION,
            prefixes,
            ends,
        })
    }

    /// `None` for text that this release cannot take.
    pub fn parse(text: &str) -> Option<Self> {
        let member: Self = serde_json::from_str(text).ok()?;
        (member.version == VERSION && member.prefixes.len() <= MAX_PREFIXES).then_some(member)
    }
}
