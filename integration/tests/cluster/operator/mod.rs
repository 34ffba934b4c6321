//! berth as an operator meets it: the chart, `kubectl` and the `--cluster` commands.

mod access;
mod faults;
mod life;
mod ports;
mod scale;
mod signals;

use anyhow::{Context, Result, ensure};
use berth_integration::kubernetes::chart::NAMESPACE;
use berth_integration::kubernetes::pod;
use berth_integration::{Endpoint, Kubernetes, SLOW, Worker, Workload};
use berth_tests::files::{self, BIN_DIR, CONF_DIR, STATE_DIR};
use berth_tests::isolate::BIN;
use berth_tests::{Outcome, eventually_within, in_parallel};
use serde_json::{Value, json};

const WEB_PORT: u16 = 8080;

/// Announces a scenario, so that a failure's output says which it was.
fn scenario(what: &str) {
    eprintln!(
        "{}: {what}",
        humantime::format_rfc3339_seconds(std::time::SystemTime::now())
    );
}

#[track_caller]
fn soon<T>(check: impl FnMut() -> Result<T>) -> T {
    eventually_within(SLOW, check)
}

/// `berth-agent WORDS` on the administrator's workstation.
fn berth_agent(cluster: &Kubernetes, words: &str) -> Outcome {
    cluster
        .api
        .try_run(&format!("{BIN}/berth-agent {words}"), "")
}

#[track_caller]
fn expect_state(cluster: &Kubernetes, node: &str, state: &str) {
    expect_reason(cluster, node, state, &[]);
}

/// Waits until `status --cluster` shows a node in `state`, for reasons that hold all of `words`.
#[track_caller]
fn expect_reason(cluster: &Kubernetes, node: &str, state: &str, words: &[&str]) {
    soon(|| {
        let overview = berth_agent(cluster, "status --cluster --output json").json();
        let mut rows = overview["nodes"].as_array().into_iter().flatten();
        let row = rows
            .find(|row| row["name"] == node)
            .with_context(|| overview.to_string())?;
        let reasons = row["reasons"].to_string();
        let explained = words.iter().all(|word| reasons.contains(word));
        ensure!(
            row["state"] == state && explained,
            "not {state} for {words:?}: {row}"
        );
        Ok(())
    });
}

fn items(cluster: &Kubernetes, path: &str) -> Result<Vec<Value>> {
    Ok(serde_json::from_value(
        cluster.api.get(path)?["items"].take(),
    )?)
}

fn agent_pods(cluster: &Kubernetes) -> Vec<Value> {
    let selector = "labelSelector=app.kubernetes.io/component=agent";
    items(
        cluster,
        &format!("/api/v1/namespaces/{NAMESPACE}/pods?{selector}"),
    )
    .unwrap()
}

fn agent_pod(cluster: &Kubernetes, worker: &Worker) -> String {
    let pods = agent_pods(cluster);
    let pod = pods
        .iter()
        .find(|pod| pod["spec"]["nodeName"] == worker.name.as_str());
    pod.expect("an agent pod")["metadata"]["name"]
        .as_str()
        .unwrap()
        .to_owned()
}

/// The agent's process id inside its machine.
fn agent_pid(worker: &Worker) -> Result<String> {
    let found = worker.exec("busybox pidof berth-agent");
    ensure!(
        found.stdout.split_whitespace().count() == 1,
        "not one agent: {found}"
    );
    Ok(found.stdout.trim().to_owned())
}

fn signal_agent(worker: &Worker, signal: &str) -> String {
    let pid = soon(|| agent_pid(worker));
    worker.exec(&format!("busybox kill -{signal} {pid}")).text();
    pid
}

fn await_rollout(cluster: &Kubernetes) {
    let timeout = SLOW.as_secs();
    cluster.api.kubectl(&format!(
        "rollout status daemonset/berth-agent -n {NAMESPACE} --timeout={timeout}s"
    ));
}

