//! `doctor` and `reset`. Each fault is staged on a node that was clean just before, and where the
//! remedy is a command, running it must leave the node clean again.

mod attribution;
mod cidrs;
mod configs;
mod filtering;
mod host;
mod leftovers;
mod output;
mod pods;
mod reset;
mod scale;
mod switch;

use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::process::Command;

use berth_tests::*;
use serde_json::Value;

const RANGES: [&str; 4] = [
    "--pod-cidr",
    primary::POD_CIDR,
    "--service-cidr",
    "10.96.0.0/16",
];

/// A process with this command line, as a stand-in for a daemon.
fn daemon(title: &str) -> Running {
    daemon_with(title, &[])
}

fn daemon_with(title: &str, environment: &[(&str, &str)]) -> Running {
    let running = Running::start(
        Command::new("sleep")
            .arg0(title)
            .arg("1000")
            .envs(environment.iter().copied()),
        "",
    );
    eventually(|| {
        anyhow::ensure!(files::read(format!("/proc/{}/cmdline", running.pid())).starts_with(title));
        Ok(())
    });
    running
}

fn daemon_of(kind: Kind) -> Running {
    daemon(match kind.name() {
        "calico" => "calico-node -felix",
        "kindnet" => "/bin/kindnetd",
        "weave" => "/home/weave/weaver",
        _ => "/opt/bin/flanneld",
    })
}

/// A node whose primary is up, with a pod that has hostPort 8080 from the real portmap.
struct Healthy {
    cluster: Cluster,
    primary: StandIn,
    daemon: Running,
    web: Sandbox,
}

impl Deref for Healthy {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Healthy {
    #[track_caller]
    fn boot(kind: Kind) -> Self {
        let cluster = Cluster::boot();
        let mut primary = cluster.primary(kind);
        primary.finish();
        let web = start_pod(&cluster, "web", 8080);
        if kind == Kind::Weave {
            // The rig's Weave pods sit behind that bridge; real ones sit on it.
            cluster.ip(&format!(
                "link set {} master weave; link del cni0; addr add 10.244.0.1/16 dev weave",
                web.veth
            ));
        }
        let node = Self {
            cluster,
            primary,
            daemon: daemon_of(kind),
            web,
        };
        expect_clean();
        node
    }
}

fn start_pod(node: &Node, name: &str, port: u16) -> Sandbox {
    let pod = Runtime::default().run(node.pod(name).ports([tcp(port)]));
    node.ip(&format!("link set {} mtu 1450", pod.veth));
    pod
}

/// Runs the agent with no Kubernetes credentials.
fn run(words: &[&str]) -> Outcome {
    Running::start(
        agent::bare_command(words).env("KUBECONFIG", "/run/rig/none"),
        "",
    )
    .wait()
}

#[track_caller]
fn doctor_with(words: &[&str]) -> Value {
    let outcome = run(&[&["doctor", "--output", "json"], words].concat());
    let report = outcome.json();
    assert_eq!(report["healthy"], outcome.success(), "{outcome}");
    report
}

#[track_caller]
fn doctor() -> Value {
    doctor_with(&RANGES)
}

fn codes(report: &Value) -> Vec<&str> {
    let findings = report["findings"].as_array().expect("findings");
    findings
        .iter()
        .map(|finding| finding["code"].as_str().expect("a code"))
        .collect()
}

#[track_caller]
fn expect_clean() {
    let report = doctor();
    assert!(
        codes(&report).is_empty() && report["healthy"] == true,
        "{report:#}"
    );
}

struct Finding(Value);

/// Requires that `code` is the one finding, and that its evidence holds `evidence`.
#[track_caller]
fn expect_only(code: &str, evidence: &str) -> Finding {
    let report = doctor();
    assert_eq!(codes(&report), [code], "{report:#}");
    let finding = Finding(report["findings"][0].clone());
    assert!(
        finding.text("evidence").contains(evidence),
        "no {evidence:?} in {:#}",
        finding.0
    );
    assert_eq!(report["healthy"], finding.text("severity") == "info");
    finding
}

impl Finding {
    fn text(&self, field: &str) -> &str {
        self.0[field].as_str().expect("a finding's field")
    }

