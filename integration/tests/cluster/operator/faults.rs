//! Agents and nodes that fail, and removal in spite of them.

use std::fs;

use berth_integration::{SLOW, isolated_cluster};
use berth_tests::isolate::repository;
use berth_tests::{Kind, LOCALHOST};

use super::*;

#[test]
fn failing_nodes_are_named() {
    isolated_cluster(SLOW * 6, || {
        let mut cluster = Kubernetes::start(Kind::CalicoVxlan, 2);
        cluster.import_berth();
        start_webs(&cluster);
        gitops_installs_and_removes(&cluster);

        let [n1, n2] = &cluster.workers[..] else {
            panic!("two workers")
        };
        a_denied_write_names_the_value(&cluster, n2);
        a_pod_beyond_repair_says_so(&cluster, n1);
        a_hung_agent_is_not_believed(&cluster, n1);
        an_agent_that_cannot_write_is_not_believed(&cluster, n1);
        a_failed_hand_back_stops_helm(&cluster, n2);
        an_earlier_boot_is_not_believed(&mut cluster);
        force_goes_past_a_node_that_is_down(&mut cluster);
    });
}

/// With plain manifests, and so with no hook.
fn gitops_installs_and_removes(cluster: &Kubernetes) {
    scenario("the rendered manifest, then mode: remove");
    let install = repository().join("install").display().to_string();
    under_traffic(cluster, &cluster.workers, &|| {
        cluster
            .api
            .kubectl(&format!("apply --filename {install}/berth.yaml"));
        for worker in &cluster.workers {
            expect_state(cluster, &worker.name, "Ready");
        }
        let values = "--set mode=remove,updateStrategy.rollingUpdate.maxUnavailable=2";
        let removing = cluster
            .api
            .try_run(&format!("{install}/render.sh {values}"), "")
            .text();
        cluster
            .api
            .try_run("kubectl apply --filename -", &removing)
            .text();
        await_rollout(cluster);
        for worker in &cluster.workers {
            expect_state(cluster, &worker.name, "Removed");
        }
        cluster
            .api
            .try_run("kubectl delete --filename -", &removing)
            .text();
        expect_no_trace(cluster, &cluster.workers);
    });
}

fn a_denied_write_names_the_value(cluster: &Kubernetes, worker: &Worker) {
    scenario("a read-only binary folder");
    worker
        .exec(&format!("mount --bind --read-only {BIN_DIR} {BIN_DIR}"))
        .text();
    cluster.install_berth("--set uninstall.timeoutSeconds=8");
    expect_reason(
        cluster,
        &worker.name,
        "NotReady",
        &[BIN_DIR, "hostPaths.cniBin"],
    );
    assert_eq!(files::names(worker.file(CONF_DIR)), ["10-calico.conflist"]);
    worker.exec(&format!("umount {BIN_DIR}")).text();
    cluster.api.kubectl(&format!(
        "delete pod -n {NAMESPACE} {}",
        agent_pod(cluster, worker)
    ));
    expect_state(cluster, &worker.name, "Ready");
}

fn a_pod_beyond_repair_says_so(cluster: &Kubernetes, worker: &Worker) {
    scenario("a pod loses its veth");
    expect_state(cluster, &worker.name, "Ready");
    let address = cluster.run(&Workload::named("cut-off"), worker);
    let veth = worker.route_to(&address)["dev"]
        .as_str()
        .unwrap()
        .to_owned();
    worker.ip(&format!("link del {veth}"));
    expect_described(cluster, "pod cut-off", &["Warning", "berth-agent", &veth]);
    expect_reason(cluster, &worker.name, "Degraded", &["cut-off"]);
    cluster.api.kubectl("delete pod cut-off");
    expect_state(cluster, &worker.name, "Ready");
}

fn a_hung_agent_is_not_believed(cluster: &Kubernetes, worker: &Worker) {
    scenario("a hung agent");
    signal_agent(worker, "STOP");
    expect_reason(cluster, &worker.name, "Unknown", &["readiness probe"]);
    signal_agent(worker, "CONT");
    expect_state(cluster, &worker.name, "Ready");
}

