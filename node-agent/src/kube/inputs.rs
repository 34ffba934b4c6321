//! The agent's own Node and its targets' pods, as the loop's plain inputs.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;

use berth_dataplane::finding::{Finding, Severity};
use futures_util::future::{join_all, pending};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::watcher;
use kube::{Api, Client};
use tokio::sync::watch;

use super::client::Failure;
use super::fabric;
use super::marks::{MODE_LABEL, Marks};
use super::memory::{Label, Memory};
use super::watch::follow;
use crate::config::{Config, Destination, Mode, PodSelector, Probe};
use crate::reconcile::liqo::objects::Objects;
use crate::reconcile::{Cluster, PodTarget};
use crate::runner::{Channels, ClusterInput};
use crate::status::{MODE_UNKNOWN, REPORT_STALE};

/// The most pods of one target that a node probes.
const MAX_PODS: usize = 8;

/// What the tasks have learned.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Known {
    pub(super) memory: Memory,
    /// `None` until the Node has been read, and while it does not exist.
    pub marks: Option<Marks>,
    pub(super) liqo: Option<Arc<Objects>>,
    pub(super) fabric: fabric::Heard,
    failures: BTreeMap<Request, Failure>,
}

/// Something that the agent asks of the API server.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Request {
    ReadNode,
    WriteNode,
    Target(String),
    /// Named as a finding's object.
    Fabric(String),
    /// What every node asks about Liqo, by kind.
    Liqo(&'static str),
    /// What a gateway's node asks: one namespace's tunnels, or every InternalNode.
    LiqoMembers(Option<String>),
}

impl Known {
    pub fn recall() -> Self {
        Self {
            memory: Memory::load(),
            ..Self::default()
        }
    }

    pub fn has_label(&self) -> bool {
        self.memory.label != Label::Unknown
    }

    /// Records how a request went, and says whether that is news.
    pub fn note(&mut self, request: Request, failure: Option<Failure>) -> bool {
        let earlier = match failure.clone() {
            Some(failure) => self.failures.insert(request, failure),
            None => self.failures.remove(&request),
        };
        earlier != failure
    }

    /// Drops the failures of requests that are no longer made.
    pub fn forget(&mut self, ended: impl Fn(&Request) -> bool) {
        self.failures.retain(|request, _| !ended(request));
    }

    /// The mode that overrides the config's. A label that is unknown or misspelt permits no change.
    pub fn mode(&self) -> Option<Mode> {
        match &self.memory.label {
            Label::Unknown => Some(Mode::Observe),
            Label::Absent => None,
            Label::Set(value) => Some(value.parse().unwrap_or(Mode::Observe)),
        }
    }

    fn cluster(&self, node: &str, config: &Config) -> Cluster {
        let target = |wanted: Wanted| PodTarget {
            addresses: self
                .memory
                .addresses
                .get(&wanted.name)
                .cloned()
                .unwrap_or_default(),
            name: wanted.name,
            probe: wanted.probe,
        };
        let mut targets: Vec<PodTarget> = wanted(config).into_iter().map(target).collect();
        // Nobody asked for the default target, so a cluster without DNS pods is not at fault.
        targets.retain(|target| config.targets.is_some() || !target.addresses.is_empty());
        let (fabric, gateways) = self.fabric_input(node, config);
        targets.extend(gateways);
        targets.extend(
            self.liqo
                .iter()
                .flat_map(|liqo| liqo.targets(config.liqo.probe)),
        );
        let mut findings = Vec::from_iter(self.label_finding(node));
        findings.extend(self.stale_finding(node));
        // In remove mode a finding means that something is left.
        if self.mode().unwrap_or(config.mode) != Mode::Remove {
            findings.extend(self.api_findings());
        }
        Cluster {
            mode: self.mode(),
            targets,
            fabric: Some(fabric),
            liqo: self.liqo.clone(),
            findings,
        }
    }

    fn label_finding(&self, node: &str) -> Option<Finding> {
        let (code, evidence, remedy) = match &self.memory.label {
            Label::Absent => return None,
            Label::Unknown => (
                MODE_UNKNOWN,
                format!("its {MODE_LABEL} label has not been read yet, so the agent only observes"),
                "make the API server reachable from this node".to_owned(),
            ),
            Label::Set(value) => (
                "mode-label-invalid",
                format!(
                    "{MODE_LABEL}: {}, so the agent only observes",
                    value.parse::<Mode>().err()?
                ),
                format!("kubectl label node {node} {MODE_LABEL}-"),
            ),
        };
        Some(Finding::new(
            code,
            Severity::Warning,
            format!("node {node}"),
            evidence,
            remedy,
        ))
    }

    /// Only a note, so that it changes neither the report nor what counts as removed.
    fn stale_finding(&self, node: &str) -> Option<Finding> {
        // Nothing is written to a Node that has not been read.
        let unread = self.marks.is_none() && self.failures.contains_key(&Request::ReadNode);
        (unread || self.failures.contains_key(&Request::WriteNode)).then(|| {
            Finding::new(
                REPORT_STALE,
                Severity::Info,
                format!("node {node}"),
                "the agent cannot update its report on the Node",
                "see the agent's log for the API server's answer",
            )
        })
    }

