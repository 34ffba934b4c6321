//! Fabrics: each carries the traffic for some remote networks to a gateway pod, in VXLAN.
//!
//! A node builds its own end, and the end inside each gateway pod that it hosts.

mod end;
mod forward;
mod gaps;
mod gateway_end;
mod gateways;
mod health;
mod ids;
mod input;
mod intent;
mod monitors;
mod node_end;
mod ranges;
mod tunnel;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_dataplane::STATE_DIR;
use berth_dataplane::attachment::{self, Record};
use berth_dataplane::finding::Finding;
use berth_dataplane::netlink::RouteSocket;
use berth_dataplane::store::Store;
use ipnetwork::IpNetwork;
use nix::poll::PollFd;
use serde::{Deserialize, Serialize};

use self::end::Keeper;
use self::forward::Forward;
use self::gateways::{Duty, Gateways};
use self::health::{Health, Obstacle};
pub use self::ids::Ids;
pub use self::input::{Gateway, Input, Member, Peer, Range};
use self::intent::Intent;
use self::monitors::Monitors;
use self::ranges::Taken;
use super::{Cause, Pass, Reconciler};
use crate::config::{Fabric, Mode};
use crate::state::StateFile;

pub(super) struct Fabrics {
    file: StateFile,
    /// `None` while no fabric is configured and nothing is left of one.
    active: Option<Active>,
    /// The mode in which the node was found to hold nothing.
    clean_in: Option<Mode>,
}

/// What was last decided, kept so that an agent that restarts changes nothing before it knows better.
#[derive(Default, Serialize, Deserialize)]
struct Decided {
    fabrics: BTreeMap<String, Intent>,
    prefixes: Vec<IpNetwork>,
}

struct Active {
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

impl Fabrics {
    pub fn new() -> Self {
        Self {
            file: StateFile::new("fabrics.json"),
            active: None,
            clean_in: None,
        }
    }

    /// The file goes last, and the node's own end tells the same should the file be lost.
    /// A saved ruleset brings the FORWARD rules back after a reboot has taken both.
    fn has_leftovers(&self, mode: Mode) -> Result<bool> {
        Ok(self.file.path().exists()
            || (mode == Mode::Remove && forward::may_be_left())
            || !node_end::wanted("", &BTreeMap::new(), &[]).holds()?)
    }
}

impl Reconciler for Fabrics {
    fn name(&self) -> &'static str {
        "fabric"
    }

    fn causes(&self) -> &'static [Cause] {
        match self.active {
            Some(_) => &[Cause::Cluster, Cause::Facts],
            None => &[],
        }
    }

    fn folders(&self) -> Vec<PathBuf> {
        Vec::from_iter(
            self.active
                .as_ref()
                .map(|_| Store::at(STATE_DIR).records_folder()),
        )
    }

    fn descriptors(&self) -> Vec<PollFd<'_>> {
        let Some(active) = &self.active else {
            return Vec::new();
        };
        let own = active.monitors.descriptors().into_iter();
        own.chain(active.gateways.descriptors())
            .chain(active.health.descriptors())
            .collect()
    }

    fn drain(&mut self) -> bool {
        self.active.as_mut().is_some_and(|active| {
            let firewall = active.monitors.drain(forward::matters);
            active.forward.touched |= firewall;
            active.monitors.touched |= active.gateways.drain();
            active.health.drain() || firewall || active.monitors.touched
        })
    }

    fn reconcile(&mut self, pass: &mut Pass<'_>) -> Result<()> {
        let fabrics = match pass.mode {
            Mode::Remove => &[],
            _ => pass.config.fabrics.as_slice(),
        };
        if fabrics.is_empty() && self.active.is_none() {
            if self.clean_in == Some(pass.mode) {
                return Ok(());
            }
            if !self.has_leftovers(pass.mode)? {
                self.clean_in = Some(pass.mode);
                return Ok(());
            }
        }
        self.clean_in = None;
        let active = match &mut self.active {
            Some(active) => active,
            none => none.insert(Active::new(self.file.read().unwrap_or_default())?),
        };
        let outcome = active.pass(fabrics, &self.file, pass);
        if fabrics.is_empty() && outcome.is_ok() && pass.report.findings.is_empty() {
            if pass.mode != Mode::Observe {
                self.file
                    .remove()
                    .context("cannot remove the fabrics' file")?;
            }
            (self.active, self.clean_in) = (None, Some(pass.mode));
        }
        outcome
    }
}

impl Active {
    fn new(decided: Decided) -> Result<Self> {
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

    fn pass(&mut self, fabrics: &[Fabric], file: &StateFile, pass: &mut Pass<'_>) -> Result<()> {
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
        if pass.mode != Mode::Observe {
            file.write(&self.decided)
                .context("cannot write the fabrics' file")?;
        }
        let own = self.keep_own(input, socket, pass);
        let hosted = self.keep_hosted(input, &records, socket, pass);
        // An observer publishes what is built, which is what was last written.
        pass.facts.member = match pass.mode {
            Mode::Observe => file.read().as_ref().and_then(Decided::member),
            _ => self.decided.member(),
        };
        own.and(hosted)
    }

    fn decide(
        &mut self,
        fabrics: &[Fabric],
        input: &Input,
        records: &[Record],
        socket: &mut RouteSocket,
        pass: &Pass<'_>,
    ) -> Result<()> {
        let taken = Taken::observe(input, socket)?;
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
            let prefixes =
                ranges::pod_prefixes(pass.facts.chain.primary, pod_cidrs, records, socket)?;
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

impl Decided {
    fn member(&self) -> Option<Member> {
        let ends = (self.fabrics.iter()).filter_map(|(name, intent)| {
            Some((name.clone(), intent.end.as_ref()?.endpoint.clone()))
        });
        Member::new(self.prefixes.clone(), ends.collect())
    }
}

/// Takes the configured networks if they are free. Otherwise the fabric stays as it was.
fn vet(
    fabric: &Fabric,
    earlier: Option<&Intent>,
    input: &Input,
    taken: &Taken,
    pass: &Pass<'_>,
) -> (Option<Intent>, Option<Obstacle>) {
    if input.node.is_empty() {
        let remedy = "run the agent with --node-name, or take the fabric out of the config";
        let obstacle = Obstacle::new("fabric-refused", "fabrics need Kubernetes", remedy);
        return (earlier.cloned(), Some(obstacle));
    }
    if let Some(clash) = taken.clash(&fabric.cidrs) {
        let remedy = "take that network out of the fabric's cidrs, or have the gateway translate it to a free one";
        let obstacle = Obstacle::new("fabric-refused", clash, remedy);
        return (
            earlier.filter(|earlier| earlier.vetted).cloned(),
            Some(obstacle),
        );
    }
    let same = earlier.filter(|earlier| earlier.cidrs == fabric.cidrs);
    if input.ranges.is_none() && same.is_none() {
        let reason = "its networks have not been checked against the cluster's yet".to_owned();
        return (
            earlier.cloned(),
            Some(Obstacle {
                reason,
                finding: None,
            }),
        );
    }
    let intent = Intent {
        cidrs: fabric.cidrs.clone(),
        vetted: pass.facts.primary.ready || same.is_some_and(|same| same.vetted),
        ..earlier.cloned().unwrap_or_default()
    };
    (Some(intent), None)
}
