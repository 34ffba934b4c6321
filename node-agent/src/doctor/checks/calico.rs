//! The address that Calico takes for the node's own.

use berth_dataplane::finding::Severity::{Error, Warning};
use berth_dataplane::netlink::Link;

use super::{Case, Code, Outcome};
use crate::leftovers::{Cni, is_tunnel};

/// How the names begin that Calico's `first-found` method passes over.
const SKIPPED: [&str; 17] = [
    "docker",
    "cbr",
    "dummy",
    "virbr",
    "lxcbr",
    "veth",
    "lo",
    "cali",
    "tunl",
    "flannel",
    "kube-ipvs",
    "cni",
    "vxlan.calico",
    "vxlan-v6.calico",
    "wireguard.cali",
    "wg-v6.cali",
    "nodelocaldns",
];

pub fn node_address(case: &Case<'_>, outcome: &mut Outcome) {
    let (node, calico) = (case.node, &case.snapshot.calico);
    if case.cni != Some(Cni::Calico) || calico.address_is_configured {
        return;
    }
    let address_of = |link: &Link| {
        node.addresses_of(link.index)
            .map(|address| address.ip())
            .find(|ip| ip.is_ipv4())
    };
    let is_leftover = |link: &Link| case.dead().any(|other| other.links.contains(&link.index));
    let is_wrong = |link: &&Link| {
        (is_tunnel(link) || link.name.starts_with("liqo."))
            && !node.uplinks().any(|uplink| uplink.link == link.index)
    };
    let chosen = node
        .links
        .values()
        .find(|link| calico.router_id.is_some() && address_of(link) == calico.router_id);
    // It takes the newest link that has an address.
    let mut candidates = node
        .links
        .values()
        .rev()
        .filter(|link| !SKIPPED.iter().any(|start| link.name.starts_with(start)));
    let next = candidates
        .find(|link| address_of(link).is_some())
        .filter(|link| !is_leftover(link));
    let (link, severity, when) = match (chosen.filter(is_wrong), next.filter(is_wrong)) {
        (Some(link), _) => (link, Error, "has taken"),
        (None, Some(link)) => (link, Warning, "will, at its next start, take"),
        (None, None) => return,
    };
    let address = address_of(link)
        .map(|address| address.to_string())
        .unwrap_or_default();
    outcome.found(
        Code::CalicoNodeAddress,
        severity,
        format!("link {}", link.name),
        format!("calico-node {when} this tunnel's {address} as the node's address, to which other nodes send its pods' traffic"),
        "kubectl -n kube-system set env daemonset/calico-node IP_AUTODETECTION_METHOD=kubernetes-internal-ip\n\
         with the Tigera operator, set the Installation's calicoNetwork.nodeAddressAutodetectionV4 to {kubernetes: NodeInternalIP}",
    );
}
