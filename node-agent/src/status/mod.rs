//! What the agent knows about the node. Every output renders [`Status`].

mod text;
mod timeline;

use std::net::IpAddr;
use std::path::PathBuf;

use berth_conflist::chain::Active;
use berth_conflist::entry::{Gate, PrimaryName};
use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::primary::Way;
use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

use crate::config::{self, Mode, Probe};
use crate::reconcile::fabric::Member;
use crate::reconcile::liqo::{self, Correction};
pub use timeline::{Event, Timeline};

/// The code of the finding that the agent observes only because it has not read its Node yet.
pub const MODE_UNKNOWN: &str = "mode-unknown";
/// The code of the finding that the Node may still carry an earlier report.
pub const REPORT_STALE: &str = "report-stale";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// The gate would pass pods, and the chain holds berth.
    pub ready: bool,
    /// Why the node is not ready.
    pub reasons: Vec<String>,
    /// Something is wrong that holds no pod back; `findings` says what.
    pub degraded: bool,
    pub mode: Mode,
    /// In remove mode: nothing of berth's is left.
    pub removed: bool,
    pub version: String,
    pub boot_id: String,
    #[serde(flatten)]
    pub facts: Facts,
    /// The most severe first.
    pub findings: Vec<Finding>,
    pub timeline: Vec<Event>,
}

/// What the reconcilers have observed. Each field has one writer, and any may read it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Facts {
    pub primary: Primary,
    pub paths: Vec<Path>,
    pub chain: Chain,
    pub pods: Pods,
    pub ports: Vec<Port>,
    pub fabrics: Vec<Fabric>,
    /// What the fabrics' gateways need to know of this node.
    #[serde(skip)]
    pub member: Option<Member>,
    pub liqo: Liqo,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Primary {
    /// `None` for a primary that berth does not know, and while there is none.
    pub name: Option<PrimaryName>,
    /// Every signal of the gate is in.
    pub ready: bool,
    pub waiting_for: Option<String>,
    /// The gate would let a pod start now.
    pub passes_pods: bool,
    /// The outage has outlasted `holdSeconds`, so pods pass although the primary is not ready.
    pub hold_expired: bool,
    /// The links to put in `waitFor`; `None` until the primary has been seen at work.
    pub tunnels: Option<Vec<String>>,
}

/// The way to one address of a target.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Path {
    pub target: String,
    /// `None` while no pod matches the target.
    pub destination: Option<IpAddr>,
    pub ready: bool,
    /// The last proven source, kept while the path is broken.
    pub source: Option<IpAddr>,
    /// The link by which `source` was proven.
    pub device: Option<String>,
    pub probe: Probe,
    /// Why the path is not ready.
    pub reason: Option<String>,
    /// The primary's route and its source as they are now, whether or not a probe is answered.
    #[serde(skip)]
    pub way: Option<Way>,
}

/// This node's end of a fabric.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Fabric {
    pub name: String,
    /// Probes cross the tunnel and come back.
    pub ready: bool,
    pub cidrs: Vec<IpNetwork>,
    /// The pod, as `namespace/name`.
    pub gateway: Option<String>,
    /// The addresses between which the tunnel runs.
    pub source: Option<IpAddr>,
    pub remote: Option<IpAddr>,
    pub device: Option<String>,
    pub mtu: Option<u32>,
    /// Why the fabric is not ready.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Chain {
    /// The primary's config file; `None` while no primary is configured.
    pub source: Option<PathBuf>,
    /// The primary that `source` names, if berth knows it.
    pub primary: Option<PrimaryName>,
    /// The file that the runtime loads.
    pub file: Option<PathBuf>,
    /// New pods get berth: the runtime's chain names it, and its binary is in place.
    pub holds_berth: bool,
    /// The gate settings of berth's entry, where the chain has one.
    #[serde(skip)]
    pub gate: Option<Gate>,
    /// The chain that the next pod would get.
    #[serde(skip)]
    pub active: Option<Active>,
    /// In observe mode: what manage mode would change in the config folder.
    pub diff: Option<String>,
}

