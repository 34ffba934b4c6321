//! The tunnels' far ends, inside the gateway pods of this node.

use std::collections::BTreeMap;

use berth_dataplane::netlink::{self, RouteSocket};
use berth_dataplane::sandbox::{Census, Sandbox};

use super::ends::{self, Wanted};
use super::objects::{Gateway, Objects, Peering};
use super::report::{Problem, UNSEEN};

/// Only reads. On a node without a gateway it makes no kernel call.
pub fn inspect(objects: &Objects, routes: &mut RouteSocket) -> netlink::Result<Vec<Problem>> {
    let hosted = objects.peerings.iter().filter_map(|peering| {
        let gateway = peering.gateway.as_ref()?;
        (gateway.node == objects.node).then_some((peering, gateway))
    });
    let hosted: Vec<_> = hosted.collect();
    if hosted.is_empty() {
        return Ok(Vec::new());
    }
    let (census, mut problems) = (Census::take(routes)?, Vec::new());
    for (peering, gateway) in hosted {
        let sandbox = Sandbox::at(gateway.address.into());
        match census.enter(routes, &sandbox) {
            Ok(mut inside) => problems.extend(compare(peering, gateway, &mut inside.socket)?),
            Err(error) => problems.push(UNSEEN.at(
                format!("gateway {gateway}"),
                format!("its links cannot be read at {}: {error}", gateway.address),
                "check that the pod runs, and that the chart's hostPaths.netns is where the \
                 runtime keeps pods' namespaces",
            )),
        }
    }
    Ok(problems)
}

fn compare(
    peering: &Peering,
    gateway: &Gateway,
    inside: &mut RouteSocket,
) -> netlink::Result<Vec<Problem>> {
    let (fabric, ends) = (&peering.fabric, ends::observe(inside)?);
    let mut faults = BTreeMap::<_, Vec<_>>::new();
    for member in &peering.members {
        let wanted = Wanted::in_gateway(fabric, gateway, member);
        for (fault, evidence) in wanted.iter().flat_map(|wanted| wanted.compare(&ends)) {
            let evidence = format!("for node {}, {evidence}", member.name);
            faults.entry(fault).or_default().push(evidence);
        }
    }
    let problem = |(fault, links)| Problem::in_gateway(fabric, gateway, fault, links);
    Ok(faults.into_iter().map(problem).collect())
}
