//! What the agent tells Kubernetes, and when.

use std::thread::sleep;
use std::time::Duration;

use berth_integration::Replayed;
use berth_integration::workload::IMAGE;
use berth_tests::agent::{LISTEN, http_get};
use berth_tests::isolate::repository;
use berth_tests::{Kind, Step, steadily};

use super::life::AUDIT_LOG;
use super::*;

/// Longer than every period in the agent.
const IDLE: Duration = Duration::from_secs(17);
const FLANNEL: Replayed = Replayed {
    kind: Kind::Flannel,
    machines: 2,
};

/// Waits until the Node's annotation has one path, proven over flannel's tunnel in this boot.
#[track_caller]
pub fn expect_path(cluster: &Kubernetes, worker: &Worker, target: &str, destination: &str) {
    let source = format!("10.244.{}.0", worker.site.number);
    let wanted = json!([{
        "target": target, "destination": destination, "ready": true, "source": source, "device": "flannel.1",
    }]);
    soon(|| {
        let sources = sources(cluster, worker)?;
        ensure!(
            sources["paths"] == wanted && sources["bootId"] == boot_id(worker),
            "{sources}"
        );
        Ok(())
    });
}

pub fn an_idle_agent_writes_nothing(cluster: &Kubernetes) {
    scenario("idle");
    let logged = files::read(AUDIT_LOG).contains("/api/v1/nodes/n1/status");
    assert!(logged, "the audit log misses the agents' writes");
    let writes_while_idle = || {
        let before = files::read(AUDIT_LOG).len();
        cluster.api.kubectl(&format!(
            "annotate nodes --all --overwrite example.com/unrelated={before}"
        ));
        sleep(IDLE);
        files::read(AUDIT_LOG).split_off(before)
    };
    // The first window may catch the last Events of the scenario before.
    if !writes_while_idle().is_empty() {
        assert_eq!(writes_while_idle(), "");
    }
}

pub fn follows_the_targets_pod(cluster: &Kubernetes, caller: &Worker, host: &Worker) {
    scenario("a target's pod comes, goes and comes again");
    let gateway = Workload::named("gateway");
    let first = cluster.run(&gateway, host);
    expect_path(cluster, caller, "gateway", &first);
    cluster.api.kubectl("delete pod gateway");
    let second = cluster.run(&gateway, host);
    assert_ne!(first, second);
    expect_path(cluster, caller, "gateway", &second);

    cluster
        .api
        .kubectl(&format!("annotate node {} berth.cni/sources-", caller.name));
    expect_path(cluster, caller, "gateway", &second);
    expect_state(cluster, &caller.name, "Ready");
}

/// In the condition, the annotation, a held pod's Events, the taint and the example's init container.
pub fn an_outage_of_the_primary_shows(cluster: &Kubernetes, worker: &Worker, taint: &str) {
    scenario("flannel's tunnel goes down");
    let (api, name) = (&cluster.api, &worker.name);
    worker.ip("link set flannel.1 down");
    expect_reason(cluster, name, "NotReady", &["flannel.1"]);
    assert!(!berth_agent(cluster, "status --cluster").success());
    assert_eq!(condition(cluster, worker).unwrap()["status"], "False");
    soon(|| {
        let path = &sources(cluster, worker)?["paths"][0];
        ensure!(
            path["ready"] == false && path["source"] == "10.244.1.0",
            "{path}"
        );
        Ok(())
    });

    api.apply(&pod(&Workload::named("held"), worker));
    let example = files::read(repository().join("install/examples/wait-for-path.yaml"));
    let mut example: Value = serde_saphyr::from_str(&example).unwrap();
    let spec = &mut example["spec"]["template"]["spec"];
    spec["nodeName"] = name.as_str().into();
    spec["terminationGracePeriodSeconds"] = 0.into();
    spec["containers"][0] = json!({"name": "main", "image": IMAGE, "command": ["sleep", "1d"]});
    api.apply(&example);
    let tunnel = |container: &str| -> Result<Value> {
        let pods = items(
            cluster,
            "/api/v1/namespaces/default/pods?labelSelector=app=tunnel",
        )?;
        let state = &pods.first().context("no pod")?["status"][container][0]["state"];
        ensure!(state["running"].is_object(), "{container}: {state}");
        Ok(state.clone())
    };
    soon(|| tunnel("initContainerStatuses"));
    api.kubectl(&format!(
        "taint node {name} {taint}:NoSchedule example.com/theirs:PreferNoSchedule"
    ));
    let taints = || Ok::<_, anyhow::Error>(api.get(&worker.path())?["spec"]["taints"].to_string());
    expect_described(
        cluster,
        "pod held",
        &["FailedCreatePodSandBox", "berth", "flannel.1"],
    );
    expect_described(
        cluster,
        &format!("node {name}"),
        &["Warning", "NetworkNotReady", "flannel.1"],
    );
    steadily(|| tunnel("initContainerStatuses"));
    assert!(taints().unwrap().contains(taint));

    FLANNEL.take(Step::Routes, worker);
    soon(|| {
        let taints = taints()?;
        ensure!(
            !taints.contains(taint) && taints.contains("example.com/theirs"),
            "{taints}"
        );
        Ok(())
    });
    soon(|| tunnel("containerStatuses"));
    let log = api.kubectl("logs daemonset/tunnel -c wait-for-path");
    assert!(log.lines().any(|line| line == "10.244.1.0"), "{log}");
    cluster.pod_address("held");
    api.kubectl("delete daemonset/tunnel");
    expect_state(cluster, name, "Ready");
}

