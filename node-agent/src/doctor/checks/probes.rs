//! The typical packets that must pass on a node.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use berth_dataplane::netlink::{Link, Route, attribute};
use ipnetwork::IpNetwork;

use super::{Case, hostports};
use crate::firewall::{Hook, IPIP_PROTOCOL, Packet};
use crate::leftovers::{Cni, bridge_of};

const HTTPS: u16 = 443;
const KUBELET: u16 = 10250;
const BGP: u16 = 179;
/// How many hostPorts are traced; `--port` traces any other.
const HOST_PORTS: usize = 16;
const IFLA_VXLAN_PORT: u16 = 15;
const IFLA_GENEVE_PORT: u16 = 5;

/// Some traffic that must pass.
pub struct Probe {
    pub traffic: String,
    pub hook: Hook,
    pub packet: Packet,
    pub allow: Allow,
}

/// The narrowest rule that lets a probe's kind of traffic pass.
#[derive(Clone, PartialEq)]
pub enum Allow {
    From(IpNetwork),
    To(IpNetwork),
    Port(&'static str, u16),
    Ipip,
    Translated,
}

/// An address and the link behind which it lies.
struct End {
    address: IpAddr,
    link: Option<String>,
}

/// A pod of this node in each family: a real one, or else the place where one would be.
fn ends<'c>(case: &'c Case<'_>) -> impl Iterator<Item = End> + 'c {
    let node = case.node;
    [true, false].into_iter().filter_map(move |v4| {
        let real = node
            .pods
            .iter()
            .filter(|pod| case.is_own(pod))
            .find_map(|pod| {
                let address = *pod
                    .addresses
                    .iter()
                    .find(|address| address.is_ipv4() == v4)?;
                let link = node.links.get(&pod.link?)?;
                Some(End {
                    address,
                    link: Some(node.link_name(link.controller.unwrap_or(link.index))),
                })
            });
        real.or_else(|| {
            let leased = node
                .lease
                .subnets
                .iter()
                .copied()
                .filter(|_| matches!(case.cni, Some(Cni::Flannel | Cni::Canal)));
            let mut ranges = leased.chain(node.cidrs.pods.found.iter().map(|range| range.cidr));
            let link = match case.cni {
                Some(Cni::Calico | Cni::Canal) => Some("cali0"),
                Some(Cni::Weave) => Some("weave"),
                _ => bridge_of(case.live?),
            };
            Some(End {
                address: inside(ranges.find(|range| range.is_ipv4() == v4)?),
                link: link.map(str::to_owned),
            })
        })
    })
}

/// An address that a pod in `network` could have.
fn inside(network: IpNetwork) -> IpAddr {
    let host = match network.network() {
        IpAddr::V4(base) => Ipv4Addr::from_bits(base.to_bits() | 2).into(),
        IpAddr::V6(base) => Ipv6Addr::from_bits(base.to_bits() | 2).into(),
    };
    if network.contains(host) {
        host
    } else {
        network.ip()
    }
}

/// Whether there is a pod, or the place of one, to trace packets from.
pub fn has_origin(case: &Case<'_>) -> bool {
    ends(case).next().is_some()
}

pub fn all(case: &Case<'_>) -> Vec<Probe> {
    let node = case.node;
    let mut probes = Vec::new();
    for pod in ends(case) {
        let range = node
            .cidrs
            .pods
            .covering(pod.address.into())
            .map_or(pod.address.into(), |range| range.cidr);
        let same_family = |route: &&Route| {
            route.destination.is_ipv4() == pod.address.is_ipv4() && route.gateway.is_some()
        };
        let peer = case
            .own_routes()
            .find(same_family)
            .map(|route| (route, "other nodes' pods".to_owned()));
        let liqo = case.liqo_links().filter_map(|link| {
            let route = node.routes_over(link.index).find(same_family)?;
            Some((
                route,
                format!("Liqo's {} over {}", route.destination, link.name),
            ))
        });
        for (route, name) in peer.into_iter().chain(liqo) {
            let far = End {
                address: inside(route.destination),
                link: route.link.map(|link| node.link_name(link)),
            };
            for (from, to, traffic, allow) in [
                (
                    &pod,
                    &far,
                    format!("traffic from pods to {name}"),
                    Allow::From(range),
                ),
                (&far, &pod, format!("traffic from {name}"), Allow::To(range)),
            ] {
                let packet = Packet {
                    source: Some(from.address),
                    in_link: from.link.clone(),
                    out_link: to.link.clone(),
                    ..Packet::tcp(to.address, HTTPS)
                };
                probes.push(Probe {
                    traffic,
                    hook: Hook::Forward,
                    packet,
                    allow,
                });
            }
        }
        if let Some(uplink) = node
            .uplinks()
            .find(|uplink| uplink.ip().is_ipv4() == pod.address.is_ipv4())
        {
            let from_pod = |to, port| Packet {
                source: Some(pod.address),
                in_link: pod.link.clone(),
                ..Packet::tcp(to, port)
            };
            let traffic =
                format!("traffic from pods to the node, tried with the kubelet's port {KUBELET}");
            probes.push(Probe {
                traffic,
                hook: Hook::Input,
                packet: from_pod(uplink.ip(), KUBELET),
                allow: Allow::From(range),
            });
            if let Some(router) = node
                .defaults()
                .find(same_family)
                .and_then(|route| route.gateway)
            {
                let packet = Packet {
                    out_link: Some(node.link_name(uplink.link)),
                    ..from_pod(router, HTTPS)
                };
                probes.push(Probe {
                    traffic: "traffic from pods to the node's network".to_owned(),
                    hook: Hook::Forward,
                    packet,
                    allow: Allow::From(range),
                });
            }
        }
    }
    if let Some(uplink) = node.uplinks().next() {
        let tunnels = case.tunnels().chain(case.liqo_links());
        let tunnels =
            tunnels.filter_map(|link| Some((format!("{}'s packets", link.name), transport(link)?)));
        let speaks_bgp = case.cni == Some(Cni::Calico)
            && node
                .listeners
                .iter()
                .any(|listener| listener.address.port() == BGP);
        for (what, allow) in
            tunnels.chain(speaks_bgp.then(|| ("BGP".to_owned(), Allow::Port("tcp", BGP))))
        {
            let (protocol, port, how) = match allow {
                Allow::Port(protocol, port) => {
                    (protocol, port, format!("on port {port}/{protocol}"))
                }
                _ => (IPIP_PROTOCOL, 0, "IP protocol 4".to_owned()),
            };
            // Some peer is on the node's own network. Liqo's peer is a pod.
            let is_from_node = !what.starts_with("liqo.") && uplink.network != uplink.ip().into();
            let packet = Packet {
                source_within: is_from_node.then_some(uplink.network),
                in_link: is_from_node.then(|| node.link_name(uplink.link)),
                protocol: protocol.to_owned(),
                ..Packet::tcp(uplink.ip(), port)
            };
            probes.push(Probe {
                traffic: format!("{what} from other nodes, {how}"),
                hook: Hook::Input,
                packet,
                allow,
            });
        }
    }
    probes.extend(
        hostports::wanted(case)
            .iter()
            .take(HOST_PORTS)
            .map(|wanted| host_port(case, wanted)),
    );
    probes
}

/// A caller from outside, once its packet has been translated.
pub fn host_port(case: &Case<'_>, wanted: &hostports::Wanted<'_>) -> Probe {
    let (node, pod) = (case.node, wanted.target.ip());
    let uplink = node
        .uplinks()
        .find(|uplink| uplink.ip().is_ipv4() == pod.is_ipv4());
    let packet = Packet {
        // Its router stands for any caller that is not in the cluster.
        source: node
            .defaults()
            .filter_map(|route| route.gateway)
            .find(|router| router.is_ipv4() == pod.is_ipv4()),
        in_link: uplink.map(|uplink| node.link_name(uplink.link)),
        out_link: node
            .route_to(pod)
            .and_then(|route| route.link)
            .map(|link| node.link_name(link)),
        protocol: wanted.mapping.protocol.to_string(),
        translated: true,
        ..Packet::tcp(pod, wanted.target.port())
    };
    Probe {
        traffic: format!("callers of hostPort {}", wanted.port()),
        hook: Hook::Forward,
        packet,
        allow: Allow::Translated,
    }
}

/// What a tunnel's packets travel as. WireGuard tells its port only to its own tool.
pub fn transport(link: &Link) -> Option<Allow> {
    let kind = match link.kind.as_str() {
        "ipip" => return Some(Allow::Ipip),
        "vxlan" => IFLA_VXLAN_PORT,
        "geneve" => IFLA_GENEVE_PORT,
        _ => return None,
    };
    Some(Allow::Port(
        "udp",
        u16::from_be_bytes(attribute(&link.details, kind)?.try_into().ok()?),
    ))
}
