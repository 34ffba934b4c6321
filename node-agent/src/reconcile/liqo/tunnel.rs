//! This node's end of one tunnel, and whether a probe crosses it.

use std::collections::HashMap;
use std::time::Instant;

use berth_dataplane::netlink::{self, RouteSocket};
use berth_dataplane::primary::{Hop, Proof};
use nix::poll::PollFd;

use super::ends::{Observed, Wanted};
use super::objects::{Objects, Peering};
use super::path_to;
use super::report::{self, CUT_OFF, OBJECT_WRONG, Problem};
use crate::config::Probe;
use crate::reconcile::Pass;
use crate::reconcile::paths::prover::{Prover, Verdict};
use crate::status::{Event, LiqoTunnel};

pub struct Tunnel {
    pub status: LiqoTunnel,
    prover: Option<Prover>,
    /// Holds over a new link's first probes, so that one outage is one finding.
    is_cut_off: bool,
}

impl Tunnel {
    pub fn new(peering: &Peering) -> Self {
        let fabric = &peering.fabric;
        Self {
            status: LiqoTunnel {
                fabric: format!("{}/{}", fabric.namespace, fabric.name),
                link: fabric.link.clone(),
                address: fabric.inner.into(),
                ready: false,
            },
            prover: None,
            is_cut_off: false,
        }
    }

    pub fn serves(&self, peering: &Peering) -> bool {
        let ready = self.status.ready;
        self.status
            == LiqoTunnel {
                ready,
                ..Self::new(peering).status
            }
    }

    pub fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.prover.iter().flat_map(Prover::descriptors)
    }

    /// Takes in what has come back, and says whether that was an answer.
    pub fn collect(&mut self) -> bool {
        (self.prover.as_mut()).is_some_and(|prover| prover.collect(Instant::now()))
    }

    /// Only packets tell a cut tunnel from one whose two ends are wrong in the same way.
    pub fn probe(
        &mut self,
        node: &str,
        peering: &Peering,
        suspect: Option<&Problem>,
        routes: &mut RouteSocket,
        pass: &mut Pass<'_>,
    ) -> netlink::Result<Option<Problem>> {
        let (object, verdict) = (report::tunnel(&peering.fabric), self.advance(routes, pass)?);
        let LiqoTunnel {
            link,
            address,
            ready,
            ..
        } = &mut self.status;
        let was_ready = std::mem::replace(ready, verdict == Some(Verdict::Answered));
        if *ready && !was_ready {
            let message = format!("{object}: {address} answers through {link}");
            pass.event(Event::normal("LiqoTunnelProven", message));
        }
        self.is_cut_off = match verdict {
            Some(Verdict::Answered) => false,
            Some(Verdict::Probing) => self.is_cut_off,
            Some(Verdict::Silent(_)) | None => true,
        };
        if !self.is_cut_off {
            return Ok(None);
        }
        let is_routed = verdict.is_some();
        let symptom = match is_routed {
            true => format!("{address} does not answer through {link}"),
            false => format!("no route leads to {address} through {link}"),
        };
        let (cause, remedy) = explain(node, peering, suspect, is_routed, pass);
        let evidence = format!("node {node} is cut off, as {symptom}; {cause}");
        Ok(Some(CUT_OFF.at(object, evidence, remedy)))
    }

    /// `None` where a probe would not take the tunnel; none is then sent.
    fn advance(
        &mut self,
        routes: &mut RouteSocket,
        pass: &mut Pass<'_>,
    ) -> netlink::Result<Option<Verdict>> {
        let (address, now) = (self.status.address, Instant::now());
        let way = Proof::default().judge(Hop::observe(address, routes)?.as_ref());
        let Some(way) = way.ok().filter(|way| way.device == self.status.link) else {
            self.prover = None;
            return Ok(None);
        };
        let prover = match &mut self.prover {
            Some(prover) if prover.way == way => prover,
            other => other.insert(Prover::new(way, Probe::Icmp, address, now)),
        };
        let verdict = prover.advance(now);
        pass.again_at(prover.due());
        Ok(Some(verdict))
    }
}

/// The likeliest cause of a cut, and its remedy.
fn explain(
    node: &str,
    peering: &Peering,
    suspect: Option<&Problem>,
    is_routed: bool,
    pass: &Pass<'_>,
) -> (String, String) {
    let fabric = &peering.fabric;
    let Some(gateway) = &peering.gateway else {
        let remedy = format!("see why: kubectl get pod -n {}", fabric.namespace);
        return ("no active gateway pod runs".to_owned(), remedy);
    };
    if !path_to(peering, &pass.facts.paths).is_some_and(|path| path.ready) {
        return (
            format!("the path to the gateway {gateway} is not proven"),
            format!("mend the path of the target {} first", peering.target()),
        );
    }
    match suspect {
        Some(problem) => problem.cuts_off(),
        None if !is_routed => (
            "Liqo has not routed over its link".to_owned(),
            report::restart_fabric(node),
        ),
        None => (
            "this end matches Liqo's objects and the gateway pod answers, so the gateway's end \
             differs or a firewall drops the tunnel's packets"
                .to_owned(),
            format!(
                "if the agent on {} reports the gateway's end, {}. Otherwise run berth-agent \
                 doctor on both nodes",
                gateway.node,
                report::restart_gateway(fabric)
            ),
        ),
    }
}

/// How the objects, and this node's link, differ from what they should be.
pub fn compare(
    objects: &Objects,
    peering: &Peering,
    ends: &HashMap<String, Observed>,
) -> Vec<Problem> {
    let (node, fabric) = (&objects.node, &peering.fabric);
    let behind =
        |evidence| OBJECT_WRONG.at(report::tunnel(fabric), evidence, report::check_controller());
    let Some(own) = &objects.own else {
        return vec![behind(format!("there is no InternalNode {node}"))];
    };
    let Some(id) = peering.id else {
        return vec![behind(format!("it has no GeneveTunnel for {node}"))];
    };
    let moved = peering
        .gateway
        .iter()
        .filter(|gateway| gateway.address != fabric.gateway_ip);
    let stale = moved.map(|gateway| {
        behind(format!(
            "its InternalFabric has the gatewayIP {}, but the gateway {gateway} is at {}",
            fabric.gateway_ip, gateway.address
        ))
    });
    let faults = Wanted::on_node(fabric, own, id).compare(ends).into_iter();
    let faults = faults.map(|(fault, evidence)| Problem::on_node(node, fabric, fault, evidence));
    stale.chain(faults).collect()
}
