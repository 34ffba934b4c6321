//! A machine as a Kubernetes node.

use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::time::Duration;

use berth_tests::poll::stretched;
use berth_tests::primary::POD_CIDR;
use berth_tests::{eventually_within, files};
use serde_json::json;

use super::{ControlPlane, KUBECONFIG, PROGRAMS};
use crate::SLOW;
use crate::containerd::{Containerd, Release};
use crate::machine::Machine;

const KUBELET_CONFIG: &str = "/etc/kubernetes/kubelet.json";

const STATUS_PERIOD: Duration = Duration::from_secs(2);

/// kube-proxy's mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    Iptables,
    Nftables,
}

pub struct Worker {
    pub machine: Machine,
    pub proxy: Proxy,
    pub release: Release,
}

impl Deref for Worker {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl DerefMut for Worker {
    fn deref_mut(&mut self) -> &mut Machine {
        &mut self.machine
    }
}

impl Worker {
    /// The API path of its Node.
    pub fn path(&self) -> String {
        format!("/api/v1/nodes/{}", self.name)
    }

    /// Creates its Node, with its pod subnet and a `NoSchedule` taint for each key in `taints`.
    pub fn register(&self, api: &ControlPlane, taints: &[&str]) {
        let subnet = format!("10.244.{}.0/24", self.site.number);
        let taint = |key| json!({"key": key, "effect": "NoSchedule"});
        api.apply(&json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": self.name},
            "spec": {"podCIDR": subnet, "taints": Vec::from_iter(taints.iter().map(taint))},
        }));
    }

    /// Deletes its Node and its pods. It should be halted.
    pub fn deregister(&self, api: &ControlPlane) {
        let name = &self.name;
        api.kubectl(&format!("delete node {name} --wait=false"));
        api.kubectl(&format!(
            "delete pods --all-namespaces --field-selector spec.nodeName={name} --force --wait=false"
        ));
    }

    /// Starts containerd, kubelet and kube-proxy, as daemons of those names.
    pub fn start_services(&self) {
        Containerd::start(self, self.release);
        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs", "failCgroupV1": false, "failSwapOn": false,
            "oomScoreAdj": 0, "resolvConf": "",
            "nodeStatusUpdateFrequency": format!("{}s", stretched(STATUS_PERIOD).as_secs()),
            "nodeStatusReportFrequency": "5m",
            "localStorageCapacityIsolation": false, "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "10Mi"},
        });
        files::write(self.file(KUBELET_CONFIG), config.to_string());
        let common = format!("--kubeconfig={KUBECONFIG}");
        let (address, mode) = (self.address(), format!("{:?}", self.proxy).to_lowercase());
        self.spawn(
            "kubelet",
            &format!("{PROGRAMS}/kubelet {common} --config={KUBELET_CONFIG} --node-ip={address}"),
        );
        // With no maximum it leaves the kernel-wide size of conntrack alone.
        self.spawn(
            "kube-proxy",
            &format!(
                "{PROGRAMS}/kube-proxy {common} --proxy-mode={mode} --cluster-cidr={POD_CIDR}
                 --bind-address={address} --conntrack-max-per-core=0 --oom-score-adj=0"
            ),
        );
    }

    /// Waits until its Node is Ready in this boot.
    #[track_caller]
    pub fn expect_ready(&self, api: &ControlPlane) {
        let boot = files::read(self.file("/proc/sys/kernel/random/boot_id"));
        eventually_within(SLOW, || {
            let reported = &api.get(&self.path())?["status"]["nodeInfo"]["bootID"];
            anyhow::ensure!(reported == boot.trim(), "{} has not reported", self.name);
            api.condition(&self.path(), "Ready")
        });
    }

    /// Loads an OCI archive that lies in [`SHARED`](crate::machine::SHARED).
    pub fn import(&self, archive: &Path) {
        self.release.import(self, archive);
    }
}