fn an_agent_that_cannot_write_is_not_believed(cluster: &Kubernetes, worker: &Worker) {
    scenario("an agent loses its role");
    let bind = |account| {
        let patch = json!([{"op": "replace", "path": "/subjects/0/name", "value": account}]);
        cluster.api.kubectl(&format!(
            "patch clusterrolebinding berth-agent --type=json --patch {patch}"
        ));
    };
    bind("nobody");
    // Something to write, until the API server has caught up with the binding.
    soon(|| {
        cluster
            .api
            .kubectl(&format!("annotate node {} berth.cni/sources-", worker.name));
        let pod = agent_pod(cluster, worker);
        let status = cluster.api.try_run(
            &format!("kubectl exec -n {NAMESPACE} {pod} -- berth-agent status --output json"),
            "",
        );
        ensure!(status.stdout.contains("report-stale"), "{status}");
        Ok(())
    });
    expect_reason(
        cluster,
        &worker.name,
        "Unknown",
        &["cannot update its Node"],
    );
    bind("berth-agent");
    expect_state(cluster, &worker.name, "Ready");
}

fn a_failed_hand_back_stops_helm(cluster: &Kubernetes, worker: &Worker) {
    scenario("helm uninstall, on a node without portmap");
    let portmap = worker.file(BIN_DIR).join("portmap");
    let aside = portmap.with_extension("aside");
    fs::rename(&portmap, &aside).unwrap();
    under_traffic(cluster, &cluster.workers, &|| {
        let helm = cluster
            .api
            .try_run("helm uninstall berth --namespace kube-system", "");
        let named = format!("{} is not handed back", worker.name);
        assert!(
            !helm.success() && helm.to_string().contains(&named),
            "{helm}"
        );
        expect_reason(cluster, &worker.name, "Removing", &["portmap"]);

        fs::rename(&aside, &portmap).unwrap();
        cluster.api.kubectl(&format!(
            "delete job berth-uninstall -n {NAMESPACE} --ignore-not-found"
        ));
        cluster.api.helm("rollback berth 1 --namespace kube-system");
        cluster.api.kubectl("label nodes --all berth.cni/mode-");
        for worker in &cluster.workers {
            expect_state(cluster, &worker.name, "Ready");
        }
    });
}

fn an_earlier_boot_is_not_believed(cluster: &mut Kubernetes) {
    scenario("a power cut, after which the agent cannot start");
    let before = condition(cluster, &cluster.workers[1]).unwrap();
    cluster.workers[1].reboot();
    let worker = &cluster.workers[1];
    worker.serve(LOCALHOST, 19780);
    cluster.bring_up(worker);
    expect_reason(cluster, &worker.name, "AgentDead", &["cannot listen"]);
    assert_ne!(sources(cluster, worker).unwrap()["bootId"], boot_id(worker));
    soon(|| web_answers(cluster, worker));

    worker.stop_serving();
    cluster.api.kubectl(&format!(
        "delete pod -n {NAMESPACE} {}",
        agent_pod(cluster, worker)
    ));
    expect_state(cluster, &worker.name, "Ready");
    let after = condition(cluster, worker).unwrap();
    assert!(
        after["message"]
            .as_str()
            .unwrap()
            .contains(&boot_id(worker)),
        "{after}"
    );
    assert_ne!(after["lastTransitionTime"], before["lastTransitionTime"]);
}

fn force_goes_past_a_node_that_is_down(cluster: &mut Kubernetes) {
    scenario("uninstall --cluster, with a node down");
    let misdirected = berth_agent(cluster, "uninstall --cluster --namespace default");
    assert!(
        misdirected.stderr.contains("check --namespace"),
        "{misdirected}"
    );
    cluster.workers[1].halt();
    let (cluster, live) = (&*cluster, &cluster.workers[..1]);
    expect_state(cluster, "n2", "NodeDown");
    let refused = berth_agent(cluster, "uninstall --cluster");
    assert!(
        !refused.success() && refused.stdout.contains("n2 is not handed back"),
        "{refused}"
    );
    expect_state(cluster, "n1", "Ready");

    under_traffic(cluster, live, &|| {
        let forced = berth_agent(cluster, "uninstall --cluster --force --output json").ok();
        assert_eq!(forced["handedBack"], json!(["n1"]));
        assert!(
            forced["left"]["n2"].to_string().contains("NodeDown"),
            "{forced}"
        );
        cluster.api.helm("uninstall berth --namespace kube-system");
        expect_state(cluster, "n2", "LeftBehind");
        let again = berth_agent(cluster, "uninstall --cluster").text();
        assert!(again.contains("n2 is not handed back"), "{again}");
        cluster.api.kubectl("annotate node n2 berth.cni/left-");
        expect_no_trace(cluster, live);
    });
}
