//! What Kubernetes expects of hostPorts, in both of kube-proxy's modes.

use anyhow::ensure;
use berth_tests::{POD_PORT, Proto};

use super::*;

const SHARED_PORT: u16 = 54323;

/// Each pod's name, hostIP and protocol.
fn claims(worker: &Worker) -> [(String, &str, Proto); 3] {
    [
        ("a", "127.0.0.1", Proto::Tcp),
        ("b", worker.address(), Proto::Tcp),
        ("c", worker.address(), Proto::Udp),
    ]
    .map(|(name, address, proto)| (format!("{name}-{}", worker.name), address, proto))
}

/// The conformance rule: pods may share a hostPort if the hostIP or the protocol differs.
pub fn share_a_number(cluster: &Kubernetes) {
    scenario("one hostPort, three pods");
    in_parallel(&cluster.workers, |worker| {
        for (name, address, proto) in claims(worker) {
            let mut pod = pod(&Workload::named(&name), worker);
            pod["spec"]["containers"][0]["ports"] = json!([{
                "containerPort": POD_PORT, "hostPort": SHARED_PORT,
                "hostIP": address, "protocol": proto.name().to_uppercase(),
            }]);
            cluster.api.apply(&pod);
        }
    });
    are_still_shared(cluster);
    for worker in &cluster.workers {
        assert!(
            worker
                .run("nft list table inet berth")
                .contains(&SHARED_PORT.to_string())
        );
    }
}

pub fn are_still_shared(cluster: &Kubernetes) {
    for worker in &cluster.workers {
        for (name, address, proto) in claims(worker) {
            soon(|| {
                let answer = worker.ask(proto, address, SHARED_PORT)?;
                ensure!(answer.who == name, "{} answered for {name}", answer.who);
                Ok(())
            });
        }
    }
}

pub fn yield_to_a_service(cluster: &Kubernetes) {
    scenario("a Service on a hostPort's address and port");
    let addresses: Vec<&str> = cluster
        .workers
        .iter()
        .map(|worker| worker.address())
        .collect();
    cluster.api.apply(&json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "rival"},
        "spec": {
            "selector": {"app": "gateway"}, "externalIPs": addresses,
            "ports": [{"port": WEB_PORT, "targetPort": POD_PORT}],
        },
    }));
    for address in addresses {
        soon(|| {
            Endpoint {
                pod: "gateway",
                address,
                port: WEB_PORT,
            }
            .answers(&cluster.lan)
        });
    }
    cluster.api.kubectl("delete service rival");
    for worker in &cluster.workers {
        soon(|| web_answers(cluster, worker));
    }
}
