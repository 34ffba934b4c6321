//! Whether the node can reach each pod.

use berth_dataplane::finding::{Finding, Severity::Error};

use super::{Case, Code, Outcome, word};
use crate::leftovers::Pod;

pub fn wiring(case: &Case<'_>, outcome: &mut Outcome) {
    outcome
        .findings
        .extend(case.node.pods.iter().filter_map(|pod| fault(case, pod)));
}

pub fn fault(case: &Case<'_>, pod: &Pod) -> Option<Finding> {
    let node = case.node;
    let found = |code: Code, evidence: String, remedy: String| {
        Some(code.finding(Error, &pod.name, evidence, remedy))
    };
    let Some(link) = pod.link.and_then(|index| node.links.get(&index)) else {
        let gone = pod
            .host_links
            .iter()
            .find(|name| node.link_named(name).is_none());
        let evidence = match gone {
            Some(gone) => format!("its namespace exists, but its host link {gone} does not"),
            None if pod.is_cut_off => "its namespace has lost its link or its address".to_owned(),
            None => return None,
        };
        return found(Code::PodVethGone, evidence, "delete the pod".to_owned());
    };
    // Any other namespace is none of the cluster's business.
    if !case.is_own(pod) {
        return None;
    }
    let name = word(&link.name);
    let is_routed = link.controller.is_none() && pod.is_routed;
    if !link.up {
        // The kernel dropped the routes as the link went down.
        let routes = pod
            .addresses
            .iter()
            .filter(|_| is_routed)
            .map(|address| format!(" && ip route replace {address} dev {name}"));
        return found(
            Code::PodVethDown,
            format!("its host link {} is down", link.name),
            format!("ip link set {name} up{}", routes.collect::<String>()),
        );
    }
    let is_bridged = matches!(pod.primary.as_deref(), Some("flannel" | "weave-net"));
    if !is_routed && !is_bridged {
        return None;
    }
    let expected = link.controller.unwrap_or(link.index);
    let (address, route) = pod
        .addresses
        .iter()
        .map(|&address| (address, node.route_to(address)))
        .find(|(_, route)| route.is_none_or(|route| route.link != Some(expected)))?;
    // Another finding names the route or link that took its traffic.
    let is_taken = route
        .and_then(|route| route.link)
        .is_some_and(|link| case.is_others(link));
    if is_bridged && (is_taken || case.snapshot.pending.is_some()) {
        return None;
    }
    let instead = route.map_or("there is none".to_owned(), |route| {
        format!("the kernel would use {}", node.describe_route(route))
    });
    let evidence = format!(
        "{address} has no route over {}; {instead}",
        node.link_name(expected)
    );
    found(
        Code::PodRouteMissing,
        evidence,
        if is_routed {
            format!("ip route replace {address} dev {name}")
        } else {
            "delete the pod".to_owned()
        },
    )
}
