//! What each watch last listed, joined into the loop's input.

use std::collections::{BTreeMap, BTreeSet};

use super::parse::GeneveTunnel;
use crate::reconcile::liqo::objects::{
    Gateway, InternalFabric, InternalNode, Member, Objects, Peering,
};

/// By object. `None` until the first list is in.
pub type Listed<T> = Option<BTreeMap<String, T>>;

#[derive(Default)]
pub struct Lists {
    pub own: Listed<InternalNode>,
    pub own_tunnels: Listed<GeneveTunnel>,
    pub fabrics: Listed<InternalFabric>,
    pub gateways: Listed<Gateway>,
    /// Followed only while a gateway runs on this node.
    pub nodes: Listed<InternalNode>,
    /// The same, by that gateway's namespace.
    pub tunnels: BTreeMap<String, Listed<GeneveTunnel>>,
}

impl Lists {
    /// `None` until every list that a node needs is in, since a part would read as a fault.
    pub fn join(&self, node: &str) -> Option<Objects> {
        let (own_tunnels, gateways) = (self.own_tunnels.as_ref()?, self.gateways.as_ref()?);
        let peering = |fabric: &InternalFabric| {
            // Any pod can carry the labels, so only those beside an InternalFabric count.
            let beside = gateways
                .values()
                .filter(|pod| pod.namespace == fabric.namespace);
            let own_tunnel = own_tunnels.values().find(|tunnel| tunnel.is_of(fabric));
            Peering {
                fabric: fabric.clone(),
                gateway: beside
                    .min_by_key(|pod| pod.address != fabric.gateway_ip)
                    .cloned(),
                id: own_tunnel.map(|tunnel| tunnel.id),
                members: self.members(fabric),
            }
        };
        Some(Objects {
            node: node.to_owned(),
            own: self.own.as_ref()?.get(node).cloned(),
            peerings: self.fabrics.as_ref()?.values().map(peering).collect(),
        })
    }

    fn members(&self, fabric: &InternalFabric) -> Vec<Member> {
        let listed = self.tunnels.get(&fabric.namespace).into_iter().flatten();
        let tunnels = listed
            .flat_map(BTreeMap::values)
            .filter(|tunnel| tunnel.is_of(fabric));
        let members = tunnels.filter_map(|tunnel| {
            Some(Member {
                name: tunnel.node.clone(),
                node: self.nodes.as_ref()?.get(&tunnel.node)?.clone(),
                id: tunnel.id,
            })
        });
        members.collect()
    }
}

impl GeneveTunnel {
    fn is_of(&self, fabric: &InternalFabric) -> bool {
        self.namespace == fabric.namespace && self.fabric == fabric.name
    }
}

/// The namespaces of the gateways that run on this node.
pub fn hosted(objects: &Objects) -> BTreeSet<String> {
    let gateways = objects
        .peerings
        .iter()
        .filter_map(|peering| peering.gateway.as_ref());
    let here = gateways.filter(|gateway| gateway.node == objects.node);
    here.map(|gateway| gateway.namespace.clone()).collect()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn the_gateway_is_the_pod_that_its_fabric_names_and_never_a_stranger() {
        let ip = |last| Ipv4Addr::new(10, 244, 1, last);
        let pod = |namespace: &str, name: &str, last| {
            let (namespace, name, node) = (namespace.to_owned(), name.to_owned(), "n1".to_owned());
            (
                name.clone(),
                Gateway {
                    namespace,
                    name,
                    node,
                    address: ip(last),
                },
            )
        };
        let fabric = InternalFabric {
            namespace: "tenant".to_owned(),
            name: "milan".to_owned(),
            link: "liqo.abcdefghij".to_owned(),
            inner: Ipv4Addr::new(10, 80, 0, 1),
            gateway_ip: ip(7),
            mtu: None,
        };
        let mut lists = Lists {
            own: Some(BTreeMap::new()),
            fabrics: Some([("milan".to_owned(), fabric)].into()),
            gateways: Some(
                [
                    pod("default", "a", 7),
                    pod("tenant", "b", 6),
                    pod("tenant", "c", 7),
                ]
                .into(),
            ),
            ..Lists::default()
        };
        assert_eq!(lists.join("n1"), None);
        lists.own_tunnels = Some(BTreeMap::new());
        let objects = lists.join("n1").unwrap();
        assert_eq!(objects.peerings[0].gateway.as_ref().unwrap().name, "c");
        assert_eq!(hosted(&objects), ["tenant".to_owned()].into());
        assert!(hosted(&lists.join("n2").unwrap()).is_empty());
    }
}