impl Chain {
    pub fn subnet_file(&self) -> Option<&std::path::Path> {
        self.active.as_ref()?.subnet_file()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pods {
    /// Sandboxes that berth holds a record of.
    pub attached: usize,
}

/// A hostPort and the pod that it reaches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    pub protocol: String,
    /// `None` for every local address.
    #[serde(rename = "hostIP")]
    pub host_ip: Option<IpAddr>,
    pub host_port: u16,
    /// `namespace/name`, or the container id.
    pub pod: String,
    #[serde(rename = "podIP")]
    pub pod_ip: IpAddr,
    pub container_port: u16,
    /// The kernel holds the mapping.
    pub ready: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Liqo {
    pub tunnels: Vec<LiqoTunnel>,
    /// What is to be written to the InternalNode now. Only manage mode sets it.
    #[serde(skip)]
    pub correction: Option<Correction>,
}

/// This node's tunnel to one of Liqo's gateways.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LiqoTunnel {
    /// The InternalFabric, as `namespace/name`.
    pub fabric: String,
    pub link: String,
    /// The gateway's address inside the tunnel.
    pub address: IpAddr,
    /// A probe crosses the tunnel and comes back.
    pub ready: bool,
}

impl Status {
    /// Judges the node. The boot id and the timeline are left for the caller.
    pub fn judge(mode: Mode, facts: Facts, mut findings: Vec<Finding>) -> Self {
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
        let faulty = findings
            .iter()
            .any(|finding| finding.severity > Severity::Info);
        let reasons = facts.reasons(mode);
        Self {
            ready: reasons.is_empty(),
            reasons,
            degraded: faulty,
            mode,
            removed: mode == Mode::Remove && !faulty && !facts.chain.holds_berth,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            facts,
            findings,
            ..Self::default()
        }
    }

    /// False for the status that stands in until the first pass ends.
    pub fn is_judged(&self) -> bool {
        !self.version.is_empty()
    }

    /// Settled, with nothing wrong and every path and tunnel proven.
    pub fn is_good(&self) -> bool {
        self.is_settled()
            && !self.degraded
            && self.facts.paths.iter().all(|path| path.ready)
            && self.facts.fabrics.iter().all(|fabric| fabric.ready)
            && self.facts.liqo.tunnels.iter().all(|tunnel| tunnel.ready)
    }

    /// Whether the agent has done what its mode asks, so that a rollout may go on.
    ///
    /// As the pod's readiness, this is also how kubelet vouches for the report on the Node.
    pub fn is_settled(&self) -> bool {
        let done = match self.mode {
            Mode::Manage => self.ready,
            Mode::Observe => self.facts.primary.ready && self.finding(MODE_UNKNOWN).is_none(),
            Mode::Remove => self.removed,
        };
        done && self.finding(REPORT_STALE).is_none()
    }

    pub fn finding(&self, code: &str) -> Option<&Finding> {
        self.findings.iter().find(|finding| finding.code == code)
    }

    /// A managed node with nothing wrong.
    #[cfg(test)]
    pub(crate) fn ready_in(boot: &str) -> Self {
        let mut status = Self {
            ready: true,
            boot_id: boot.to_owned(),
            ..Self::default()
        };
        status.facts.primary.ready = true;
        status
    }
}

impl Facts {
    fn reasons(&self, mode: Mode) -> Vec<String> {
        let Self { primary, chain, .. } = self;
        if mode == Mode::Remove {
            return vec!["the agent is in remove mode".to_owned()];
        }
        if chain.source.is_none() {
            return vec!["no primary CNI is configured yet".to_owned()];
        }
        let mut reasons = Vec::new();
        if !primary.passes_pods {
            let awaited = primary.waiting_for.as_deref().unwrap_or("the primary CNI");
            reasons.push(format!("waiting for {awaited}"));
        }
        if !chain.holds_berth {
            reasons.push(match mode {
                Mode::Observe => "the CNI chain does not hold berth (observe mode)".to_owned(),
                _ => "the CNI chain does not hold berth".to_owned(),
            });
        }
        reasons
    }

    /// The part whose change concerns reconcilers other than its writer.
    pub fn shared(&self) -> impl PartialEq + use<> {
        let tunnels = self.primary.tunnels.clone();
        let prefixes = [config::Fabric::TARGET_PREFIX, liqo::objects::TARGET_PREFIX];
        let to_gateways = self.paths.iter().filter(|path| {
            prefixes
                .iter()
                .any(|prefix| path.target.starts_with(prefix))
        });
        let to_gateways: Vec<_> = to_gateways.cloned().collect();
        (
            self.chain.clone(),
            tunnels,
            to_gateways,
            self.pods.attached == 0,
        )
    }
}