    /// Runs the remedy as a script, up to the prose that may follow it, and requires a clean node.
    #[track_caller]
    fn remedy(&self) {
        let remedy = self.text("remedy");
        let script = remedy
            .rsplit(": ")
            .next()
            .and_then(|rest| rest.split(", ").next())
            .expect("a remedy");
        let script = script.replace("berth-agent reset", "berth-agent reset --yes");
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", &script])
            .env("PATH", format!("{}:{}", isolate::BIN, isolate::PATH));
        Running::start(&mut shell, "").wait().text();
        expect_clean();
    }
}

/// Why `check` did not run, which must then not count as passed.
#[track_caller]
fn gap(report: &Value, check: &str) -> String {
    assert!(
        !report["passed"]
            .as_array()
            .expect("passed")
            .contains(&check.into()),
        "{report:#}"
    );
    let mut gaps = report["notChecked"].as_array().expect("notChecked").iter();
    let gap = gaps
        .find(|gap| gap["check"] == check)
        .unwrap_or_else(|| panic!("{check} ran: {report:#}"));
    gap["reason"].as_str().expect("a reason").to_owned()
}

/// Everything on the node that `doctor` and `reset` could change, a line for each thing.
fn inventory(node: &Host) -> Vec<String> {
    let mut listed = String::new();
    for command in [
        "ip -o link",
        "ip -4 -o addr",
        "ip -4 route show table all",
        "ip rule",
        "nft -s list ruleset",
        "ipset list -n",
    ] {
        listed += &node.run(command);
    }
    // Listing a legacy table would make it.
    for table in files::read("/proc/self/net/ip_tables_names").lines() {
        listed += &node.run(&format!("iptables-legacy -t {table} -S"));
    }
    let folders = [
        "/etc/cni",
        "/opt/cni",
        "/var/lib",
        "/var/log/calico",
        "/run/flannel",
        "/run/calico",
        "/run/berth",
    ];
    let paths = folders
        .into_iter()
        .flat_map(files::tree)
        .filter(|path| !path.starts_with("/var/lib/berth/backup"));
    // A link's carrier settles in its own time.
    for state in ["NO-CARRIER,", ",LOWER_UP", " linkdown"] {
        listed = listed.replace(state, "");
    }
    let lines = listed.lines().map(|line| {
        line.split(" qdisc ")
            .next()
            .unwrap_or(line)
            .trim()
            .to_owned()
    });
    let mut lines: Vec<_> = lines
        .chain(paths.map(|path| path.display().to_string()))
        .collect();
    lines.sort();
    lines
}

/// Covers a file of the kernel's that a namespace cannot change.
fn pretend(path: &str, contents: &str) {
    let stand_in = format!("/run/rig/pretend{path}");
    let is_new = !std::path::Path::new(&stand_in).exists();
    files::write(&stand_in, contents);
    if is_new {
        isolate::bind(stand_in, path);
    }
}

macro_rules! healthy {
    ($($name:ident: $kind:ident),*) => {$(
        #[test]
        fn $name() {
            isolated(|| {
                let node = Healthy::boot(Kind::$kind);
                node.client.expect(&node.web, NODE, 8080);
                let before = inventory(&node);
                assert_eq!(doctor()["primary"], Kind::$kind.name());
                assert_eq!(inventory(&node), before);
            });
        }
    )*};
}

healthy!(
    healthy_flannel: Flannel, healthy_flannel_host_gw: FlannelHostGw, healthy_canal: Canal,
    healthy_calico_vxlan: CalicoVxlan, healthy_calico_ipip: CalicoIpip, healthy_calico_no_encap: CalicoNoEncap,
    healthy_kindnet: Kindnet, healthy_weave: Weave
);

#[test]
fn healthy_bridge_cilium_and_multus() {
    isolated(|| {
        let node = Node::boot();
        for (sample, primary) in [
            ("bridge", "bridge"),
            ("cilium", "cilium"),
            ("multus-thin", "flannel"),
            ("multus-thick", "flannel"),
        ] {
            files::install_sample(sample, files::CONF_DIR, files::BIN_DIR);
            let pod = (primary != "flannel").then(|| Runtime::default().run(node.pod(sample)));
            if pod.is_none() {
                files::write("/run/flannel/subnet.env", "FLANNEL_NETWORK=10.244.0.0/16\n");
            }
            expect_clean();
            assert_eq!(doctor()["primary"], primary);
            pod.inspect(Sandbox::stop);
            node.try_run(&["ip", "link", "del", "cni0"], "");
            std::fs::remove_dir_all(files::CONF_DIR).unwrap();
        }
    });
}

#[test]
fn healthy_with_berth_installed() {
    isolated(|| {
        let node = Healthy::boot(Kind::CalicoVxlan);
        agent::run(&["install"]).text();
        let db = start_pod(&node, "db", 5432);
        node.client.expect(&db, NODE, 5432);
        expect_clean();
    });
}
