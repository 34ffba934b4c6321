//! Whether each link fits in the one that carries it.

use berth_dataplane::finding::Severity::{Error, Info};
use berth_dataplane::netlink::Link;
use berth_dataplane::primary::IPIP;

use super::{Case, Code, Outcome, lines, word};

/// The bytes that a tunnel adds to each packet.
fn overhead(link: &Link) -> Option<u32> {
    let over_v6 = if link.name.contains("v6") { 20 } else { 0 };
    match link.kind.as_str() {
        _ if link.name == IPIP => Some(20),
        // Its VXLAN port takes any size; the bridge sets the limit.
        "bridge" if link.name == "weave" => Some(50),
        "vxlan" if link.controller.is_none() => Some(50 + over_v6),
        "ipip" => Some(20),
        "wireguard" => Some(60 + over_v6),
        _ => None,
    }
}

pub fn fit(case: &Case<'_>, outcome: &mut Outcome) {
    let node = case.node;
    let uplink = node.uplink();
    let mut narrowest = None;
    for (link, overhead) in case
        .own_links()
        .filter(|link| link.up)
        .filter_map(|link| Some((link, overhead(link)?)))
    {
        let beneath = link
            .peer
            .filter(|peer| peer.netns.is_none())
            .and_then(|peer| node.links.get(&peer.index))
            .filter(|beneath| beneath.index != link.index);
        let Some(beneath) = beneath.or(uplink) else {
            return outcome.unknown(format!(
                "the node has no default route to tell which link carries {}",
                link.name
            ));
        };
        let fitting = beneath.mtu.saturating_sub(overhead);
        if link.mtu > fitting {
            let evidence = format!(
                "its MTU is {} and it adds {overhead} bytes, but {} carries only {}: large packets are lost",
                link.mtu, beneath.name, beneath.mtu
            );
            let remedy = format!(
                "set the primary's MTU to {fitting}, then restart it and the pods; until then: ip link set {} mtu {fitting}",
                word(&link.name)
            );
            return outcome.found(
                Code::MtuTooLarge,
                Error,
                format!("link {}", link.name),
                evidence,
                remedy,
            );
        }
        narrowest = narrowest
            .into_iter()
            .chain([link])
            .min_by_key(|link: &&Link| link.mtu);
    }
    let Some(way_out) = narrowest.or(uplink) else {
        return;
    };
    let pods = node
        .pods
        .iter()
        .filter(|pod| pod.id.is_some())
        .filter_map(|pod| Some((pod, node.links.get(&pod.link?)?)));
    let larger: Vec<_> = pods
        .filter(|(_, link)| link.mtu > way_out.mtu)
        .map(|(pod, link)| format!("{} has {}", pod.name, link.mtu))
        .collect();
    if !larger.is_empty() {
        let summary = format!(
            "its MTU is {}, so these pods depend on path MTU discovery:",
            way_out.mtu
        );
        let remedy = format!(
            "set the primary's pod MTU to {}, then restart those pods",
            way_out.mtu
        );
        outcome.found(
            Code::MtuTooLarge,
            Info,
            format!("link {}", way_out.name),
            lines([summary].into_iter().chain(larger)),
            remedy,
        );
    }
}
