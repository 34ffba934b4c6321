//! The little that the fabrics read of pods, Nodes and ranges.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::DynamicObject;

use crate::config::Fabric;
use crate::kube::marks::FABRIC;
use crate::kube::objects::{self, alive, is_ready, node_condition};
use crate::reconcile::fabric::{Gateway, Member, Peer, Range};

/// A ready pod with a namespace of its own, and when it was made.
pub fn candidate(pod: &Pod, fabric: &Fabric) -> Option<(Option<Time>, Gateway)> {
    let spec = alive(pod)?.spec.as_ref()?;
    if !is_ready(pod) || spec.host_network == Some(true) {
        return None;
    }
    let mut addresses = objects::addresses(pod);
    let is_carried = |ip: &IpAddr| {
        fabric
            .cidrs
            .iter()
            .any(|cidr| cidr.is_ipv4() == ip.is_ipv4())
    };
    let gateway = Gateway {
        namespace: fabric.gateway.namespace.clone(),
        name: pod.name_any(),
        node: spec.node_name.clone()?,
        address: addresses.next()?,
        second: addresses.next().filter(is_carried),
    };
    Some((pod.creation_timestamp(), gateway))
}

pub fn ranges(object: &DynamicObject, what: &str) -> Vec<Range> {
    let named = |cidr| Range {
        cidr,
        what: format!("{what} {}", object.name_any()),
    };
    objects::ranges(object).into_iter().map(named).collect()
}

pub fn endpoints(slice: &EndpointSlice) -> Option<Vec<IpAddr>> {
    let addresses = slice.endpoints.iter().flat_map(|each| &each.addresses);
    Some(addresses.filter_map(|each| each.parse().ok()).collect())
}

/// Whether the Node is ready, and what it has published.
pub fn member(node: &Node) -> Option<(bool, Arc<Member>)> {
    let member = Member::parse(node.annotations().get(FABRIC)?)?;
    let is_ready = node_condition(node, "Ready").is_some_and(|ready| ready.status == "True");
    Some((is_ready, Arc::new(member)))
}

/// Ready nodes first: a dead one's addresses may have been given out again.
pub fn peers(nodes: &BTreeMap<String, (bool, Arc<Member>)>) -> Arc<[Peer]> {
    let mut ranked: Vec<_> = nodes.iter().collect();
    ranked.sort_by_key(|(_, (is_ready, _))| !is_ready);
    let peer = |(node, (_, member)): (&String, &(bool, Arc<Member>))| Peer {
        node: node.clone(),
        member: Arc::clone(member),
    };
    ranked.into_iter().map(peer).collect()
}