    /// An outage is one finding, however many requests it fails.
    fn api_findings(&self) -> Vec<Finding> {
        let outage = self
            .failures
            .values()
            .find(|failure| failure.code().is_none_or(|code| code >= 500));
        if let Some(outage) = outage {
            let remedy = "if the kubernetes Service does not work on this node, set the chart's apiServer.host";
            return vec![Finding::new(
                "api-unreachable",
                Severity::Warning,
                "Kubernetes",
                outage.to_string(),
                remedy,
            )];
        }
        let refusal = |(request, failure): (&Request, &Failure)| {
            let (object, remedy) = match request {
                Request::Target(name) => (
                    format!("target {name}"),
                    "correct its selector, or let the agent list pods in its namespace",
                ),
                Request::Fabric(object) => (
                    object.clone(),
                    "check the gateway's selector, and the agent's roles against the chart's",
                ),
                Request::Liqo(_) | Request::LiqoMembers(_) => (
                    "Liqo".to_owned(),
                    "liqo.enabled needs Liqo 1.0 or later, and the role that the chart gives the agent",
                ),
                _ => (
                    "Kubernetes".to_owned(),
                    "check --node-name, and the agent's role and admission policy against the chart's",
                ),
            };
            Finding::new(
                "api-refused",
                Severity::Warning,
                object,
                failure.to_string(),
                remedy,
            )
        };
        let mut refusals: Vec<Finding> = self.failures.iter().map(refusal).collect();
        refusals.dedup();
        refusals
    }
}

/// A target that names pods.
#[derive(PartialEq)]
struct Wanted {
    name: String,
    probe: Probe,
    pods: PodSelector,
}

fn wanted(config: &Config) -> Vec<Wanted> {
    let Some(targets) = &config.targets else {
        return vec![Wanted {
            name: "dns".to_owned(),
            probe: Probe::Tcp(53),
            pods: PodSelector {
                namespace: "kube-system".to_owned(),
                selector: "k8s-app=kube-dns".to_owned(),
            },
        }];
    };
    let pods = targets
        .iter()
        .filter_map(|target| match &target.destination {
            Destination::Address(_) => None,
            Destination::Pods(pods) => Some(Wanted {
                name: target.name.clone(),
                probe: target.probe,
                pods: pods.clone(),
            }),
        });
    pods.collect()
}

/// The watches, and the way from them to the loop.
#[derive(Clone)]
pub struct Feed {
    client: Client,
    node: String,
    config: watch::Receiver<Arc<Config>>,
    input: ClusterInput,
    known: watch::Sender<Known>,
}

impl Feed {
    pub fn new(
        client: Client,
        node: &str,
        channels: &Channels,
        known: watch::Sender<Known>,
    ) -> Self {
        Self {
            client,
            node: node.to_owned(),
            config: channels.config.clone(),
            input: channels.cluster.clone(),
            known,
        }
    }

    pub async fn run(self) {
        let fabrics = fabric::Watches {
            client: &self.client,
            node: &self.node,
            known: &self.known,
        };
        tokio::join!(
            self.follow_node(),
            self.follow_targets(),
            fabrics.run(self.config.clone()),
            self.pass_on()
        );
    }

    pub fn tell_loop(&self) {
        self.input.set(
            self.known
                .borrow()
                .cluster(&self.node, &self.config.borrow()),
        );
    }

    async fn pass_on(&self) {
        let mut known = self.known.subscribe();
        let mut saved = Memory::default();
        loop {
            let memory = known.borrow_and_update().memory.clone();
            if memory != saved {
                saved = memory;
                if let Err(error) = saved.save() {
                    tracing::warn!(%error, "cannot keep the mode label for the next start");
                }
            }
            self.tell_loop();
            if known.changed().await.is_err() {
                return;
            }
        }
    }

    async fn follow_node(&self) {
        let filter = watcher::Config::default().fields(&format!("metadata.name={}", self.node));
        let summarise = |node: &Node| Some(Marks::of(node));
        follow(Api::all(self.client.clone()), filter, summarise, |news| {
            self.known.send_modify(|known| {
                let failure = news.and_then(|nodes| {
                    known.marks = nodes.get(&self.node).cloned();
                    let marks = known.marks.as_ref().ok_or_else(|| Failure::Refused {
                        code: 404,
                        message: format!("there is no Node {}", self.node),
                    })?;
                    known.memory.label = marks.label.clone().map_or(Label::Absent, Label::Set);
                    Ok(())
                });
                known.note(Request::ReadNode, failure.err());
            });
        })
        .await;
    }

