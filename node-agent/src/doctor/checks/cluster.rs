//! DaemonSets that need a real host, on nodes that have none.

use std::collections::BTreeMap;

use berth_dataplane::finding::Severity::Warning;
use kube::ResourceExt;

use super::{Case, Code, Outcome, lines};

pub fn daemon_sets(case: &Case<'_>, outcome: &mut Outcome) {
    let pods = match case
        .snapshot
        .cluster
        .as_ref()
        .map(|cluster| &cluster.virtual_pods)
    {
        Ok(Ok(pods)) => pods,
        Ok(Err(failure)) => return outcome.unknown(failure),
        Err(reason) => return outcome.unknown(reason),
    };
    let mut misplaced: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for pod in pods {
        let (Some(spec), Some(owner)) = (
            &pod.spec,
            pod.owner_references()
                .iter()
                .find(|owner| owner.kind == "DaemonSet"),
        ) else {
            continue;
        };
        if spec.host_network == Some(true)
            || spec
                .volumes
                .iter()
                .flatten()
                .any(|volume| volume.host_path.is_some())
        {
            let evidence = format!(
                "its pod {} needs a host, but is on the virtual node {}",
                pod.name_any(),
                spec.node_name.as_deref().unwrap_or_default()
            );
            misplaced
                .entry(format!(
                    "DaemonSet {}/{}",
                    pod.namespace().unwrap_or_default(),
                    owner.name
                ))
                .or_default()
                .push(evidence);
        }
    }
    for (object, evidence) in misplaced {
        let remedy = "add to each term of its required node affinity: \
                      {key: liqo.io/type, operator: NotIn, values: [virtual-node]} and {key: type, operator: NotIn, values: [virtual-kubelet]}";
        outcome.found(
            Code::DaemonsetOnVirtualNode,
            Warning,
            object,
            lines(evidence),
            remedy,
        );
    }
}
