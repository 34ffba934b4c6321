//! A fabric under real kubelets, installed by the chart, through all that happens to a cluster.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use berth_tests::{Host, POD_PORT, Proto, eventually_within, files};
use serde_json::{Value, json};

use crate::fabric::{MILAN, Witness, expect_readiness, fabric, holdings};
use crate::kubernetes::chart::{ARCHIVE, NAMESPACE};
use crate::kubernetes::{daemon_set, pod};
use crate::{Kubernetes, Primary, Proxy, Release, SLOW, Worker, Workload};

/// The primary must be able to take a third node.
pub fn survive(primary: Box<dyn Primary>, enforces_policy: bool) {
    let mut cluster = Kubernetes::start_with(primary, 2, &[]);
    cluster.import_berth();
    let values = "/run/rig/tmp/values.json";
    files::write(values, json!({"fabrics": [MILAN.fabric(1)]}).to_string());
    cluster.install_berth(&format!("--values {values}"));
    cluster.api.apply(&daemon_set(&Workload::named("client")));
    let behind = start_gateway(&cluster, "first", 1);
    expect_served(&cluster, &behind);

    eprintln!("a reboot, with a late primary");
    cluster.workers[0].reboot();
    let worker = &cluster.workers[0];
    worker.start_services();
    eventually_within(SLOW, || {
        let row = fabric(worker, MILAN)?;
        ensure!(row["gateway"] == "default/first", "{row}");
        assert!(row["ready"] == false && row["source"].is_null(), "{row}");
        Ok(())
    });
    assert_eq!(worker.route_to(&MILAN.addresses()[0]), Value::Null);
    cluster.primary.start(worker);
    expect_served(&cluster, &behind);

    eprintln!("every agent restarts");
    let witness = Witness::start(worker);
    let agents = format!("daemonset/berth-agent --namespace {NAMESPACE}");
    cluster.api.kubectl(&format!("rollout restart {agents}"));
    cluster.api.kubectl(&format!(
        "rollout status {agents} --timeout={}s",
        SLOW.as_secs()
    ));
    expect_served(&cluster, &behind);
    assert_eq!(witness.changes(), [""; 0]);

    eprintln!("a node joins");
    let worker = Worker {
        machine: cluster.lan.machine(3),
        proxy: Proxy::Iptables,
        release: Release::V1_7,
    };
    worker.register(&cluster.api, &[]);
    cluster.bring_up(&worker);
    worker.import(&ARCHIVE);
    cluster.workers.push(worker);
    expect_served(&cluster, &behind);

    eprintln!("the gateway's cable is pulled, and plugged in again");
    for (state, ready) in [("down", false), ("up", true)] {
        let started = Instant::now();
        cluster.lan.ip(&format!("link set to-n2 {state}"));
        expect_readiness(&cluster.workers[0], ready);
        eprintln!("ready: {ready} after {:?}", started.elapsed());
    }

    eprintln!("the gateway moves");
    let behind = start_gateway(&cluster, "second", 2);
    cluster.api.kubectl("delete pod first --wait=false");
    expect_served(&cluster, &behind);

    if enforces_policy {
        expect_egress_policy_applies(&cluster, &behind);
    }

    eprintln!("uninstall");
    cluster.api.helm("uninstall berth --namespace kube-system");
    for worker in &cluster.workers {
        assert_eq!(holdings(worker), [""; 0], "on {}", worker.name);
    }
    let gateway = inside(&cluster.workers[2], &cluster.pod_address("second")).unwrap();
    assert_eq!(holdings(&gateway), [""; 0]);
}

fn expect_egress_policy_applies(cluster: &Kubernetes, behind: &Host) {
    let worker = &cluster.workers[0];
    let client = inside(worker, &cluster.run(&Workload::named("confined"), worker)).unwrap();
    let reaches = |proto| client.reaches(behind, proto, &MILAN.addresses()[0], POD_PORT);
    eventually_within(SLOW, || reaches(Proto::Udp));
    cluster.api.apply(&json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "tcp-only"},
        "spec": {"podSelector": {"matchLabels": {"app": "confined"}}, "policyTypes": ["Egress"],
                 "egress": [{"ports": [{"protocol": "TCP"}]}]},
    }));
    eventually_within(SLOW, || {
        ensure!(reaches(Proto::Udp).is_err(), "the policy does not apply");
        reaches(Proto::Tcp)
    });
}

/// Returns the host behind it.
fn start_gateway(cluster: &Kubernetes, name: &str, worker: usize) -> Host {
    let worker = &cluster.workers[worker];
    let mut object = pod(&Workload::named(name), worker);
    object["metadata"]["labels"]["gateway"] = MILAN.name.into();
    cluster.api.apply(&object);
    let gateway = inside(worker, &cluster.pod_address(name)).unwrap();
    MILAN.attach(&gateway, &format!("r-{name}"))
}

/// The namespace of the pod with this address.
fn inside(worker: &Worker, address: &str) -> Result<Host> {
    let folder = worker.file("/run/netns");
    let holds = |name: &String| {
        let listed = worker.exec(&format!("ip -netns {name} -brief addr"));
        listed.stdout.contains(&format!(" {address}/"))
    };
    let name = files::names(&folder).into_iter().find(holds);
    let name = name.with_context(|| format!("no pod on {} has {address}", worker.name))?;
    Ok(Host::of_file(address, &folder.join(name)))
}

/// Requires that a pod on every node reaches `behind` as itself, and that every agent says so.
#[track_caller]
fn expect_served(cluster: &Kubernetes, behind: &Host) {
    for worker in &cluster.workers {
        let selectors = format!(
            "labelSelector=app%3Dclient&fieldSelector=spec.nodeName%3D{}",
            worker.name
        );
        eventually_within(SLOW, || {
            let pods = cluster.api.get(&format!("/api/v1/pods?{selectors}"))?;
            let address = pods["items"][0]["status"]["podIP"]
                .as_str()
                .context("no client")?;
            let seen = inside(worker, address)?.reaches(
                behind,
                Proto::Tcp,
                &MILAN.addresses()[0],
                POD_PORT,
            )?;
            assert_eq!(seen, address);
            let row = fabric(worker, MILAN)?;
            ensure!(row["ready"] == true, "on {}: {row}", worker.name);
            Ok(())
        });
    }
}
