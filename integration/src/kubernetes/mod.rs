//! Real Kubernetes: a control plane, and machines as its workers. There is no cluster DNS.

pub mod chart;
mod control_plane;
mod worker;

use std::time::Duration;

use berth_tests::{Kind, POD_PORT, eventually_within, in_parallel, isolated_for};
use serde_json::{Value, json};

pub use self::control_plane::{ControlPlane, proxy_address};
pub use self::worker::{Proxy, Worker};
use crate::SLOW;
use crate::containerd::Release;
use crate::machine::{Lan, cgroup};
use crate::primary::{Primary, Replayed};
use crate::vm;
use crate::workload::{IMAGE, REPORTS, REPORTS_MOUNT, Workload};

/// The administrator's; machines see it too.
pub const KUBECONFIG: &str = "/run/rig/shared/admin.conf";
pub const SERVICE_CIDR: &str = "10.96.0.0/16";
const PROGRAMS: &str = "/run/rig/tools/kubernetes/bin";

/// As [`isolated_for`], for a case that starts [`Kubernetes`].
pub fn isolated_cluster(limit: Duration, body: impl FnOnce()) {
    // From outside: the case itself cannot name the processes that have to move.
    cgroup::delegate().expect("preparing cgroups for kubelet");
    isolated_for(limit, body);
}

pub struct Kubernetes {
    /// `n1`, `n2` and so on. They take turns at kube-proxy's modes, iptables first, and at
    /// containerd 2, 1.6 and 1.7.
    pub workers: Vec<Worker>,
    pub api: ControlPlane,
    pub primary: Box<dyn Primary>,
    pub lan: Lan,
}

impl Kubernetes {
    /// A cluster of Ready workers on a stand-in for the primary.
    pub fn start(kind: Kind, workers: u8) -> Self {
        Self::start_with(
            Box::new(Replayed {
                kind,
                machines: workers,
            }),
            workers,
            &[],
        )
    }

    /// The same on any primary, with more flags for the API server.
    pub fn start_with(primary: Box<dyn Primary>, workers: u8, api_flags: &[String]) -> Self {
        let (lan, api) = if vm::is_guest() {
            (Lan::join(), ControlPlane::join())
        } else {
            (Lan::create(), ControlPlane::start(api_flags))
        };
        primary.prepare(&api);
        let workers = in_parallel(0..workers, |index| {
            let worker = Worker {
                machine: lan.machine(index + 1),
                proxy: [Proxy::Iptables, Proxy::Nftables][usize::from(index % 2)],
                release: [Release::V2, Release::V1_6, Release::V1_7][usize::from(index % 3)],
            };
            worker.register(&api, &[]);
            worker
        });
        let cluster = Self {
            workers,
            api,
            primary,
            lan,
        };
        in_parallel(&cluster.workers, |worker| cluster.bring_up(worker));
        let account = "/api/v1/namespaces/default/serviceaccounts/default";
        eventually_within(SLOW, || cluster.api.get(account));
        cluster
    }

    /// Starts the primary and the services on a worker that has just booted, and waits for Ready.
    pub fn bring_up(&self, worker: &Worker) {
        self.primary.start(worker);
        worker.start_services();
        worker.expect_ready(&self.api);
    }

    /// Runs a pod on `worker`, and returns its address once it is Ready.
    #[track_caller]
    pub fn run(&self, workload: &Workload, worker: &Worker) -> String {
        self.api.apply(&pod(workload, worker));
        self.pod_address(&workload.name)
    }

    /// Waits until a pod of the default namespace is Ready, and returns its address.
    #[track_caller]
    pub fn pod_address(&self, name: &str) -> String {
        let path = format!("/api/v1/namespaces/default/pods/{name}");
        eventually_within(SLOW, || {
            self.api.condition(&path, "Ready")?;
            Ok(serde_json::from_value(
                self.api.get(&path)?["status"]["podIP"].take(),
            )?)
        })
    }
}

/// A Pod that is bound to `worker` and labelled `app` with its name.
pub fn pod(workload: &Workload, worker: &Worker) -> Value {
    let mut pod = template(workload);
    pod["apiVersion"] = "v1".into();
    pod["kind"] = "Pod".into();
    pod["metadata"]["name"] = workload.name.as_str().into();
    pod["spec"]["nodeName"] = worker.name.as_str().into();
    pod
}

/// A DaemonSet that tolerates no taint of berth's.
pub fn daemon_set(workload: &Workload) -> Value {
    json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": workload.name},
        "spec": {"selector": {"matchLabels": {"app": workload.name}}, "template": template(workload)},
    })
}

fn template(workload: &Workload) -> Value {
    let port = |port| json!({"containerPort": POD_PORT, "hostPort": port});
    json!({
        "metadata": {"labels": {"app": workload.name}},
        "spec": {
            "hostname": workload.name,
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": false,
            "volumes": [{"name": "reports", "hostPath": {"path": REPORTS}}],
            "containers": [{
                "name": "main", "image": IMAGE, "imagePullPolicy": "Never",
                "command": workload.command,
                "ports": Vec::from_iter(workload.host_port.map(port)),
                "volumeMounts": [{"name": "reports", "mountPath": REPORTS_MOUNT}],
            }],
        },
    })
}