    async fn follow_targets(&self) {
        let mut config = self.config.clone();
        loop {
            let targets = wanted(&config.borrow_and_update());
            self.known.send_modify(|known| {
                known
                    .memory
                    .addresses
                    .retain(|name, _| targets.iter().any(|target| target.name == *name));
                known.forget(|request| matches!(request, Request::Target(_)));
            });
            let watches = async {
                join_all(targets.iter().map(|target| self.follow_target(target))).await;
                pending::<()>().await;
            };
            let changed = async {
                config
                    .wait_for(|config| wanted(config) != targets)
                    .await
                    .is_ok()
            };
            tokio::select! {
                () = watches => {}
                open = changed => if !open { return },
            }
        }
    }

    async fn follow_target(&self, target: &Wanted) {
        let api = Api::namespaced(self.client.clone(), &target.pods.namespace);
        let filter = watcher::Config::default()
            .labels(&target.pods.selector)
            .fields("status.phase=Running");
        follow(api, filter, addresses, |news| {
            self.known.send_modify(|known| {
                let failure = news.map(|pods| {
                    known
                        .memory
                        .addresses
                        .insert(target.name.clone(), choose(&self.node, pods));
                });
                known.note(Request::Target(target.name.clone()), failure.err());
            });
        })
        .await;
    }
}

/// A pod need not be ready: a gateway may wait for the very path that is being proven.
fn addresses(pod: &Pod) -> Option<Vec<IpAddr>> {
    let ips = pod.status.as_ref()?.pod_ips.as_ref()?;
    let addresses = ips.iter().filter_map(|each| each.ip.parse().ok());
    pod.metadata
        .deletion_timestamp
        .is_none()
        .then(|| addresses.collect())
}

/// The addresses of at most [`MAX_PODS`] pods. Each node ranks them differently, to spread the probes.
fn choose(node: &str, pods: &BTreeMap<String, Vec<IpAddr>>) -> Vec<IpAddr> {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    let mut ranked: Vec<_> = pods.iter().collect();
    ranked.sort_by_cached_key(|(name, _)| hasher.hash_one((node, name)));
    let mut chosen: Vec<IpAddr> = ranked
        .into_iter()
        .take(MAX_PODS)
        .flat_map(|(_, ips)| ips)
        .copied()
        .collect();
    chosen.sort();
    chosen.dedup();
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labelled(label: Label) -> Cluster {
        let memory = Memory {
            label,
            ..Memory::default()
        };
        Known {
            memory,
            ..Known::default()
        }
        .cluster("n1", &Config::default())
    }

    #[test]
    fn only_a_label_that_was_read_and_understood_permits_changes() {
        for (label, mode, code) in [
            (Label::Unknown, Some(Mode::Observe), Some(MODE_UNKNOWN)),
            (Label::Absent, None, None),
            (Label::Set("Remove".into()), Some(Mode::Remove), None),
            (
                Label::Set("mange".into()),
                Some(Mode::Observe),
                Some("mode-label-invalid"),
            ),
            (
                Label::Set(String::new()),
                Some(Mode::Observe),
                Some("mode-label-invalid"),
            ),
        ] {
            let cluster = labelled(label);
            assert_eq!(cluster.mode, mode);
            assert_eq!(
                cluster
                    .findings
                    .first()
                    .map(|finding| finding.code.as_str()),
                code
            );
        }
    }

    #[test]
    fn an_agent_that_cannot_report_is_not_settled_in_any_mode() {
        use crate::status::Status;
        for mode in Mode::ALL {
            for request in [Request::ReadNode, Request::WriteNode] {
                let mut known = Known::default();
                known.memory.label = Label::Set(mode.to_string());
                for failure in [Some(Failure::timed_out()), None] {
                    known.note(request.clone(), failure.clone());
                    let mut facts = Status::ready_in("a").facts;
                    facts.primary.passes_pods = true;
                    facts.chain.source = Some("10-flannel.conflist".into());
                    facts.chain.holds_berth = mode == Mode::Manage;
                    let findings = known.cluster("n1", &Config::default()).findings;
                    let status = Status::judge(mode, facts, findings);
                    assert_eq!(status.is_settled(), failure.is_none(), "{mode} {request:?}");
                    assert_eq!(status.ready, mode == Mode::Manage);
                    assert_eq!(status.removed, mode == Mode::Remove);
                }
            }
        }
    }

    #[test]
    fn an_outage_is_one_finding() {
        let mut known = Known::default();
        for request in [
            Request::ReadNode,
            Request::WriteNode,
            Request::Target("dns".into()),
        ] {
            known.note(request, Some(Failure::timed_out()));
        }
        assert_eq!(known.api_findings().len(), 1);
    }

    #[test]
    fn a_new_pod_displaces_at_most_one_that_was_chosen() {
        let mut random = fastrand::Rng::with_seed(4);
        let mut pods = BTreeMap::new();
        let mut before = Vec::new();
        for count in 1..=200 {
            pods.insert(
                format!("dns-{}", random.u64(..)),
                vec![IpAddr::from([10, 0, 0, count])],
            );
            let after = choose("n1", &pods);
            assert_eq!(after.len(), MAX_PODS.min(count.into()));
            assert!(
                before
                    .iter()
                    .filter(|address| !after.contains(address))
                    .count()
                    <= 1
            );
            before = after;
        }
        assert_ne!(before, choose("n2", &pods));
    }
}