pub fn repairs_show_on_the_pod(cluster: &Kubernetes, worker: &Worker) {
    scenario("a pod is healed");
    worker.nft("delete table inet berth");
    soon(|| web_answers(cluster, worker));
    expect_described(
        cluster,
        &format!("pod {}", web_name(worker)),
        &["Healed", "berth-agent"],
    );
}

/// The restarted agent cannot read its mode label, and must remember it to go on healing.
pub fn an_outage_of_the_api_stops_nothing(cluster: &Kubernetes, worker: &Worker) {
    scenario("the API server hangs, and the agent is killed meanwhile");
    cluster.api.freeze(true);
    let heals = || {
        worker.nft("delete table inet berth");
        soon(|| web_answers(cluster, worker));
    };
    heals();
    let old = signal_agent(worker, "KILL");
    soon(|| {
        ensure!(agent_pid(worker)? != old, "not restarted");
        Ok(())
    });
    heals();
    // kubelet hears of no new pod now, but it makes a new sandbox for a pod that has lost its own.
    let web = Workload::named(&web_name(worker));
    let first_start = web.report(worker).unwrap().started;
    let sandboxes = worker.exec("busybox pidof sleep").text();
    let hostname = |pid: &str| {
        worker
            .exec(&format!("nsenter --target {pid} --uts busybox hostname"))
            .stdout
    };
    let sandbox = sandboxes
        .split_whitespace()
        .find(|pid| hostname(pid).trim() == web.name);
    worker
        .exec(&format!(
            "busybox kill -KILL {}",
            sandbox.expect("its sandbox")
        ))
        .text();
    soon(|| {
        ensure!(
            web.report(worker)?.started > first_start,
            "not started again"
        );
        web_answers(cluster, worker)
    });
    worker.ip("link set flannel.1 down");

    cluster.api.freeze(false);
    expect_reason(cluster, &worker.name, "NotReady", &["flannel.1"]);
    FLANNEL.take(Step::Routes, worker);
    expect_state(cluster, &worker.name, "Ready");
}

/// Its label might say `observe`, so it changes nothing. Not being ready, it also stops a rollout.
pub fn a_new_agent_waits_for_its_mode(cluster: &Kubernetes, worker: &Worker) {
    scenario("a new agent pod, on a node where the API's Service is refused");
    worker.nft(
        "table ip outage { chain out { type filter hook output priority -150; \
         ip daddr 10.96.0.1 meta l4proto tcp reject with tcp reset; }; }",
    );
    let old = agent_pod(cluster, worker);
    cluster
        .api
        .kubectl(&format!("delete pod -n {NAMESPACE} {old}"));
    let get = |path| worker.enter(|| http_get(LISTEN, path));
    soon(|| {
        let status: Value = serde_json::from_str(&get("/status")?.1)?;
        let findings = status["findings"].to_string();
        ensure!(
            status["mode"] == "observe" && findings.contains("apiServer.host"),
            "{status}"
        );
        Ok(())
    });
    assert_eq!(get("/readyz?rollout").unwrap().0, 503);
    expect_state(cluster, &worker.name, "Unknown");

    worker.nft("delete table ip outage");
    expect_state(cluster, &worker.name, "Ready");
}
