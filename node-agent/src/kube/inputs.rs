//! What the watches have learned, as the loop's plain inputs.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_dataplane::finding::{Finding, Severity};

use super::client::Failure;
use super::fabric;
use super::marks::{MODE_LABEL, Marks};
use super::memory::{Label, Memory};
use crate::config::{Config, Destination, Mode, PodSelector, Probe};
use crate::reconcile::liqo::objects::Objects;
use crate::reconcile::{Cluster, PodTarget};
use crate::status::{MODE_UNKNOWN, REPORT_STALE};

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

    pub fn cluster(&self, node: &str, config: &Config) -> Cluster {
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
pub struct Wanted {
    pub name: String,
    probe: Probe,
    pub pods: PodSelector,
}

pub fn wanted(config: &Config) -> Vec<Wanted> {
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
}
