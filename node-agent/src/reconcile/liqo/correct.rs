//! Keeping the InternalNode's `status.nodeIP` right. The loop decides, and a task writes.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use berth_dataplane::netlink::{self, RouteSocket};

use super::ends::or_none;
use super::objects::{InternalNode, Objects, Side};
use super::path_to;
use super::report::{GRACE, Problem, SOURCE_CONFLICT, SOURCE_WRONG};
use super::source::{self, Need, Plan};
use crate::config::Mode;
use crate::reconcile::{Pass, Patience};
use crate::status::{Event, Path};

/// Each write makes every gateway rebuild its link to this node.
const PATIENCE: Patience = Patience {
    repairs: 4,
    within: Duration::from_secs(60),
};

/// A write that holds only while the InternalNode is still at `version`.
#[derive(Clone, Debug, PartialEq)]
pub struct Correction {
    pub version: String,
    pub sources: BTreeMap<Side, Ipv4Addr>,
}

#[derive(Default)]
pub struct Corrector {
    /// The changes that are due, and when each was first seen to be.
    waiting: BTreeMap<(Side, Ipv4Addr), Instant>,
    /// The write under way, and the values that it replaces.
    asked: Option<(Correction, BTreeMap<Side, Ipv4Addr>)>,
}

impl Corrector {
    pub fn asked(&self) -> Option<Correction> {
        self.asked
            .as_ref()
            .map(|(correction, _)| correction.clone())
    }

    /// Returns what is wrong with the fields as they stand.
    pub fn review(
        &mut self,
        objects: &Objects,
        routes: &mut RouteSocket,
        pass: &mut Pass<'_>,
    ) -> netlink::Result<Vec<(Side, Problem)>> {
        let (asked, earlier) = (self.asked.take(), std::mem::take(&mut self.waiting));
        let Some(own) = &objects.own else {
            return Ok(Vec::new());
        };
        if let Some((correction, before)) = &asked {
            announce(correction, before, own, pass);
        }
        let (now, mut sources, mut problems) = (Instant::now(), BTreeMap::new(), Vec::new());
        for (side, needs) in needs(objects, &pass.facts.paths, routes)? {
            let current = own.sources.get(&side).copied();
            let plan = source::plan(current, &needs);
            let problem = judge(&objects.node, side, current, &plan, pass.mode);
            problems.extend(problem.map(|problem| (side, problem)));
            let Some(source) = plan.change else { continue };
            // A gateway that has yet to answer may need the very value that would be replaced.
            let since = earlier.get(&(side, source)).copied().unwrap_or(now);
            self.waiting.insert((side, source), since);
            if plan.is_final || now >= since + GRACE {
                sources.insert(side, source);
            } else {
                pass.again_at(since + GRACE);
            }
        }
        if pass.mode == Mode::Manage && !sources.is_empty() {
            let correction = Correction {
                version: own.version.clone(),
                sources,
            };
            let is_old = asked.is_some_and(|(old, _)| old == correction);
            if is_old || pass.may_repair(&format!("InternalNode {}", objects.node), PATIENCE) {
                self.asked = Some((correction, own.sources.clone()));
            }
        }
        Ok(problems)
    }
}

/// Tells of a write once it has been read back.
fn announce(
    asked: &Correction,
    before: &BTreeMap<Side, Ipv4Addr>,
    own: &InternalNode,
    pass: &mut Pass<'_>,
) {
    for (side, source) in &asked.sources {
        if own.sources.get(side) == Some(source) {
            let was = or_none(before.get(side));
            let message = format!("status.nodeIP.{side} was {was}, and is now the proven {source}");
            pass.event(Event::normal("LiqoSourceCorrected", message));
        }
    }
}

fn needs(
    objects: &Objects,
    paths: &[Path],
    routes: &mut RouteSocket,
) -> netlink::Result<BTreeMap<Side, Vec<(String, Need)>>> {
    let mut needs = BTreeMap::<_, Vec<_>>::new();
    for peering in &objects.peerings {
        let Some(gateway) = &peering.gateway else {
            continue;
        };
        let last =
            path_to(peering, paths).and_then(|path| Some((path.way.as_ref()?.source, path.ready)));
        // The path's last pass may predate a change of route.
        let chosen = routes
            .lookup(gateway.address.into())?
            .and_then(|lookup| lookup.source);
        let need = match last.filter(|(source, _)| chosen == Some(*source)) {
            Some((IpAddr::V4(source), true)) => Need::Proven(source),
            Some((IpAddr::V4(source), false)) => Need::Routed(source),
            _ => Need::Unknown,
        };
        let side = gateway.side(&objects.node);
        needs
            .entry(side)
            .or_default()
            .push((gateway.to_string(), need));
    }
    Ok(needs)
}

fn judge(
    node: &str,
    side: Side,
    current: Option<Ipv4Addr>,
    plan: &Plan<'_>,
    mode: Mode,
) -> Option<Problem> {
    let (object, current) = (
        format!("InternalNode {node}, nodeIP.{side}"),
        or_none(current),
    );
    if plan.needed.len() > 1 {
        let needed = plan.needed.iter();
        let needed =
            needed.map(|(source, gateways)| format!("{source} for {}", gateways.join(", ")));
        return Some(SOURCE_CONFLICT.at(
            object,
            format!(
                "it holds one address, {current}, but this node's source is {}",
                Vec::from_iter(needed).join(" and ")
            ),
            "run these gateways on nodes that this node reaches in the same way, or have the \
             primary CNI encapsulate between all nodes",
        ));
    }
    let source = plan.change?;
    let remedy = match mode {
        Mode::Manage => "berth is correcting it; if this lasts, see the other findings".to_owned(),
        _ => format!(
            "let berth manage this node, or: kubectl patch internalnode {node} --subresource=status \
             --type=merge -p '{{\"status\":{{\"nodeIP\":{{\"{side}\":\"{source}\"}}}}}}'"
        ),
    };
    let evidence =
        format!("gateways expect this node at {current}, but its proven source is {source}");
    Some(SOURCE_WRONG.at(object, evidence, remedy))
}
