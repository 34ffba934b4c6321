//! What a release stored opens whole in every later one. Never edit the fixtures: add a folder.

use anyhow::ensure;
use berth_agent::kube::marks::{Left, Report};
use berth_agent::reconcile::fabric::Member;
use berth_tests::files::frozen;
use berth_tests::*;
use serde_json::{Value, json};

/// A node as format 1 left it, with its one pod still running.
fn node_of_format_1() -> (Cluster, Pod) {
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
    files::write(record, frozen("1/record.json"));
    files::write(
        format!("{}/01-berth.conflist", files::CONF_DIR),
        frozen("1/01-berth.conflist"),
    );
    node.nft(&frozen("1/table.nft"));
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

#[test]
fn a_dual_stack_node_of_format_1_is_restored_and_its_edit_undone() {
    isolated(|| {
        let node = Cluster::boot();
        let mut primary = node.primary(Kind::Flannel);
        primary.finish();
        std::fs::remove_file(primary.conflist()).unwrap();
        node.ip(&format!("addr add {NODE6}/64 dev eth0 nodad"));
        node.peer
            .ip(&format!("addr add {CLIENT6}/64 dev eth0 nodad"));
        node.client.ip("addr add 2001:db8:1::200/64 dev lan nodad");
        let chain = format!("{}/00-flannel.conflist", files::CONF_DIR);
        let original = frozen("1/dual-stack/original.conflist");
        files::write(&chain, &original);
        // The runtime still caches it, and only `released` says that its DEL has begun.
        let _gone = Runtime::default().run(node.pod("gone").address("10.244.0.7"));
        let spec = node.pod("dual").families(Families::Dual);
        let web = spec.network("cbr0").address("10.244.0.6").wire();
        let veth = frozen("1/dual-stack/veth");
        node.ip(&format!(
            "link set {0} down; link set {0} name {1} up",
            web.veth,
            veth.trim()
        ));
        files::write(&chain, frozen("1/dual-stack/00-flannel.conflist"));
        files::thaw(
            "1/dual-stack/run",
            files::STATE_DIR,
            &berth_agent::state::boot_id(),
        );
        node.nft(&frozen("1/dual-stack/table.nft"));
        let expect_ports = || {
            let seen = eventually(|| node.client.reaches(&web, Proto::Tcp, NODE, 8443));
            assert_eq!(seen, web.gateway(), "masqAll");
            eventually(|| node.peer.reaches(&web, Proto::Tcp, NODE6, 8080));
            node.peer.expect_over(&web, Proto::Udp, NODE6, 5353);
            node.peer.expect_nobody(Proto::Tcp, NODE6, 8443);
            node.client.expect_nobody(Proto::Tcp, NODE6, 8080);
        };
        expect_ports();

        node.target.ip("addr flush scope global");
        agent::configure(&json!({
            "targets": [{"name": "gateway", "address": TARGET}],
            "routes": [
                {"dst": "10.71.0.0/16", "mtu": 1340, "advmss": 1300, "priority": 7},
                {"dst": "fd71::/48", "table": 100},
            ],
        }));
        let agent = Agent::start();
        eventually(|| agent.answers("/readyz", 200));
        node.flush_ruleset();
        expect_ports();
        let status = agent.status().unwrap();
        assert_eq!(status["pods"]["attached"], 1);
        let path = &status["paths"][0];
        assert_eq!(
            (&path["ready"], &path["source"]),
            (&json!(false), &json!("10.244.0.0"))
        );
        let earlier: Value =
            serde_json::from_str(&frozen("1/dual-stack/run/timeline.json")).unwrap();
        let events = status["timeline"].as_array().unwrap();
        assert!(
            events.starts_with(earlier["events"].as_array().unwrap()),
            "{events:#?}"
        );

        agent.stop();
        agent::run(&["uninstall"]).text();
        assert_eq!(files::read(&chain), original);
        node.client.expect(&web, NODE, 8443);
    });
}

#[test]
fn a_single_plugin_that_format_1_made_a_list_is_put_back() {
    isolated(|| {
        let _node = Node::boot();
        let sample = files::install_sample("bridge", files::CONF_DIR, files::BIN_DIR);
        let original = files::read(&sample);
        std::fs::remove_file(&sample).unwrap();
        let list = sample.with_file_name("00-bridge.conflist");
        files::write(&list, frozen("1/00-bridge.conflist"));
        agent::run(&["uninstall"]).text();
        assert_eq!(files::names(files::CONF_DIR), ["00-bridge.conf"]);
        assert_eq!(files::read(list.with_extension("conf")), original);
    });
}

#[test]
fn a_hold_clock_of_format_1_keeps_running() {
    isolated(|| {
        let node = Node::boot();
        let spec = node
            .pod("web")
            .key("primary", "flannel")
            .key("waitFor", json!(["flannel.1"]));
        let web = spec.key("waitSeconds", 0).key("holdSeconds", 5).wire();
        assert_eq!(web.call("ADD").refused().code, 11);

        let name = "hold-flannel-9c523b81.json";
        let mut hold: Value = serde_json::from_str(&frozen(&format!("1/{name}"))).unwrap();
        // This machine may not have been up for as long as that one.
        hold["since"]["secs"] = 0.into();
        let path = format!("{}/{name}", files::STATE_DIR);
        assert!(!files::read(&path).is_empty(), "the clock has another name");
        files::write(path, hold.to_string());
        web.add();
    });
}

#[test]
fn node_annotations_of_format_1_lose_nothing() {
    let file = isolate::repository().join("tests/fixtures/formats/1/annotations.json");
    let annotations: Value = serde_json::from_str(&files::read(file)).unwrap();
    let text = |name| annotations[format!("berth.cni/{name}")].as_str().unwrap();
    for (name, opened) in [
        (
            "status",
            json!(serde_json::from_str::<Report>(text("status")).unwrap()),
        ),
        (
            "left",
            json!(serde_json::from_str::<Left>(text("left")).unwrap()),
        ),
        ("fabric", json!(Member::parse(text("fabric")).unwrap())),
    ] {
        assert_eq!(opened, serde_json::from_str::<Value>(text(name)).unwrap());
    }
}
