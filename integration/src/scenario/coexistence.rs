//! berth beside a running primary and kube-proxy, on two workers that each have a pod with a
//! hostPort. Every method asserts.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use berth_tests::poll::stretched;
use berth_tests::{
    LOCALHOST, Outcome, POD_PORT, Proto, Running, eventually, eventually_within, in_parallel,
    settles,
};
use serde_json::json;

use super::HOST_PORT;
use crate::SLOW;
use crate::berth::{Berth, REMOTE_NETWORK, routing_and_watching};
use crate::kubernetes::{Kubernetes, Worker};
use crate::load::Endpoint;
use crate::primary::Primary;
use crate::workload::Workload;

/// Longer than the agent's resync, flannel's, and Felix's as the lab sets it.
const RESYNCS: Duration = Duration::from_secs(12);

pub struct Coexistence {
    pub cluster: Kubernetes,
    /// The name and the address of each worker's pod.
    pods: Vec<(String, String)>,
}

impl Coexistence {
    /// The pods start under portmap.
    pub fn prepare(primary: Box<dyn Primary>) -> Self {
        let cluster = Kubernetes::start_with(primary, 2, &[]);
        let mut lab = Self {
            cluster,
            pods: Vec::new(),
        };
        lab.start_pods("before");
        lab
    }

    /// Replaces the pods with new ones on the same hostPort.
    pub fn start_pods(&mut self, name: &str) {
        self.cluster
            .api
            .kubectl("delete pods --all --grace-period=1");
        self.pods = in_parallel(&self.cluster.workers, |worker| {
            let workload = Workload::named(&format!("{name}-{}", worker.name)).host_port(HOST_PORT);
            let address = self.cluster.run(&workload, worker);
            (workload.name, address)
        });
    }

    /// Requires that both hostPorts answer every request from outside while `work` is done.
    pub fn without_loss(&self, work: impl FnOnce()) {
        let lan = &self.cluster.lan;
        self.mapped(0)
            .stays_up_during(lan, || self.mapped(1).stays_up_during(lan, work));
    }

    pub fn install_berth(&self) {
        self.without_loss(|| {
            for (index, worker) in self.workers() {
                Berth(worker).start_in_cluster(&routing_and_watching(&self.pods[1 - index].1));
            }
            self.expect_healthy();
        });
    }

    /// Each agent maps the port, proves the source that the other worker's pod sees, and has no
    /// complaint.
    pub fn expect_healthy(&self) {
        for (index, worker) in self.workers() {
            let (pod, address) = &self.pods[1 - index];
            let seen = eventually(|| {
                Endpoint {
                    pod,
                    address,
                    port: POD_PORT,
                }
                .answers(worker)
            });
            eventually_within(SLOW / 3, || {
                Berth(worker).maps(HOST_PORT)?;
                let status = Berth(worker).status()?;
                let path = &status["paths"][0];
                ensure!(
                    status["ready"] == true && status["degraded"] == false,
                    "{status:#}"
                );
                ensure!(
                    path["ready"] == true && path["source"] == *seen,
                    "not {seen}: {status:#}"
                );
                Ok(())
            });
        }
    }

    /// Tells the agents of the pods that replaced their targets.
    pub fn retarget(&self) {
        for (index, worker) in self.workers() {
            Berth(worker).configure(&routing_and_watching(&self.pods[1 - index].1));
        }
    }

    /// From outside, from the node, by 127.0.0.1, from the other node and its pod, and by hairpin.
    pub fn expect_every_caller_answered(&self) {
        for (index, worker) in self.workers() {
            let (mapped, other) = (self.mapped(index), 1 - index);
            let lan = &self.cluster.lan;
            assert_eq!(eventually(|| mapped.answers(lan)), lan.address());
            eventually(|| mapped.answers(worker));
            eventually(|| {
                Endpoint {
                    address: LOCALHOST,
                    ..mapped
                }
                .answers(worker)
            });
            eventually(|| mapped.answers(&self.cluster.workers[other]));
            eventually(|| self.ask_from_pod(other, mapped));
            eventually(|| self.ask_from_pod(index, mapped));
        }
    }

