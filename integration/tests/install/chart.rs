//! The chart, through Helm.

use std::collections::BTreeSet;
use std::path::Path;

use berth_agent::config::Config;
use berth_tests::Outcome;
use berth_tests::files::names;
use berth_tests::isolate::repository;
use serde_json::{Value, json};

use crate::{read, run};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const EVERYTHING: &str = "--set podMonitor.enabled=true,prometheusRule.enabled=true,dashboard.enabled=true \
    --set apiServer.host=192.0.2.1,uninstall.force=true,podLabels.team=net,podMonitor.labels.release=x";

pub fn template(flags: &str) -> Outcome {
    run(&format!(
        "helm template berth install/chart --kube-version 1.34.0 {flags}"
    ))
}

/// The same with a file of values, given as its text.
pub fn template_with(values: &str) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, values).unwrap();
    template(&format!("--values {}", file.path().display()))
}

struct Rendered(Vec<Value>);

impl Rendered {
    fn with(flags: &str) -> Self {
        Self(serde_saphyr::from_multiple(&template(flags).text()).expect("valid YAML"))
    }

    fn all(&self, kind: &str) -> Vec<&Value> {
        self.0
            .iter()
            .filter(|object| object["kind"] == kind)
            .collect()
    }

    fn pod(&self) -> &Value {
        &self.all("DaemonSet")[0]["spec"]["template"]["spec"]
    }

    fn config(&self) -> Config {
        let text = self.all("DaemonSet")[0]["spec"]["template"]["metadata"]["annotations"]["berth.cni/config"]
            .as_str()
            .unwrap();
        Config::parse(Path::new("the chart"), text).unwrap()
    }
}

fn presets() -> Vec<String> {
    let files = names(repository().join("install/chart/presets"));
    files.iter().map(|file| file.replace(".yaml", "")).collect()
}

fn find<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array()
        .unwrap()
        .iter()
        .find(|each| each["name"] == name)
        .expect(name)
}

#[test]
fn passes_lint() {
    for flags in ["", EVERYTHING] {
        run(&format!(
            "helm lint --strict --kube-version 1.34.0 install/chart {flags}"
        ))
        .text();
    }
}

#[test]
fn liqo_brings_its_rights_only_when_enabled() {
    for enabled in [false, true] {
        let rendered = Rendered::with(&format!("--set liqo.enabled={enabled}"));
        assert_eq!(rendered.config().liqo.enabled, enabled);
        let rules = rendered.all("ClusterRole")[0]["rules"].to_string();
        let policies = json!(rendered.all("ValidatingAdmissionPolicyBinding")).to_string();
        let has = [
            rules.contains("liqo.io"),
            rules.contains("pods"),
            policies.contains("berth-liqo"),
        ];
        assert_eq!(has, [enabled; 3]);
    }
}

#[test]
fn the_manifest_is_in_step() {
    assert!(
        run("install/render.sh").text() == read("install/berth.yaml"),
        "run `make manifest`"
    );
}

#[test]
fn versions_agree() {
    let chart: Value = serde_saphyr::from_str(&read("install/chart/Chart.yaml")).unwrap();
    assert_eq!([&chart["version"], &chart["appVersion"]], [VERSION; 2]);
    assert_eq!(run("install/version.sh").text().trim(), VERSION);
    assert!(read("install/examples/wait-for-path.yaml").contains(&format!("berth:{VERSION}\n")));
}

#[test]
fn the_release_workflow_passes_actionlint() {
    run("actionlint .github/workflows/release.yml").text();
}

#[test]
fn every_preset_mounts_the_folders_that_it_names_and_says_if_it_is_untested() {
    let schema: Value = serde_json::from_str(&read("install/chart/values.schema.json")).unwrap();
    let allowed: BTreeSet<String> =
        serde_json::from_value(schema["properties"]["preset"]["enum"].clone()).unwrap();
    assert_eq!(allowed, presets().into_iter().collect());
    for preset in presets() {
        let text = read(&format!("install/chart/presets/{preset}.yaml"));
        assert_eq!(
            text.starts_with("# Untested") && text.contains("tested: false"),
            preset != "standard"
        );
        let rendered = Rendered::with(&format!("--set preset={preset}"));
        let (pod, agent) = (rendered.pod(), &rendered.pod()["containers"][0]);
        for (volume, flag) in [
            ("cni-conf", "conf"),
            ("cni-bin", "bin"),
            ("cni-cache", "cache"),
        ] {
            let path = find(&pod["volumes"], volume)["hostPath"]["path"]
                .as_str()
                .unwrap();
            assert_eq!(find(&agent["volumeMounts"], volume)["mountPath"], path);
            assert!(
                agent["args"]
                    .as_array()
                    .unwrap()
                    .contains(&json!(format!("--cni-{flag}-dir={path}")))
            );
        }
        assert_eq!(agent["securityContext"]["privileged"], false);
        assert_eq!(
            rendered.all("ResourceQuota").len(),
            usize::from(preset == "gke")
        );
    }
}

