//! Liqo keeps its tunnels. This corrects the source that they are built from, compares their ends
//! with Liqo's objects, and probes through them. It changes nothing in the kernel.

mod correct;
mod ends;
mod gateway;
pub mod objects;
mod report;
mod source;
mod tunnel;

use std::time::Instant;

use berth_dataplane::netlink::RouteSocket;
use nix::poll::PollFd;

pub use self::correct::Correction;
use self::correct::Corrector;
use self::objects::{Objects, Peering};
use self::report::{Lasting, Problem, UNSEEN};
use self::tunnel::Tunnel;
use super::{Cause, Pass, Reconciler};
use crate::config::Mode;
use crate::status::{self, Path};

/// Holds nothing while Liqo is off.
#[derive(Default)]
pub struct Liqo(Option<Active>);

struct Active {
    routes: RouteSocket,
    corrector: Corrector,
    tunnels: Vec<Tunnel>,
    /// What the last look into this node's gateways found.
    in_gateways: Vec<Problem>,
    lasting: Lasting,
}

impl Reconciler for Liqo {
    fn name(&self) -> &'static str {
        "liqo"
    }

    fn causes(&self) -> &'static [Cause] {
        match self.0 {
            Some(_) => &[Cause::Network, Cause::Cluster, Cause::Facts],
            None => &[],
        }
    }

    fn descriptors(&self) -> Vec<PollFd<'_>> {
        let tunnels = self.0.iter().flat_map(|active| &active.tunnels);
        tunnels.flat_map(Tunnel::descriptors).collect()
    }

    fn drain(&mut self) -> bool {
        let mut answered = false;
        for tunnel in self.0.iter_mut().flat_map(|active| &mut active.tunnels) {
            answered |= tunnel.collect();
        }
        answered
    }

    fn reconcile(&mut self, pass: &mut Pass<'_>) -> anyhow::Result<()> {
        // A pass that fails leaves no tunnel ready and no write standing.
        pass.facts.liqo = status::Liqo::default();
        if !pass.config.liqo.enabled || pass.mode == Mode::Remove {
            self.0 = None;
            return Ok(());
        }
        let active = match &mut self.0 {
            Some(active) => active,
            dormant => dormant.insert(Active::new()?),
        };
        let problems = match &pass.cluster.liqo {
            Some(objects) => active.examine(objects, pass)?,
            None => Vec::from_iter(pass.cluster.findings.is_empty().then(unread)),
        };
        active.lasting.tell(problems, Instant::now(), pass);
        Ok(())
    }
}

impl Active {
    fn new() -> anyhow::Result<Self> {
        Ok(Self {
            routes: RouteSocket::open()?,
            corrector: Corrector::default(),
            tunnels: Vec::new(),
            in_gateways: Vec::new(),
            lasting: Lasting::default(),
        })
    }

    fn examine(&mut self, objects: &Objects, pass: &mut Pass<'_>) -> anyhow::Result<Vec<Problem>> {
        let sources = self.corrector.review(objects, &mut self.routes, pass)?;
        let ends = ends::observe(&mut self.routes)?;
        let (mut earlier, mut problems) = (std::mem::take(&mut self.tunnels), Vec::new());
        for peering in &objects.peerings {
            let kept = earlier
                .extract_if(.., |tunnel| tunnel.serves(peering))
                .next();
            let mut tunnel = kept.unwrap_or_else(|| Tunnel::new(peering));
            let mut faults = tunnel::compare(objects, peering, &ends);
            let side = peering
                .gateway
                .as_ref()
                .map(|gateway| gateway.side(&objects.node));
            let source = sources.iter().find(|(each, _)| Some(*each) == side);
            let suspect = faults.first().or(source.map(|(_, problem)| problem));
            let cut_off = tunnel.probe(&objects.node, peering, suspect, &mut self.routes, pass)?;
            problems.extend(cut_off);
            problems.append(&mut faults);
            self.tunnels.push(tunnel);
        }
        // Neither the node's own network events nor a probe's answer say anything of a pod's inside.
        let is_idle = |cause: &Cause| matches!(cause, Cause::Network | Cause::Monitor);
        if !pass.causes.iter().all(is_idle) || !self.in_gateways.is_empty() {
            self.in_gateways = gateway::inspect(objects, &mut self.routes)?;
        }
        problems.extend(self.in_gateways.iter().cloned());
        problems.extend(sources.into_iter().map(|(_, problem)| problem));
        pass.facts.liqo = status::Liqo {
            tunnels: self
                .tunnels
                .iter()
                .map(|tunnel| tunnel.status.clone())
                .collect(),
            correction: self.corrector.asked(),
        };
        Ok(problems)
    }
}

fn path_to<'a>(peering: &Peering, paths: &'a [Path]) -> Option<&'a Path> {
    let (target, address) = (peering.target(), peering.gateway.as_ref()?.address);
    (paths.iter()).find(|path| path.target == target && path.destination == Some(address.into()))
}

fn unread() -> Problem {
    UNSEEN.at(
        "Liqo",
        "its objects have not been read, so no tunnel is checked",
        "liqo.enabled needs Kubernetes: run the agent with --node-name and credentials",
    )
}
