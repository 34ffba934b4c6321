//! One pass over the fabrics: decide, keep the ends, probe.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use berth_dataplane::STATE_DIR;
use berth_dataplane::attachment::{self, Record};
use berth_dataplane::finding::Finding;
use berth_dataplane::netlink::RouteSocket;
use nix::poll::PollFd;

use super::decided::{Decided, vet};
use super::end::Keeper;
use super::forward::Forward;
use super::gateways::{Duty, Gateways};
use super::health::{Health, Obstacle};
use super::input::Input;
use super::monitors::Monitors;
use super::ranges::Taken;
use super::{forward, node_end, ranges};
use crate::config::{Fabric, Mode};
use crate::reconcile::{Cause, Pass};
use crate::state::StateFile;

pub struct Active {
    decided: Decided,
    obstacles: BTreeMap<String, Obstacle>,
    monitors: Monitors,
    keeper: Keeper,
    gateways: Gateways,
    forward: Forward,
    health: Health,
    /// From the last look at the kernel, for the passes that only probe.
    findings: Vec<Finding>,
}

impl Active {
    pub fn new(decided: Decided) -> Result<Self> {
        Ok(Self {
            decided,
            obstacles: BTreeMap::new(),
            monitors: Monitors::open(node_end::TABLE)?,
            keeper: Keeper::default(),
            gateways: Gateways::default(),
            forward: Forward::default(),
            health: Health::default(),
            findings: Vec::new(),
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        let own = self.monitors.descriptors().into_iter();
        own.chain(self.gateways.descriptors())
            .chain(self.health.descriptors())
    }

    /// Empties the monitors, and says whether a pass is needed.
    pub fn drain(&mut self) -> bool {
        let firewall = self.monitors.drain(forward::matters);
        self.forward.touched |= firewall;
        self.monitors.touched |= self.gateways.drain();
        self.health.drain() || firewall || self.monitors.touched
    }

    pub fn pass(
        &mut self,
        fabrics: &[Fabric],
        file: &StateFile,
        pass: &mut Pass<'_>,
    ) -> Result<()> {
        let only_probes = pass
            .causes
            .iter()
            .all(|cause| matches!(cause, Cause::Monitor | Cause::Timer));
        let mut outcome = Ok(());
        if std::mem::take(&mut self.monitors.touched) || !only_probes || fabrics.is_empty() {
            outcome = self.look(fabrics, file, pass);
            self.monitors.touched = self.keeper.postponed || self.gateways.drain();
            self.findings.clone_from(&pass.report.findings);
        } else {
            pass.report.findings.clone_from(&self.findings);
        }
        let intents = &self.decided.fabrics;
        self.health
            .judge(fabrics, intents, &self.obstacles, &self.keeper.links, pass);
        if fabrics.is_empty() {
            for left in forward::converge(&Decided::default(), pass.mode) {
                pass.finding(left);
            }
        } else {
            self.forward.keep(&self.decided, pass);
        }
        outcome
    }

    /// Decides afresh, and makes the kernel so.
    fn look(&mut self, fabrics: &[Fabric], file: &StateFile, pass: &mut Pass<'_>) -> Result<()> {
        let (no_cluster, cluster) = (Input::default(), pass.cluster);
        let input = cluster.fabric.as_ref().unwrap_or(&no_cluster);
        if pass.causes.contains(&Cause::Config) {
            self.gateways.swept = false;
        }
        self.forward.touched |= [Cause::Config, Cause::Resync]
            .iter()
            .any(|cause| pass.causes.contains(cause));
        // Before anything can fail: a node that leaves its annotation out is dropped by the gateways.
        pass.facts.member = self.decided.member();

        let mut node = attachment::Node::open(Path::new(STATE_DIR))?;
        let records = node.records();
        let socket = &mut node.kernel.routes;
        self.decide(fabrics, input, &records, socket, pass)?;
        // A full `/run` must not leave a fabric's networks to the default route.
        let stored = match pass.mode {
            Mode::Observe => Ok(()),
            _ => (file.write(&self.decided)).context("cannot write the fabrics' file"),
        };
        let own = self.keep_own(input, socket, pass);
        let hosted = self.keep_hosted(input, &records, socket, pass);
        // An observer publishes what is built, which is what was last written.
        pass.facts.member = match pass.mode {
            Mode::Observe => file.read().as_ref().and_then(Decided::member),
            _ => self.decided.member(),
        };
        own.and(hosted).and(stored)
    }

    fn decide(
        &mut self,
        fabrics: &[Fabric],
        input: &Input,
        records: &[Record],
        socket: &mut RouteSocket,
        pass: &Pass<'_>,
    ) -> Result<()> {
        let taken = Taken::observe(input, &pass.facts.chain, socket)?;
        let (mut intents, mut obstacles) = (BTreeMap::new(), BTreeMap::new());
        for fabric in fabrics {
            let earlier = self.decided.fabrics.get(&fabric.name);
            let (mut intent, mut obstacle) = vet(fabric, earlier, input, &taken, pass);
            if let Some(intent) = &mut intent {
                let remedy = "check the gateway pod, and the path to it; its networks are unreachable meanwhile";
                let down = intent.follow(fabric, input, &pass.facts.paths, socket)?;
                obstacle =
                    obstacle.or(down.map(|reason| Obstacle::new("fabric-down", reason, remedy)));
            }
            intents.extend(intent.map(|intent| (fabric.name.clone(), intent)));
            obstacles.extend(obstacle.map(|obstacle| (fabric.name.clone(), obstacle)));
        }
        if let (Some(pod_cidrs), Some(_)) = (&input.pod_cidrs, &pass.facts.chain.source) {
            let prefixes = ranges::pod_prefixes(&pass.facts.chain, pod_cidrs, records, socket)?;
            self.forward.touched |= prefixes != self.decided.prefixes;
            self.decided.prefixes = prefixes;
        }
        self.forward.touched |= intents != self.decided.fabrics;
        (self.decided.fabrics, self.obstacles) = (intents, obstacles);
        Ok(())
    }

    fn keep_own(
        &mut self,
        input: &Input,
        socket: &mut RouteSocket,
        pass: &mut Pass<'_>,
    ) -> Result<()> {
        let intents = &self.decided.fabrics;
        if input.node.is_empty() && !intents.is_empty() {
            // A command that runs without Kubernetes leaves the agent's work alone.
            return Ok(());
        }
        let end = node_end::wanted(&input.node, intents, &self.decided.prefixes);
        let kept = self
            .keeper
            .keep(&end, "this node's end of the fabrics", pass);
        self.monitors.tunnels = self.keeper.links.iter().map(|link| link.index).collect();
        self.monitors.carriers.clear();
        for end in intents.values().filter_map(|intent| intent.end.as_ref()) {
            self.monitors
                .carriers
                .extend(socket.link_by_name(&end.device)?.map(|link| link.index));
        }
        if self
            .keeper
            .rewritten
            .iter()
            .any(|chain| chain == node_end::SNAT_CHAIN)
        {
            node_end::forget_udp_flows(intents)?;
        }
        kept.map(drop)
    }

    fn keep_hosted(
        &mut self,
        input: &Input,
        records: &[Record],
        socket: &mut RouteSocket,
        pass: &mut Pass<'_>,
    ) -> Result<()> {
        let (intents, mut fabrics) = (&self.decided.fabrics, Vec::new());
        for (name, intent) in intents {
            let hosted = intent
                .gateway
                .as_ref()
                .filter(|gateway| gateway.node == input.node);
            fabrics.extend(hosted.map(|gateway| (name.as_str(), intent, gateway)));
        }
        let is_told = input.peers.is_some()
            && fabrics
                .iter()
                .all(|(name, ..)| input.gateways.contains_key(*name));
        if (!fabrics.is_empty() && !is_told) || (input.node.is_empty() && !intents.is_empty()) {
            self.gateways.let_go();
            return Ok(());
        }
        let peers = input.peers.as_deref().unwrap_or_default();
        self.gateways.keep(
            &Duty {
                fabrics,
                peers,
                records,
            },
            socket,
            pass,
        )
    }
}
