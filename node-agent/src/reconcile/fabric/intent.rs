//! What a node means to have for one fabric. Whatever is not known now stays as it was decided last.

use std::net::IpAddr;

use berth_dataplane::netlink::{self, Family, RouteSocket};
use berth_dataplane::primary::Way;
use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

use super::input::{Endpoint, Gateway, Input};
use super::tunnel;
use crate::config::Fabric;
use crate::status::Path;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Intent {
    pub cidrs: Vec<IpNetwork>,
    /// They were checked while the primary was up, and so with its networks in sight.
    pub vetted: bool,
    pub gateway: Option<Gateway>,
    /// `None` while the networks are to be unreachable.
    pub end: Option<NodeEnd>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeEnd {
    #[serde(flatten)]
    pub endpoint: Endpoint,
    /// The link toward the gateway.
    pub device: String,
}

impl Intent {
    pub fn carries(&self, family: Family) -> bool {
        self.cidrs
            .iter()
            .any(|cidr| Family::of(cidr.ip()) == family)
    }

    /// Follows the gateway and the paths to it. Returns why there is no end, if there is none.
    pub fn follow(
        &mut self,
        fabric: &Fabric,
        input: &Input,
        paths: &[Path],
        socket: &mut RouteSocket,
    ) -> netlink::Result<Option<String>> {
        let Some(gateway) = input.gateways.get(&fabric.name) else {
            let reason = "the API server has not named its gateway yet";
            return Ok(self.end.is_none().then(|| reason.to_owned()));
        };
        let address = |gateway: &Option<Gateway>| gateway.as_ref().map(|pod| pod.address);
        let earlier = (self.end.clone()).filter(|_| address(gateway) == address(&self.gateway));
        let Some(gateway) = gateway else {
            (self.gateway, self.end) = (None, None);
            let (selector, namespace) = (&fabric.gateway.selector, &fabric.gateway.namespace);
            return Ok(Some(format!(
                "no ready pod on the pod network matches {selector} in the namespace {namespace}"
            )));
        };
        let target = fabric.target();
        let path_to = |address| {
            (paths.iter()).find(|path| path.target == target && path.destination == Some(address))
        };
        let path = path_to(gateway.address);
        let end = match path.and_then(proven) {
            Some(way) => mtu(socket, way, gateway.address)?.map(|mtu| NodeEnd {
                endpoint: Endpoint {
                    source: way.source,
                    second: (gateway.second.and_then(path_to).and_then(proven))
                        .map(|way| way.source),
                    mtu,
                },
                device: way.device.clone(),
            }),
            // With no route of the primary's, the tunnel's packets would take the default route.
            None => earlier.filter(|_| path.is_none_or(|path| path.way.is_some())),
        };
        (self.gateway, self.end) = (Some(gateway.clone()), end);
        let reason = path.and_then(|path| path.reason.as_deref());
        Ok(self.end.is_none().then(|| {
            let reason = reason.unwrap_or("it is not proven yet");
            format!("no path to the gateway pod {}: {reason}", gateway.pod())
        }))
    }
}

/// The kernel's present way, if a probe has been answered from its source. A gateway that has since
/// gone silent changes nothing about which source is right.
fn proven(path: &Path) -> Option<&Way> {
    (path.way.as_ref()).filter(|way| path.source == Some(way.source))
}

/// `None` if the way has just gone.
fn mtu(socket: &mut RouteSocket, way: &Way, gateway: IpAddr) -> netlink::Result<Option<u32>> {
    let of_route = socket.matching_route(gateway)?.and_then(|route| route.mtu);
    let of_link = socket.link(way.index)?.map(|link| link.mtu);
    Ok(of_link.map(|mtu| tunnel::mtu(of_route.map_or(mtu, |less| less.min(mtu)), gateway)))
}