    pub fn expect_pod_routes(&self, wanted: bool) {
        for (pod, _) in &self.pods {
            eventually(|| {
                let routes = self.cluster.api.kubectl(&format!("exec {pod} -- ip route"));
                ensure!(
                    routes.contains(REMOTE_NETWORK) == wanted,
                    "{pod} has:\n{routes}"
                );
                Ok(())
            });
        }
    }

    /// A policy that admits only the other worker's pod denies a caller through the hostPort too.
    pub fn expect_policy_enforced(&self) {
        let (api, lan) = (&self.cluster.api, &self.cluster.lan);
        api.apply(&json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": {"name": "pods-only"},
            "spec": {"podSelector": {}, "ingress": [{"from": [{"podSelector": {}}]}]},
        }));
        for (index, worker) in self.workers() {
            settles(|| {
                let answer = lan.ask(Proto::Tcp, worker.address(), HOST_PORT);
                ensure!(answer.is_err(), "the policy let {answer:?} through");
                Ok(())
            });
            let (pod, address) = &self.pods[index];
            eventually(|| {
                self.ask_from_pod(
                    1 - index,
                    Endpoint {
                        pod,
                        address,
                        port: POD_PORT,
                    },
                )
            });
            Berth(worker)
                .maps(HOST_PORT)
                .expect("only the policy denies the caller");
        }
        api.kubectl("delete networkpolicy pods-only");
        for (index, _) in self.workers() {
            eventually(|| self.mapped(index).answers(lan));
        }
    }

    /// Once both have repaired what they own, neither undoes the other: no rule or route changes.
    pub fn expect_peace_after_repairs(&self) {
        for (index, worker) in self.workers() {
            worker.nft("delete table inet berth");
            worker.try_run(&["ip", "route", "del", &self.pods[index].1], "");
        }
        self.expect_every_caller_answered();
        in_parallel(&self.cluster.workers, |worker| {
            eventually_within(RESYNCS * 3, || {
                // Handles show a rule that was removed and put back.
                let rules = || worker.run("nft --handle --stateless list ruleset");
                let before = rules();
                worker.spawn("monitor", "ip -4 monitor route");
                sleep(stretched(RESYNCS));
                let changes = worker.log("monitor");
                worker.stop("monitor");
                ensure!(
                    changes.is_empty(),
                    "routes change on {}:\n{changes}",
                    worker.name
                );
                ensure!(before == rules(), "rules change on {}", worker.name);
                Ok(())
            });
        });
        self.expect_healthy();
    }

    /// What `doctor` says of each worker.
    pub fn examine(&self) -> Vec<Outcome> {
        let doctor = |worker: &Worker| Berth(worker).command("doctor");
        self.cluster.workers.iter().map(doctor).collect()
    }

    pub fn uninstall_berth(&self) {
        self.without_loss(|| {
            for worker in &self.cluster.workers {
                Berth(worker).stop();
                Berth(worker).command("uninstall").text();
                assert!(!worker.ruleset().contains("berth"));
            }
        });
    }

    fn workers(&self) -> impl Iterator<Item = (usize, &Worker)> {
        self.cluster.workers.iter().enumerate()
    }

    fn mapped(&self, index: usize) -> Endpoint<'_> {
        let (pod, address) = (&self.pods[index].0, self.cluster.workers[index].address());
        Endpoint {
            pod,
            address,
            port: HOST_PORT,
        }
    }

    fn ask_from_pod(&self, index: usize, Endpoint { pod, address, port }: Endpoint) -> Result<()> {
        let (caller, mut kubectl) = (&self.pods[index].0, self.cluster.api.command("kubectl"));
        let script = format!("echo | timeout 3 nc {address} {port}");
        let outcome = Running::start(
            kubectl.args(["exec", caller, "--", "sh", "-c", &script]),
            "",
        )
        .wait();
        ensure!(
            outcome.stdout.ends_with(pod),
            "from {caller} to {address}:{port}: {outcome}"
        );
        Ok(())
    }
}
