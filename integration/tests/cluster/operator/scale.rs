//! An agent's cost does not depend on the number of Nodes.

use std::thread::sleep;
use std::time::Duration;

use anyhow::ensure;
use berth_integration::isolated_cluster;
use berth_tests::Kind;

use super::*;

const NODES: usize = 5000;
/// How long each agent is watched, from its start.
const WINDOW: Duration = Duration::from_secs(30);

#[derive(Debug)]
struct Cost {
    peak_rss_kib: u64,
    bytes_from_api: u64,
}

#[test]
#[ignore = "takes minutes; run it on demand"]
fn five_thousand_nodes_cost_an_agent_what_three_do() {
    isolated_cluster(SLOW * 10, || {
        let cluster = Kubernetes::start(Kind::Flannel, 2);
        cluster.import_berth();
        start_dns(&cluster, &cluster.workers[1]);
        cluster.install_berth("--wait");
        add_nodes(&cluster, 2..3);
        let small = cost(&cluster);
        in_parallel([3..NODES / 2, NODES / 2..NODES], |numbers| {
            add_nodes(&cluster, numbers)
        });
        let large = cost(&cluster);
        eprintln!("3 nodes: {small:?}\n{NODES} nodes: {large:?}");
        assert!(large.peak_rss_kib < small.peak_rss_kib * 11 / 10);
        assert!(large.bytes_from_api < small.bytes_from_api * 2);

        let overview = berth_agent(&cluster, "status --cluster --output json").json();
        assert_eq!(overview["nodes"].as_array().unwrap().len(), NODES);
    });
}

/// Node objects with no machine. Lacking the OS label, they get no agent pod.
fn add_nodes(cluster: &Kubernetes, numbers: std::ops::Range<usize>) {
    let node = |number| json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("idle-{number}")}});
    let list =
        json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(numbers.map(node))});
    cluster
        .api
        .try_run(
            "kubectl create --validate=false --filename -",
            &list.to_string(),
        )
        .text();
}

/// Of a new agent, so that its first lists count, while the controller manager updates the other Nodes.
fn cost(cluster: &Kubernetes) -> Cost {
    let worker = &cluster.workers[0];
    cluster.api.kubectl(&format!(
        "delete pod -n {NAMESPACE} {}",
        agent_pod(cluster, worker)
    ));
    let pid = soon(|| agent_pid(worker));
    sleep(WINDOW);
    soon(|| {
        ensure!(condition(cluster, worker)?["status"] == "True", "not ready");
        Ok(())
    });
    let numbers_after = |text: &str, label: &str| -> u64 {
        let rests = text.split(label).skip(1);
        rests
            .map(|rest| {
                rest.split_whitespace()
                    .next()
                    .unwrap()
                    .parse::<u64>()
                    .unwrap()
            })
            .sum()
    };
    // Only the agent uses the `kubernetes` Service; the node's own daemons go straight to the server.
    let sockets = worker.run("ss --tcp --info --numeric dst 10.96.0.1");
    Cost {
        peak_rss_kib: numbers_after(
            &files::read(worker.file(&format!("/proc/{pid}/status"))),
            "VmHWM:",
        ),
        bytes_from_api: numbers_after(&sockets, "bytes_received:"),
    }
}
