//! The half outside the VM: the API server, with Liqo's kinds and berth's chart.

use berth_integration::kubernetes::chart::NAMESPACE;
use berth_integration::{ControlPlane, SLOW};
use berth_tests::eventually_within;
use berth_tests::isolate::repository;
use serde_json::{Value, json};

use crate::api::GROUP;
use crate::cluster::NODES;
use crate::peer::{gateway_link, inner_address};
use crate::programs::Release;

pub fn start(release: Release) -> ControlPlane {
    let api = ControlPlane::start(&[]);
    match release.folder() {
        Some(folder) => drop(api.kubectl(&format!("create -f {}/crds", folder.display()))),
        None => definitions()
            .iter()
            .for_each(|definition| api.apply(definition)),
    }
    api.kubectl("wait crd --all --for=condition=Established --timeout=3m");
    let chart = repository().join("install/chart");
    api.helm(&format!(
        "install berth {} --namespace kube-system --set liqo.enabled=true",
        chart.display()
    ));
    for number in 1..=NODES {
        let name = format!("n{number}");
        api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}));
        api.apply(&json!({
            "apiVersion": format!("{GROUP}/v1beta1"), "kind": "InternalNode", "metadata": {"name": name},
            "spec": {"interface": {
                "gateway": {"name": gateway_link(number)}, "node": {"ip": inner_address(number)},
            }},
        }));
    }
    api
}

/// Each write is a dry run.
pub fn an_agent_writes_only_its_own_status(api: &ControlPlane) {
    let token = api.kubectl(&format!(
        "create token berth-agent -n {NAMESPACE} --bound-object-kind=Node --bound-object-name=n1"
    ));
    // kubectl reads an object before it patches it, which the agent has no need to.
    api.kubectl(
        "create clusterrole reader --verb=get --resource=internalnodes,internalnodes/status",
    );
    api.kubectl(
        "create clusterrolebinding reader --clusterrole=reader --group=system:serviceaccounts",
    );
    let change = json!({"status": {"nodeIP": {"remote": "10.244.9.0"}}});
    for (target, says) in [
        ("n1 --subresource=status", "patched"),
        (
            "n2 --subresource=status",
            "only the InternalNode of the Node",
        ),
        ("n1", "cannot patch"),
    ] {
        let line = format!(
            "kubectl --token={} patch internalnode {target} --dry-run=server --type=merge --patch {change}",
            token.trim()
        );
        eventually_within(SLOW, || {
            let outcome = api.try_run(&line, "").to_string();
            anyhow::ensure!(outcome.contains(says), "{target}: {outcome}");
            Ok(())
        });
    }
}

/// Liqo's three kinds, from their documented fields.
fn definitions() -> [Value; 3] {
    let (text, number) = (json!({"type": "string"}), json!({"type": "integer"}));
    let ip = json!({"type": "string", "format": "ipv4"});
    let optional = |fields: Value| json!({"type": "object", "properties": fields});
    let required = |fields: Value| {
        let names = Vec::from_iter(fields.as_object().expect("fields").keys().cloned());
        json!({"type": "object", "required": names, "properties": fields})
    };
    let interface = |named: &str, addressed: &str| {
        required(
            json!({named: required(json!({"name": text})), addressed: required(json!({"ip": ip}))}),
        )
    };
    let reference = optional(json!({"name": text, "namespace": text}));
    let define = |kind: &str, scope: &str, fields: Value| {
        let plural = format!("{}s", kind.to_lowercase());
        let subresources = fields
            .get("status")
            .map_or(json!({}), |_| json!({"status": {}}));
        json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{GROUP}")},
            "spec": {
                "group": GROUP, "scope": scope, "names": {"kind": kind, "plural": plural},
                "versions": [{
                    "name": "v1beta1", "served": true, "storage": true, "subresources": subresources,
                    "schema": {"openAPIV3Schema": optional(fields)},
                }],
            },
        })
    };
    let node = json!({
        "spec": required(json!({"interface": interface("gateway", "node")})),
        "status": required(json!({"nodeIP": optional(json!({"local": ip, "remote": ip}))})),
    });
    let fabric = json!({"spec": optional(json!({
        "gatewayIP": ip, "mtu": number, "interface": interface("node", "gateway"),
        "remoteCIDRs": {"type": "array", "items": text},
    }))});
    let tunnel = json!({"spec": required(json!({
        "id": number, "internalNodeRef": reference, "internalFabricRef": reference,
    }))});
    [
        define("InternalNode", "Cluster", node),
        define("InternalFabric", "Namespaced", fabric),
        define("GeneveTunnel", "Namespaced", tunnel),
    ]
}