#[test]
fn a_value_wins_over_the_preset_which_wins_over_the_standard() {
    let rendered = Rendered::with("--set preset=k3s,hostPaths.cniBin=/elsewhere");
    let path = |volume| &find(&rendered.pod()["volumes"], volume)["hostPath"]["path"];
    assert_eq!(path("cni-bin"), "/elsewhere");
    assert_eq!(path("cni-conf"), "/var/lib/rancher/k3s/agent/etc/cni/net.d");
    assert_eq!(path("netns"), "/var/run/netns");
    let selinux = Rendered::with("--set preset=rke2-selinux");
    assert_eq!(
        selinux.pod()["containers"][0]["securityContext"]["seLinuxOptions"]["type"],
        "spc_t"
    );
}

#[test]
fn bad_values_are_refused_by_name() {
    for (values, named) in [
        ("mode=mange", "mode"),
        ("preset=k4s", "preset"),
        ("hostPath.cniBin=/x", "hostPath"),
        ("hostPaths.cniBin=relative", "cniBin"),
        ("startupTaint=it's", "startupTaint"),
        ("listen.port=70000", "port"),
        ("targets[0].name=nowhere", "targets"),
        (
            "targets[0].name=a,targets[0].address=10.0.0.1,targets[0].probe=udp:53",
            "probe",
        ),
        ("routes[0].dst=10.0.0.0", "dst"),
        (
            "podMonitor.enabled=true,listen.address=127.0.0.1",
            "listen.address",
        ),
    ] {
        let outcome = template(&format!("--set {values}"));
        assert!(
            !outcome.success() && outcome.stderr.contains(named),
            "{values}: {outcome}"
        );
    }
}

#[test]
fn the_uninstall_job_runs_on_a_broken_network_and_ends_before_helm_gives_up() {
    let job = |flags| Rendered::with(flags).all("Job")[0]["spec"].clone();
    let standard = job("");
    assert!(standard["activeDeadlineSeconds"].as_u64().unwrap() < 300);
    let tolerated = standard["template"]["spec"]["tolerations"].to_string();
    assert!(
        tolerated.contains("node.kubernetes.io/not-ready") && !tolerated.contains("unreachable")
    );
    assert_eq!(
        job("--set uninstall.tolerations=null")["template"]["spec"]["tolerations"],
        json!([{"key": "berth.cni/not-ready", "operator": "Exists"}])
    );
}

#[test]
fn the_agent_reads_the_config_that_the_chart_writes() {
    assert_eq!(Rendered::with("").config().targets, None);
    assert_eq!(
        Rendered::with("--set-json targets=[]").config().targets,
        Some(Vec::new())
    );
    let config = Rendered::with(
        "--set mode=observe,hostPorts=true,startupTaint=example.com/wait \
         --set routes[0].dst=10.71.0.0/16,routes[0].mtu=1340,routes[0].priority=2000000 \
         --set targets[0].name=a,targets[0].address=fd00::1,targets[0].probe=tcp:53",
    )
    .config();
    assert_eq!((config.mode.as_str(), config.host_ports), ("observe", true));
    assert_eq!(config.startup_taint.as_deref(), Some("example.com/wait"));
    assert_eq!((config.routes.len(), config.targets.unwrap().len()), (1, 1));
}

#[test]
fn pods_may_be_listed_only_where_targets_are() {
    let target = |name, namespace| json!({"name": name, "pods": {"namespace": namespace, "selector": "a=b"}});
    for (targets, namespaces) in [
        (Value::Null, vec!["kube-system"]),
        (json!([]), vec![]),
        (json!([target("a", "vpn"), target("b", "vpn")]), vec!["vpn"]),
    ] {
        let rendered = Rendered::with(&format!("--no-hooks --set-json targets={targets}"));
        let roles = rendered.all("Role");
        assert_eq!(
            Vec::from_iter(roles.iter().map(|role| &role["metadata"]["namespace"])),
            namespaces
        );
        assert!(
            !rendered.all("ClusterRole")[0]["rules"]
                .to_string()
                .contains("pods")
        );
    }
}

#[test]
fn metrics_leave_the_node_only_for_a_pod_monitor() {
    let listen = |rendered: &Rendered| {
        find(&rendered.pod()["containers"][0]["env"], "BERTH_LISTEN")["value"].clone()
    };
    assert_eq!(listen(&Rendered::with("")), "127.0.0.1:19780");
    let rendered = Rendered::with(EVERYTHING);
    assert_eq!(listen(&rendered), "0.0.0.0:19780");
    let agents = &rendered.all("DaemonSet")[0]["spec"]["selector"];
    assert_eq!(&rendered.all("PodMonitor")[0]["spec"]["selector"], agents);
    let rules: Value = serde_saphyr::from_str(&read("install/chart/files/alerts.yaml")).unwrap();
    assert_eq!(rendered.all("PrometheusRule")[0]["spec"], rules);
    let dashboard = rendered
        .0
        .iter()
        .find_map(|object| object["data"]["berth.json"].as_str());
    assert_eq!(
        dashboard.unwrap().trim(),
        read("install/chart/files/dashboard.json").trim()
    );
}
