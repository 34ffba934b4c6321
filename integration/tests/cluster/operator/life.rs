//! From a trial on one node to `helm uninstall`, on a cluster that enforces Pod Security.

use berth_integration::{Kubernetes, Replayed, SLOW, isolated_cluster};
use berth_tests::Kind;
use berth_tests::files::{self, CONF_DIR};
use serde_json::json;

use super::*;

const ADMISSION: &str = "/run/rig/admission.json";
const AUDIT_POLICY: &str = "/run/rig/audit-policy.json";
/// Every write by an agent, a line each.
pub const AUDIT_LOG: &str = "/run/rig/audit.log";
const TAINT: &str = "example.com/network-pending";

#[test]
fn from_trial_to_uninstall() {
    isolated_cluster(SLOW * 6, || {
        let cluster = &strict_cluster();
        let [n1, n2] = &cluster.workers[..] else {
            panic!("two workers")
        };
        cluster.import_berth();
        start_webs(cluster);
        let dns = start_dns(cluster, n2);
        under_traffic(cluster, &cluster.workers, &|| {
            observes_everywhere(cluster, &dns);
            manages_one_node(cluster, n1, n2);
            upgrades_to_manage_all(cluster);
        });
        the_images_programs_run(cluster, n1);
        access::is_confined(cluster, n1, n2, TAINT);
        signals::an_idle_agent_writes_nothing(cluster);
        signals::follows_the_targets_pod(cluster, n1, n2);
        ports::share_a_number(cluster);
        ports::yield_to_a_service(cluster);
        signals::an_outage_of_the_primary_shows(cluster, n1, TAINT);
        signals::repairs_show_on_the_pod(cluster, n2);
        signals::an_outage_of_the_api_stops_nothing(cluster, n1);
        signals::a_new_agent_waits_for_its_mode(cluster, n2);

        scenario("helm uninstall");
        under_traffic(cluster, &cluster.workers, &|| {
            cluster.api.helm("uninstall berth --namespace kube-system");
            expect_no_trace(cluster, &cluster.workers);
        });
        ports::are_still_shared(cluster);
    });
}

/// Namespaces are `restricted` unless labelled otherwise, and there is a virtual node.
fn strict_cluster() -> Kubernetes {
    let admission = json!({
        "apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration",
        "plugins": [{"name": "PodSecurity", "configuration": {
            "apiVersion": "pod-security.admission.config.k8s.io/v1", "kind": "PodSecurityConfiguration",
            "defaults": {"enforce": "restricted"},
            "exemptions": {"namespaces": ["default", "kube-system"]},
        }}],
    });
    let audit = json!({
        "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
        "rules": [{
            "level": "Metadata", "verbs": ["create", "update", "patch", "delete"],
            "users": [format!("system:serviceaccount:{NAMESPACE}:berth-agent")],
        }],
    });
    files::write(ADMISSION, admission.to_string());
    files::write(AUDIT_POLICY, audit.to_string());
    let flags = [
        format!("--admission-control-config-file={ADMISSION}"),
        format!("--audit-policy-file={AUDIT_POLICY} --audit-log-path={AUDIT_LOG}"),
    ];
    let cluster = Kubernetes::start_with(
        Box::new(Replayed {
            kind: Kind::Flannel,
            machines: 2,
        }),
        2,
        &flags,
    );
    let elsewhere = cluster.api.try_run(
        "kubectl run x --image=x -n kube-public --dry-run=server",
        "",
    );
    assert!(
        elsewhere.stderr.contains("violates PodSecurity"),
        "{elsewhere}"
    );
    cluster.api.apply(&json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": "remote", "labels": {"kubernetes.io/os": "linux", "liqo.io/type": "virtual-node"}},
    }));
    cluster
}

fn observes_everywhere(cluster: &Kubernetes, dns: &str) {
    scenario("install in observe mode");
    let before = berth_agent(cluster, "status --cluster");
    assert!(
        !before.success() && before.stdout.contains("No node has an agent"),
        "{before}"
    );
    cluster.install_berth("--set mode=observe --wait");
    for worker in &cluster.workers {
        expect_state(cluster, &worker.name, "Observing");
        assert_eq!(condition(cluster, worker).unwrap()["status"], "False");
        let outside_run = traces(worker)
            .into_iter()
            .filter(|trace| !trace.contains(STATE_DIR));
        assert_eq!(Vec::from_iter(outside_run), [""; 0]);
    }
    expect_state(cluster, "remote", "NotInstalled");
    assert_eq!(agent_pods(cluster).len(), 2);
    signals::expect_path(cluster, &cluster.workers[0], "dns", dns);
    soon(|| {
        let overview = berth_agent(cluster, "status --cluster");
        ensure!(overview.success(), "{overview}");
        eprintln!("{}", overview.stdout);
        Ok(())
    });
}

fn manages_one_node(cluster: &Kubernetes, chosen: &Worker, other: &Worker) {
    scenario("manage one node by its label");
    let label = |worker: &Worker, mode| {
        cluster
            .api
            .kubectl(&format!("label node {} berth.cni/mode={mode}", worker.name));
    };
    label(chosen, "manage");
    label(other, "mange");
    expect_state(cluster, &chosen.name, "Ready");
    expect_described(
        cluster,
        &format!("node {}", chosen.name),
        &["NetworkReady", "berth-agent"],
    );
    expect_described(
        cluster,
        &format!("pod {}", web_name(chosen)),
        &["Adopted", "berth-agent"],
    );
    expect_reason(cluster, &other.name, "Observing", &["mange"]);
    assert_eq!(files::names(other.file(CONF_DIR)), ["10-flannel.conflist"]);
    assert_eq!(
        files::names(chosen.file(CONF_DIR)),
        ["01-berth.conflist", "10-flannel.conflist"]
    );
}

fn upgrades_to_manage_all(cluster: &Kubernetes) {
    scenario("upgrade to manage mode");
    let old_pod = agent_pod(cluster, &cluster.workers[0]);
    let targets =
        json!([{"name": "gateway", "pods": {"namespace": "default", "selector": "app=gateway"}}]);
    cluster.install_berth(&format!(
        "--set startupTaint={TAINT},updateStrategy.rollingUpdate.maxUnavailable=2 --set-json targets={targets}"
    ));
    await_rollout(cluster);
    assert_ne!(agent_pod(cluster, &cluster.workers[0]), old_pod);
    cluster.api.kubectl("label nodes --all berth.cni/mode-");
    for worker in &cluster.workers {
        // The target has no pod yet.
        expect_reason(cluster, &worker.name, "Degraded", &["gateway"]);
        assert_eq!(condition(cluster, worker).unwrap()["status"], "True");
        expect_described(cluster, &format!("pod {}", web_name(worker)), &["Adopted"]);
    }
}

fn the_images_programs_run(cluster: &Kubernetes, worker: &Worker) {
    scenario("the programs in the image");
    let pod = agent_pod(cluster, worker);
    for (line, printed) in [
        ("berth-agent status --output json", "01-berth.conflist"),
        ("nft list tables", "inet berth"),
        ("iptables-nft-save", "-j MASQUERADE"),
        (
            "ip6tables-legacy --match multiport --help",
            "--destination-ports",
        ),
    ] {
        let outcome = cluster
            .api
            .try_run(&format!("kubectl exec -n {NAMESPACE} {pod} -- {line}"), "");
        assert!(outcome.stdout.contains(printed), "{line}: {outcome}");
    }
}
