//! What `doctor` learns from a real API server, and `kubectl debug node` with the real image.
//! Liqo's kinds are stand-ins with no schema, and no Liqo controller runs.

use anyhow::ensure;
use berth_integration::kubernetes::{self, KUBECONFIG, SERVICE_CIDR};
use berth_integration::{Kubernetes, SLOW, Workload, isolated_cluster};
use berth_tests::isolate::BIN;
use berth_tests::{Kind, Running, eventually_within};
use serde_json::{Value, json};

fn doctor(cluster: &Kubernetes) -> Value {
    let line = format!("KUBECONFIG={KUBECONFIG} {BIN}/berth-agent doctor --output json");
    cluster.workers[0].exec(&line).json()
}

/// Waits until the warnings and errors are exactly `codes`, and returns the report.
#[track_caller]
fn expect(cluster: &Kubernetes, codes: &[&str]) -> Value {
    eventually_within(SLOW, || {
        let report = doctor(cluster);
        let findings = report["findings"].as_array().expect("findings").iter();
        let found: Vec<_> = findings
            .filter(|finding| finding["severity"] != "info")
            .map(|finding| &finding["code"])
            .collect();
        let asked = report["notChecked"].to_string();
        ensure!(
            found == codes && !asked.contains("liqo-objects") && !asked.contains("virtual-nodes"),
            "{report:#}"
        );
        Ok(report)
    })
}

fn virtual_node(cluster: &Kubernetes) {
    let labels = json!({"liqo.io/type": "virtual-node"});
    cluster.api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "milan", "labels": labels}}));
    let mut set = kubernetes::daemon_set(&Workload::named("exporter"));
    set["spec"]["template"]["spec"]["nodeName"] = "milan".into();
    set["spec"]["template"]["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    cluster.api.apply(&set);
    let report = expect(cluster, &["daemonset-on-virtual-node"]);
    assert_eq!(
        report["findings"][0]["object"],
        "DaemonSet default/exporter"
    );
    cluster.api.kubectl("label node milan liqo.io/type-");
    expect(cluster, &[]);
}

fn liqo_objects(cluster: &Kubernetes) {
    let api = &cluster.api;
    for (group, kind, plural, scope) in [
        ("ipam.liqo.io", "IP", "ips", "Namespaced"),
        (
            "core.liqo.io",
            "ForeignCluster",
            "foreignclusters",
            "Cluster",
        ),
    ] {
        let version = json!({"name": "v1beta1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
        api.apply(&json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]},
        }));
    }
    api.kubectl("wait --for=condition=Established --timeout=120s crd --all");
    let tenant =
        json!({"name": "liqo-tenant-milan", "labels": {"liqo.io/remote-cluster-id": "milan"}});
    api.apply(&json!({"apiVersion": "core.liqo.io/v1beta1", "kind": "ForeignCluster", "metadata": {"name": "milan"}}));
    api.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": tenant}));
    let metadata = json!({"name": "gateway", "namespace": "liqo-tenant-milan", "finalizers": ["ip.ipam.liqo.io/finalizer"]});
    api.apply(&json!({"apiVersion": "ipam.liqo.io/v1beta1", "kind": "IP", "metadata": metadata}));
    expect(cluster, &[]);

    api.kubectl("delete foreigncluster milan");
    expect(cluster, &["liqo-failed-peering"]);
    api.kubectl("delete namespace liqo-tenant-milan --wait=false");
    expect(cluster, &["liqo-finalizer"]);

    // The usual cure for a namespace that hangs, which leaves the object with none.
    let emptied = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": tenant, "spec": {"finalizers": []}});
    api.try_run(
        "kubectl replace --raw /api/v1/namespaces/liqo-tenant-milan/finalize -f -",
        &emptied.to_string(),
    )
    .text();
    let report = expect(cluster, &["liqo-finalizer"]);
    let remedy = report["findings"][0]["remedy"].as_str().expect("a remedy");
    assert!(
        remedy.starts_with("kubectl create namespace liqo-tenant-milan"),
        "{remedy}"
    );
    Running::start(api.command("sh").args(["-ec", remedy]), "")
        .wait()
        .text();
    assert_eq!(
        api.kubectl("get ips.ipam.liqo.io --all-namespaces --output name"),
        ""
    );
    expect(cluster, &[]);
}

fn debug_pod(cluster: &Kubernetes) {
    let worker = &cluster.workers[0];
    cluster.import_berth();
    worker.ip("link add weave type bridge");
    let debug = |command: &str| {
        let image = concat!("localhost/berth:", env!("CARGO_PKG_VERSION"));
        let said = cluster.api.kubectl(&format!(
            "debug node/{} --profile=sysadmin --image={image} -- berth-agent {command} -o json",
            worker.name
        ));
        let pod = said
            .split(' ')
            .find(|word| word.starts_with("node-debugger-"))
            .expect("the pod's name");
        eventually_within(SLOW, || {
            Ok(serde_json::from_str::<Value>(
                &cluster
                    .api
                    .try_run(&format!("kubectl logs {pod}"), "")
                    .stdout,
            )?)
        })
    };
    let report = debug("doctor");
    assert!(
        report["primary"] == "flannel" && report["findings"][0]["object"] == "weave",
        "{report:#}"
    );
    assert!(
        report["notChecked"]
            .as_array()
            .expect("gaps")
            .iter()
            .all(|gap| gap["unreadable"] == false),
        "{report:#}"
    );
    let report = debug("reset --cni weave --yes");
    assert_eq!(report["clean"], true, "{report:#}");
    expect(cluster, &[]);
}

#[test]
fn doctor_on_kubernetes() {
    isolated_cluster(SLOW * 4, || {
        let cluster = Kubernetes::start(Kind::Flannel, 1);
        cluster.run(&Workload::named("web").host_port(8080), &cluster.workers[0]);
        let report = expect(&cluster, &[]);
        assert_eq!(
            report["cidrs"]["services"],
            json!([{"cidr": SERVICE_CIDR, "source": "ServiceCIDR kubernetes"}])
        );
        virtual_node(&cluster);
        liqo_objects(&cluster);
        debug_pod(&cluster);
    });
}
