//! What a release stored opens whole in every later one. Never edit the fixtures: add a folder.

use anyhow::ensure;
use berth_tests::*;
use serde_json::json;

/// A node as format 1 left it, with its one pod still running.
fn node_of_format_1() -> (Cluster, Pod) {
    let frozen = |name: &str| files::read(format!("{}/formats/1/{name}", isolate::FIXTURES));
    let node = Cluster::boot();
    node.primary(Kind::CalicoVxlan).finish();
    agent::configure(&json!({"routes": [{"dst": "10.71.0.0/16", "mtu": 1340}]}));
    let web = node
        .pod("web")
        .wiring(Wiring::Calico)
        .address("10.244.0.5")
        .wire();
    let record = format!(
        "{}/attachments/4b5e57f6eb2f4-cc2f81836ef86103",
        files::STATE_DIR
    );
    files::write(record, frozen("record.json"));
    files::write(
        format!("{}/01-berth.conflist", files::CONF_DIR),
        frozen("01-berth.conflist"),
    );
    node.nft(&frozen("table.nft"));
    node.client.expect(&web, NODE, 8080);
    (node, web)
}

#[test]
fn the_plugin_deletes_a_pod_of_format_1() {
    isolated(|| {
        let (_node, web) = node_of_format_1();
        web.delete();
        web.is_forgotten().unwrap();
    });
}

#[test]
fn the_agent_restores_a_pod_of_format_1_and_hands_its_chain_back() {
    isolated(|| {
        let (node, web) = node_of_format_1();
        let open = node.client.connect(Proto::Tcp, NODE, 8080);
        let agent = Agent::start();
        eventually(|| agent.answers("/readyz", 200));
        open.expect(&web);

        node.flush_ruleset();
        eventually(|| {
            ensure!(web.route_to(REMOTE)["metrics"][0]["mtu"] == 1340);
            node.client.reaches(&web, Proto::Udp, NODE, 5353)
        });
        // Its conditions admit only callers that come in by the uplink.
        node.expect_nobody(Proto::Tcp, NODE, 8080);
        assert_eq!(agent.status().unwrap()["degraded"], false);

        agent.stop();
        agent::run(&["uninstall"]).text();
        assert_eq!(Runtime::default().configs(), ["10-calico.conflist"]);
        node.client.expect(&web, NODE, 8080);
    });
}
