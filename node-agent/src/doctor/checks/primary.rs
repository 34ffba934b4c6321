//! Whether the primary is up, and still gives the source addresses that the agent published.

use berth_dataplane::finding::Severity::{Error, Warning};

use super::{Case, Code, Outcome, name_of, word};
use crate::leftovers::{Cni, bridge_of};

pub fn readiness(case: &Case<'_>, outcome: &mut Outcome) {
    let (node, snapshot) = (case.node, case.snapshot);
    let Some(live) = case.live else {
        if node.active.is_none()
            && node
                .configs
                .first()
                .is_none_or(|first| first.defect.is_none())
        {
            let remedy = "install a CNI, or see why its pod has not started here; if the runtime reads another folder, pass --cni-conf-dir";
            outcome.found(
                Code::NoPrimary,
                Error,
                node.folders.conf.display().to_string(),
                "no config here gives pods a network",
                remedy,
            );
        }
        return;
    };
    let name = name_of(live);
    if let Some(pending) = &snapshot.pending {
        let daemons = node.daemons(&case.cni.map(Cni::parts).unwrap_or_default());
        let remedy = match daemons.first() {
            Some(daemon) => format!("read the log of {daemon}"),
            None => format!(
                "start {name} on this node; if it was removed on purpose: berth-agent reset --cni {}",
                word(&name)
            ),
        };
        outcome.found(
            Code::PrimaryNotReady,
            Error,
            &name,
            format!("waiting for {pending}"),
            remedy,
        );
    }
    let is_flannel = matches!(case.cni, Some(Cni::Flannel | Cni::Canal));
    let has_way_out = case.own_routes().any(|route| route.gateway.is_some())
        || node
            .links
            .values()
            .any(|link| link.name.starts_with("flannel"));
    let uplink = node.uplink();
    if is_flannel
        && snapshot.pending.is_none()
        && !has_way_out
        && let Some((mtu, uplink)) = node
            .lease
            .mtu
            .zip(uplink)
            .filter(|(mtu, uplink)| *mtu < uplink.mtu)
    {
        let evidence = format!(
            "its tunnel is gone: flannel's lease leaves room for one ({mtu} of {}'s {} bytes), but there is no flannel link",
            uplink.name, uplink.mtu
        );
        outcome.found(
            Code::PrimaryNotReady,
            Error,
            &name,
            evidence,
            "restart flannel on this node",
        );
    }
    let Some(bridge) = bridge_of(live)
        .filter(|_| case.cni == Some(Cni::Flannel))
        .and_then(|name| node.link_named(name))
    else {
        return;
    };
    for address in node.addresses_of(bridge.index) {
        let lease = node
            .lease
            .subnets
            .iter()
            .find(|subnet| subnet.is_ipv4() == address.ip().is_ipv4());
        if let Some(subnet) = lease.filter(|subnet| !subnet.contains(address.ip())) {
            outcome.found(
                Code::BridgeAddressStale,
                Error,
                format!("link {}", bridge.name),
                format!("it has {}, but flannel's lease gives this node {subnet}, so new pods fail to start", address.network),
                format!("ip address del {} dev {}, then delete the pods that have addresses in that range", address.network, word(&bridge.name)),
            );
        }
    }
}

pub fn sources(case: &Case<'_>, outcome: &mut Outcome) {
    // A primary that is not ready explains any difference.
    if case.snapshot.pending.is_some() && !case.snapshot.paths.is_empty() {
        return outcome.unknown("the primary is not ready");
    }
    for (path, lookup) in &case.snapshot.paths {
        let (Some(published), Some(destination)) = (path.source, path.destination) else {
            continue;
        };
        let now = match lookup.map(|lookup| (lookup.source, lookup.matched)) {
            Some((Some(source), _)) if source == published => continue,
            Some((Some(source), route)) => format!(
                "would now use {source}, by {}",
                case.node.describe_route(&route)
            ),
            _ => "now has no route there".to_owned(),
        };
        outcome.found(
            Code::SourceChanged,
            Warning,
            format!("target {}", path.target),
            format!("{published} is published as the source for {destination}, but the kernel {now}"),
            "berth-agent status says why the path is not proven; restart whatever was set up with the old address once it is",
        );
    }
}
