//! What several readers need to know of Kubernetes' objects.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use k8s_openapi::api::core::v1::{Node, NodeCondition, Pod};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client, Resource};

/// A kind of object that holds some of the cluster's ranges. A cluster may not have it.
pub struct RangeKind {
    group: &'static str,
    pub kind: &'static str,
    /// Goes before an object's name in a message.
    pub what: &'static str,
}

pub const SERVICE_RANGES: RangeKind = RangeKind {
    group: "networking.k8s.io",
    kind: "ServiceCIDR",
    what: "the service range",
};
pub const CALICO_POOLS: RangeKind = RangeKind {
    group: "crd.projectcalico.org",
    kind: "IPPool",
    what: "Calico's pool",
};

impl RangeKind {
    pub fn api(&self, client: &Client) -> Api<DynamicObject> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(self.group, "v1", self.kind));
        Api::all_with(client.clone(), &resource)
    }
}

/// The ranges of an object of either kind. A disabled pool is how Calico is told of a network that
/// is not its own.
pub fn ranges(object: &DynamicObject) -> Vec<IpNetwork> {
    let spec = &object.data["spec"];
    let listed = spec["cidrs"].as_array().into_iter().flatten();
    let cidrs = listed
        .chain([&spec["cidr"]])
        .filter(|_| spec["disabled"] != true);
    cidrs
        .filter_map(|cidr| cidr.as_str()?.parse().ok())
        .collect()
}

/// The object, unless it is being deleted.
pub fn alive<K: Resource>(object: &K) -> Option<&K> {
    object.meta().deletion_timestamp.is_none().then_some(object)
}

pub fn node_condition<'a>(node: &'a Node, kind: &str) -> Option<&'a NodeCondition> {
    let conditions = node.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|each| each.type_ == kind)
}

pub fn is_ready(pod: &Pod) -> bool {
    let conditions = pod.status.iter().flat_map(|status| &status.conditions);
    (conditions.flatten()).any(|each| each.type_ == "Ready" && each.status == "True")
}

pub fn addresses(pod: &Pod) -> impl Iterator<Item = IpAddr> {
    let ips = pod.status.iter().flat_map(|status| &status.pod_ips);
    ips.flatten().filter_map(|each| each.ip.parse().ok())
}