fn condition(cluster: &Kubernetes, worker: &Worker) -> Result<Value> {
    let node = cluster.api.get(&worker.path())?;
    let mut conditions = node["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    conditions
        .find(|each| each["type"] == "BerthReady")
        .cloned()
        .context("no BerthReady")
}

fn sources(cluster: &Kubernetes, worker: &Worker) -> Result<Value> {
    let node = cluster.api.get(&worker.path())?;
    let text = node["metadata"]["annotations"]["berth.cni/sources"].as_str();
    Ok(serde_json::from_str(text.context("no sources")?)?)
}

fn boot_id(worker: &Worker) -> String {
    files::read(worker.file("/proc/sys/kernel/random/boot_id"))
        .trim()
        .to_owned()
}

/// Waits until `kubectl describe OBJECT` has a line with all of `words`.
#[track_caller]
fn expect_described(cluster: &Kubernetes, object: &str, words: &[&str]) {
    soon(|| {
        let text = cluster.api.kubectl(&format!("describe {object}"));
        let found = text
            .lines()
            .any(|line| words.iter().all(|word| line.contains(word)));
        ensure!(found, "no line with {words:?} in\n{text}");
        Ok(())
    });
}

fn web_name(worker: &Worker) -> String {
    format!("web-{}", worker.name)
}

/// Starts a pod with a hostPort on every worker.
fn start_webs(cluster: &Kubernetes) {
    in_parallel(&cluster.workers, |worker| {
        cluster.run(
            &Workload::named(&web_name(worker)).host_port(WEB_PORT),
            worker,
        )
    });
}

fn web_answers(cluster: &Kubernetes, worker: &Worker) -> Result<String> {
    Endpoint {
        pod: &web_name(worker),
        address: worker.address(),
        port: WEB_PORT,
    }
    .answers(&cluster.lan)
}

/// Does `work` while a client talks to the web pods of `workers`, and requires that it loses no request.
fn under_traffic(cluster: &Kubernetes, workers: &[Worker], work: &dyn Fn()) {
    let Some((worker, others)) = workers.split_first() else {
        return work();
    };
    let web = Endpoint {
        pod: &web_name(worker),
        address: worker.address(),
        port: WEB_PORT,
    };
    web.stays_up_during(&cluster.lan, || under_traffic(cluster, others, work));
}

/// Starts a pod that is labelled as the cluster's DNS, and returns its address. It refuses connections to port 53.
fn start_dns(cluster: &Kubernetes, worker: &Worker) -> String {
    let mut dns = pod(&Workload::named("dns"), worker);
    dns["metadata"] =
        json!({"name": "dns", "namespace": "kube-system", "labels": {"k8s-app": "kube-dns"}});
    soon(|| {
        cluster
            .api
            .get("/api/v1/namespaces/kube-system/serviceaccounts/default")
    });
    cluster.api.apply(&dns);
    soon(|| {
        let mut dns = cluster.api.get("/api/v1/namespaces/kube-system/pods/dns")?;
        Ok(serde_json::from_value(dns["status"]["podIP"].take())?)
    })
}

/// What a machine holds of berth's.
fn traces(worker: &Worker) -> Vec<String> {
    let paths = [CONF_DIR, BIN_DIR, STATE_DIR]
        .into_iter()
        .flat_map(|folder| files::tree(worker.file(folder)));
    let tables = worker.run("nft list tables");
    let all = paths
        .map(|path| path.display().to_string())
        .chain(tables.lines().map(str::to_owned));
    all.filter(|each| each.contains("berth")).collect()
}

/// Requires that no Node has a label, annotation, taint or condition of berth's.
#[track_caller]
fn expect_unmarked(cluster: &Kubernetes) {
    soon(|| {
        for node in items(cluster, "/api/v1/nodes")? {
            let (metadata, conditions) = (&node["metadata"], &node["status"]["conditions"]);
            let text = json!([
                metadata["labels"],
                metadata["annotations"],
                node["spec"],
                conditions
            ])
            .to_string();
            ensure!(
                !text.to_lowercase().contains("berth"),
                "still marked: {text}"
            );
        }
        Ok(())
    });
}

/// Requires that nothing of berth's is left in the API or on `workers`.
#[track_caller]
fn expect_no_trace(cluster: &Kubernetes, workers: &[Worker]) {
    expect_unmarked(cluster);
    let kinds = "namespaces,clusterroles,clusterrolebindings,roles,rolebindings,\
                 validatingadmissionpolicies,validatingadmissionpolicybindings";
    soon(|| {
        let names = cluster
            .api
            .kubectl(&format!("get {kinds} --all-namespaces --output name"));
        let left: Vec<_> = names
            .lines()
            .filter(|name| name.contains("berth"))
            .collect();
        ensure!(left.is_empty(), "left in the API: {left:?}");
        Ok(())
    });
    for worker in workers {
        assert_eq!(traces(worker), [""; 0], "left on {}", worker.name);
    }
}
