//! The few fields that berth reads of Liqo's objects. One that lacks any counts as absent.

use std::net::Ipv4Addr;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;

use crate::kube::objects::alive;
use crate::reconcile::liqo::objects::{Gateway, InternalFabric, InternalNode, Side};

#[derive(Clone, Debug, PartialEq)]
pub struct GeneveTunnel {
    pub namespace: String,
    pub fabric: String,
    pub node: String,
    pub id: u32,
}

pub fn internal_node(object: &DynamicObject) -> Option<InternalNode> {
    let interface = &alive(object)?.data["spec"]["interface"];
    let source = |side: Side| {
        Some((
            side,
            address(&object.data["status"]["nodeIP"][side.to_string()])?,
        ))
    };
    Some(InternalNode {
        version: object.resource_version()?,
        link: text(&interface["gateway"]["name"])?,
        inner: address(&interface["node"]["ip"])?,
        sources: [Side::Local, Side::Remote]
            .into_iter()
            .filter_map(source)
            .collect(),
    })
}

pub fn internal_fabric(object: &DynamicObject) -> Option<InternalFabric> {
    let spec = &alive(object)?.data["spec"];
    Some(InternalFabric {
        namespace: object.namespace()?,
        name: object.name_any(),
        link: text(&spec["interface"]["node"]["name"])?,
        inner: address(&spec["interface"]["gateway"]["ip"])?,
        gateway_ip: address(&spec["gatewayIP"])?,
        mtu: number(&spec["mtu"]).filter(|mtu| *mtu > 0),
    })
}

pub fn geneve_tunnel(object: &DynamicObject) -> Option<GeneveTunnel> {
    let spec = &alive(object)?.data["spec"];
    Some(GeneveTunnel {
        namespace: object.namespace()?,
        fabric: text(&spec["internalFabricRef"]["name"])?,
        node: text(&spec["internalNodeRef"]["name"])?,
        id: number(&spec["id"])?,
    })
}

pub fn gateway(pod: &Pod) -> Option<Gateway> {
    Some(Gateway {
        namespace: alive(pod)?.namespace()?,
        name: pod.name_any(),
        node: pod.spec.as_ref()?.node_name.clone()?,
        address: pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()?,
    })
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

fn address(value: &Value) -> Option<Ipv4Addr> {
    value.as_str()?.parse().ok()
}

fn number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}
