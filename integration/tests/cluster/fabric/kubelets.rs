//! The chart's agents under real kubelets, on a stand-in for flannel.

use std::time::Instant;

use berth_integration::kubernetes::chart::{ARCHIVE, NAMESPACE};
use berth_integration::kubernetes::{daemon_set, pod};
use berth_integration::{Kubernetes, Primary, Proxy, Release, Replayed, Worker, Workload};
use berth_tests::{eventually_within, files};

use super::*;

const FLANNEL: Replayed = Replayed {
    kind: Kind::Flannel,
    machines: 3,
};

#[test]
fn through_a_reboot_restarts_a_new_node_and_a_move() {
    isolated_for(SLOW * 10, || {
        let mut cluster = Kubernetes::start_with(Box::new(FLANNEL), 2, &[]);
        cluster.import_berth();
        let values = "/run/rig/tmp/values.json";
        files::write(values, json!({"fabrics": [MILAN.fabric(1)]}).to_string());
        cluster.install_berth(&format!("--values {values}"));
        cluster.api.apply(&daemon_set(&Workload::named("client")));
        let behind = start_gateway(&cluster, "first", 1);
        expect_served(&cluster, &behind);

        announce("a reboot, with a late flannel");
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
        FLANNEL.start(worker);
        expect_served(&cluster, &behind);

        announce("every agent restarts");
        let witness = Witness::start(worker);
        let agents = format!("daemonset/berth-agent --namespace {NAMESPACE}");
        cluster.api.kubectl(&format!("rollout restart {agents}"));
        cluster.api.kubectl(&format!(
            "rollout status {agents} --timeout={}s",
            SLOW.as_secs()
        ));
        expect_served(&cluster, &behind);
        assert_eq!(witness.changes(), [""; 0]);

        announce("a node joins");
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

        announce("the gateway's cable is pulled, and plugged in again");
        for (state, ready) in [("down", false), ("up", true)] {
            let started = Instant::now();
            cluster.lan.ip(&format!("link set to-n2 {state}"));
            expect_readiness(&cluster.workers[0], ready);
            eprintln!("ready: {ready} after {:?}", started.elapsed());
        }

        announce("the gateway moves");
        let behind = start_gateway(&cluster, "second", 2);
        cluster.api.kubectl("delete pod first --wait=false");
        expect_served(&cluster, &behind);

        announce("uninstall");
        cluster.api.helm("uninstall berth --namespace kube-system");
        for worker in &cluster.workers {
            assert_eq!(holdings(worker), [""; 0], "on {}", worker.name);
        }
        let gateway = inside(&cluster.workers[2], &cluster.pod_address("second")).unwrap();
        assert_eq!(holdings(&gateway), [""; 0]);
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
