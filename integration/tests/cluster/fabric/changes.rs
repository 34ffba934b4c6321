//! Gateways, sources and nodes that come and go.

use berth_tests::Step;

use super::*;

const MANY: usize = 1000;

fn expect_unreachable(node: &Machine, remote: Remote) {
    for address in remote.addresses() {
        eventually(|| {
            let outcome = node.try_run(&["ip", "route", "get", &address], "");
            ensure!(outcome.stderr.contains("No route to host"), "{outcome}");
            Ok(())
        });
    }
}

/// Neither the pods' packets nor the tunnel's.
pub fn nothing_takes_the_default_route(world: &World) {
    let node = &world.lab.nodes[0];
    node.ip("route del 10.244.2.0/24");
    expect_finding(node, "fabric-down", "flannel has no route");
    expect_unreachable(node, MILAN);
    world.lab.primary.take(Step::Routes, node);
    world.expect_traffic(&world.milan);
}

/// flannel changes from VXLAN to direct routes, so n1's source becomes its uplink's address.
pub fn a_new_source_is_followed(world: &World) {
    let (node, host) = (&world.lab.nodes[0], &world.lab.nodes[1]);
    let expect_source = |source: &str| {
        eventually(|| {
            let row = fabric(node, MILAN)?;
            ensure!(row["ready"] == true && row["source"] == source, "{row}");
            Ok(())
        });
        expect_both_ways(&world.pods[0], &world.milan);
    };
    host.ip(&format!(
        "route replace 10.244.1.0/24 via {}",
        node.address()
    ));
    node.ip(&format!(
        "route replace 10.244.2.0/24 via {}",
        host.address()
    ));
    expect_source(node.address());
    [host, node]
        .iter()
        .for_each(|each| world.lab.primary.take(Step::Routes, each));
    expect_source("10.244.1.0");
}

pub fn a_second_gateway_moves(world: &World) {
    let (lab, nodes) = (&world.lab, &world.lab.nodes);
    let witness = Witness::start(&world.milan.pod);
    lab.announce(
        &nodes[0],
        "a-host",
        TURIN,
        &[nodes[0].address().to_owned()],
        true,
    );
    lab.configure(&lab.config(&[MILAN, TURIN]));
    expect_finding(
        &nodes[0],
        "fabric-down",
        "no ready pod on the pod network matches gateway=turin",
    );
    expect_unreachable(&nodes[0], TURIN);

    let first = lab.gateway(&nodes[0], "turin-a", 21, TURIN);
    world.expect_traffic(&first);
    // The younger pod has IPv6 first, so its tunnel runs over IPv6.
    let second = lab.unannounced_gateway(&nodes[2], "turin-b", 22, TURIN);
    let reversed: Vec<_> = second.pod.addresses.iter().rev().cloned().collect();
    lab.announce(&nodes[2], "turin-b", TURIN, &reversed, false);
    world.expect_traffic(&first);
    assert_eq!(holdings(&second.pod), [""; 0]);

    lab.set_pod_status(
        "turin-a",
        json!({"conditions": [{"type": "Ready", "status": "False"}]}),
    );
    world.expect_traffic(&second);
    assert_eq!(fabric(&nodes[0], TURIN).unwrap()["remote"], reversed[0]);
    expect_holdings(&first.pod, &[], "the gateway has moved");

    // The same pod with a new address, on the same node.
    second
        .pod
        .ip("addr add 10.244.3.23/24 dev eth0; addr add fd00:244:3::23/64 dev eth0");
    let ips = json!([{"ip": "10.244.3.23"}, {"ip": "fd00:244:3::23"}]);
    lab.set_pod_status("turin-b", json!({"podIP": "10.244.3.23", "podIPs": ips}));
    for node in nodes {
        eventually(|| {
            let row = fabric(node, TURIN)?;
            ensure!(row["remote"] == "10.244.3.23", "{row}");
            Ok(())
        });
    }
    world.expect_traffic(&second);

    // As after a reboot: the object names an address that another pod has now.
    let bystander = &world.pods[2];
    let ips = json!([{"ip": bystander.addresses[0]}]);
    lab.set_pod_status(
        "turin-b",
        json!({"podIP": bystander.addresses[0], "podIPs": ips}),
    );
    expect_finding(&nodes[2], "gateway-not-found", "default/turin-b");
    assert_eq!(holdings(bystander), [""; 0]);

    lab.configure(&lab.config(&[MILAN]));
    expect_holdings(&second.pod, &[], "its fabric has gone");
    assert_eq!(witness.changes(), [""; 0]);
    world.expect_traffic(&world.milan);
}

pub fn one_peer_among_many_is_touched_alone(world: &World) {
    let (lab, gateway) = (&world.lab, &world.milan.pod);
    in_parallel(0..4, |part| {
        (part..MANY)
            .step_by(4)
            .for_each(|number| lab.publish_peer("POST", number, 0, MILAN));
    });
    let expect_listed = |command: &str, word: &str, count: usize| {
        eventually(|| {
            let found = gateway
                .run(command)
                .lines()
                .filter(|line| line.contains(word))
                .count();
            ensure!(found == count, "`{command}` has {word} {found} times");
            Ok(())
        });
    };
    let routes = "ip route show table all proto 96";
    expect_listed(routes, "via 100.", 2 * MANY);
    let witness = Witness::start(gateway);
    lab.publish_peer("PATCH", 7, 1, MILAN);
    expect_listed(routes, "via 100.64.7.1 ", 2);
    lab.api.send("DELETE", "/api/v1/nodes/idle-7", &json!({}));
    expect_listed(routes, "via 100.64.7.", 0);
    expect_listed("bridge fdb", "dst 100.", MANY - 1);
    let changes = witness.changes();
    assert!(
        !changes.is_empty() && changes.iter().all(|line| line.contains("100.64.7.")),
        "{changes:#?}"
    );
    world.expect_traffic(&world.milan);
}
