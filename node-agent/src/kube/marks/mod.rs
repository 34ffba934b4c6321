//! What berth keeps on a Node: observing it, and writing it.

mod report;
mod written;

use std::time::SystemTime;

use ipnetwork::IpNetwork;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
pub(super) use report::shorten;
pub use report::{Left, Report, State};
use serde_json::{Value, json};
pub use written::{FABRIC, LEFT, Written};

use crate::config::Mode;
use crate::kube::client::{Failure, ask};

pub const MODE_LABEL: &str = "berth.cni/mode";
pub const DEFAULT_TAINT: &str = "berth.cni/not-ready";

/// berth's part of a Node, as observed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marks {
    pub label: Option<String>,
    pub written: Written,
    pub taints: Vec<Taint>,
    pub pod_cidrs: Vec<IpNetwork>,
    resource_version: Option<String>,
}

impl Marks {
    pub fn of(node: &Node) -> Self {
        Self {
            label: node.labels().get(MODE_LABEL).cloned(),
            written: Written::on(node),
            taints: node
                .spec
                .as_ref()
                .and_then(|spec| spec.taints.clone())
                .unwrap_or_default(),
            pod_cidrs: (node.spec.iter().flat_map(|spec| &spec.pod_cidrs).flatten())
                .filter_map(|cidr| cidr.parse().ok())
                .collect(),
            resource_version: node.resource_version(),
        }
    }

    /// Makes the annotations and the condition `wanted`, in one write or none.
    pub async fn write(
        &mut self,
        nodes: &Api<Node>,
        node: &str,
        wanted: &Written,
    ) -> Result<(), Failure> {
        if let Some(patch) = wanted.patch(&self.written, SystemTime::now()) {
            *self = Self::of(
                &ask(nodes.patch_status(node, &params(), &Patch::Strategic(patch))).await?,
            );
        }
        Ok(())
    }

    /// Removes the taints with this key. The list is replaced whole, so a concurrent change is a conflict.
    pub async fn untaint(
        &mut self,
        nodes: &Api<Node>,
        node: &str,
        key: &str,
    ) -> Result<(), Failure> {
        let kept: Vec<&Taint> = self
            .taints
            .iter()
            .filter(|taint| taint.key != key)
            .collect();
        if kept.len() == self.taints.len() {
            return Ok(());
        }
        let patch = json!({ "metadata": { "resourceVersion": self.resource_version }, "spec": { "taints": kept } });
        self.patch(nodes, node, patch).await
    }

    pub async fn set_label(
        &mut self,
        nodes: &Api<Node>,
        node: &str,
        mode: Option<Mode>,
    ) -> Result<(), Failure> {
        if self.label.as_deref() == mode.map(Mode::as_str) {
            return Ok(());
        }
        self.patch(
            nodes,
            node,
            json!({ "metadata": { "labels": { MODE_LABEL: mode } } }),
        )
        .await
    }

    async fn patch(&mut self, nodes: &Api<Node>, node: &str, patch: Value) -> Result<(), Failure> {
        *self = Self::of(&ask(nodes.patch(node, &params(), &Patch::Merge(patch))).await?);
        Ok(())
    }
}

fn params() -> PatchParams {
    PatchParams {
        field_manager: Some("berth".to_owned()),
        ..PatchParams::default()
    }
}
