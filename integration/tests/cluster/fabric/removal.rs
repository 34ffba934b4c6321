//! Building nothing, and leaving nothing.

use berth_tests::files::STATE_DIR;

use super::*;

fn expect_nothing_left(world: &World) {
    for node in &world.lab.nodes {
        expect_holdings(node, &[], "removal");
        eventually(|| {
            ensure!(
                !node.file(STATE_DIR).join("fabrics.json").exists(),
                "the file is left"
            );
            Ok(())
        });
    }
    expect_holdings(&world.milan.pod, &[], "removal");
}

pub fn observing_builds_nothing(world: &World) {
    let mut config = world.lab.config(&[MILAN]);
    config["mode"] = "observe".into();
    world.lab.start_agents(&config);
    for node in &world.lab.nodes {
        expect_finding(node, "fabric-differs", "this node's end");
        expect_readiness(node, false);
    }
    expect_finding(&world.lab.nodes[1], "fabric-differs", "default/milan");
    expect_nothing_left(world);
}

pub fn an_overlap_changes_nothing(world: &World) {
    let (lab, node) = (&world.lab, &world.lab.nodes[0]);
    // An API server and two nodes that lie behind the default route.
    let slice = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
    let endpoints = json!({"endpoints": [{"addresses": ["172.20.0.1"]}]});
    lab.api.send("PATCH", slice, &endpoints);
    node.ip("route add 10.244.77.0/24 via 172.21.0.1 dev eth0 onlink");
    node.run("bridge fdb add 02:00:00:00:00:4e dev flannel.1 dst 172.22.0.1 self permanent");
    let witness = Witness::start(node);
    for (cidr, user) in [
        ("172.20.0.0/16", "the API server's address, 172.20.0.1/32"),
        ("172.21.0.0/16", "a route's next hop, 172.21.0.1/32"),
        ("172.22.0.0/16", "a peer of flannel.1, 172.22.0.1/32"),
        ("192.0.2.254/32", "the API server's address, 192.0.2.254/32"),
        ("192.0.2.128/26", "the node's address, 192.0.2.11/24"),
        ("10.244.200.0/24", "flannel's pod network, 10.244.0.0/16"),
        (
            "10.96.128.0/17",
            "the service range kubernetes, 10.96.0.0/16",
        ),
    ] {
        // Once in a fabric that runs, and once in a new one.
        for index in 0..2 {
            let mut config = lab.config(&[MILAN, TURIN][..=index]);
            config["fabrics"][index]["cidrs"]
                .as_array_mut()
                .unwrap()
                .push(cidr.into());
            Berth(node).configure(&config);
            let name = [MILAN, TURIN][index].name;
            let words = format!(r#""fabric {name}","evidence":"{cidr} overlaps {user}"#);
            expect_finding(node, "fabric-refused", &words);
        }
    }
    Berth(node).configure(&lab.config(&[MILAN]));
    world.expect_traffic(&world.milan);
    assert_eq!(witness.changes(), [""; 0]);
}

pub fn guards_and_service_addresses_are_no_overlap(world: &World) {
    let node = &world.lab.nodes[0];
    node.ip("link add kube-ipvs0 up type bridge
         addr add 10.72.9.9/32 dev kube-ipvs0; addr add fd72::99/128 dev kube-ipvs0
         route add unreachable 10.72.0.0/16 metric 9999; route add blackhole fd72::/48");
    Berth(node).configure(&world.lab.config(&[MILAN, TURIN]));
    eventually(|| {
        let rules = node.run("ip rule");
        ensure!(rules.contains("to 10.72.0.0/16"), "{rules}");
        Ok(())
    });
    node.ip(
        "link del kube-ipvs0; route del unreachable 10.72.0.0/16; route del blackhole fd72::/48",
    );
}

/// The gateway's agent is down at the time and loses its file, and Turin's fabric never came up.
pub fn each_node_cleans_up_by_itself(world: &World) {
    let (lab, host) = (&world.lab, &world.lab.nodes[1]);
    lab.withdraw("turin-b");
    lab.configure(&lab.config(&[MILAN, TURIN]));
    for node in &lab.nodes {
        expect_finding(node, "fabric-down", "fabric turin");
    }
    Berth(host).stop();
    std::fs::remove_file(host.file(STATE_DIR).join("fabrics.json")).unwrap();
    lab.configure(&json!({}));
    expect_holdings(&lab.nodes[0], &[], "removal");
    assert_ne!(holdings(&world.milan.pod), [""; 0]);
    Berth(host).start_in_cluster(&json!({}));
    expect_nothing_left(world);
    eventually(|| {
        let nodes = lab.api.get("/api/v1/nodes")?.to_string();
        ensure!(!nodes.contains("berth.cni/fabric"), "{nodes}");
        Ok(())
    });
}

pub fn remove_mode_and_uninstall_leave_nothing(world: &World) {
    let (node, host) = (&world.lab.nodes[0], &world.lab.nodes[1]);
    node.run("iptables-nft -P FORWARD DROP");
    eventually(|| {
        ensure!(
            holdings(node).concat().contains("berth fabric"),
            "no accept yet"
        );
        Ok(())
    });
    let label = json!({"metadata": {"labels": {"berth.cni/mode": "remove"}}});
    world.lab.api.send("PATCH", "/api/v1/nodes/n1", &label);
    eventually(|| {
        let status = Berth(node).status()?;
        ensure!(status["removed"] == true, "{status}");
        Ok(())
    });
    assert_eq!(holdings(node), [""; 0]);
    Berth(host).stop();
    Berth(host).command("uninstall").text();
    expect_nothing_left(world);
}
