//! What passes.

use std::net::UdpSocket;

use berth_tests::files;
use berth_tests::poll::PATIENCE;

use super::*;

pub fn nodes_use_their_proven_source(world: &World) {
    for node in &world.lab.nodes {
        let status = Berth(node).status().unwrap();
        let paths = status["paths"].as_array().unwrap();
        assert_eq!(paths.len(), world.lab.families);
        for (path, remote) in paths.iter().zip(MILAN.addresses()) {
            assert_eq!(path["target"], "fabric/milan");
            assert_eq!(
                node.expect_both(&world.milan.behind, &remote, POD_PORT),
                path["source"]
            );
        }
        // Calico's autodetection skips `cni*`, and would find no address to take.
        let link = tunnel(node);
        assert!(link.starts_with("cni"), "{link}");
        assert_eq!(
            node.run(&format!("ip addr show dev {link} scope global")),
            ""
        );
    }
    let status = Berth(&world.lab.nodes[0]).command("status").stdout;
    assert!(
        status
            .lines()
            .any(|line| line.starts_with("milan") && line.ends_with("ready")),
        "{status}"
    );
}

pub fn a_service_may_have_a_remote_endpoint(world: &World) {
    let (lan, node, pod) = (&world.lab.lan, &world.lab.nodes[0], &world.pods[0]);
    let (behind, [remote, _]) = (&world.milan.behind, MILAN.addresses());
    let source = fabric(node, MILAN).unwrap()["source"].clone();
    // As kube-proxy would.
    node.nft(&format!(
        "table ip service {{
            chain ports {{ meta l4proto {{ tcp, udp }} th dport 30080 dnat to {remote}:{POD_PORT}; }}
            chain pre {{ type nat hook prerouting priority -100; jump ports; }}
            chain out {{ type nat hook output priority -100; jump ports; }}
            chain post {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}
        }}"
    ));
    assert_eq!(node.expect_both(behind, node.address(), 30080), source);
    assert_eq!(lan.expect_both(behind, node.address(), 30080), source);
    assert_eq!(
        pod.expect_both(behind, node.address(), 30080),
        pod.addresses[0]
    );
    node.nft("delete table ip service");

    let bound = node.enter(|| UdpSocket::bind((node.address(), 0))).unwrap();
    bound.set_read_timeout(Some(PATIENCE)).unwrap();
    bound.send_to(b"?", (&*remote, POD_PORT)).unwrap();
    bound
        .recv(&mut [0; 256])
        .expect("an answer to the node's other address");

    lan.ip(&format!("route add {remote} via {}", node.address()));
    lan.expect_nobody(Proto::Udp, &remote, POD_PORT);
    lan.ip(&format!("route del {remote}"));
}

/// The pod beside the gateway is the one that no reverse-path check would stop.
pub fn a_gateway_with_no_way_onward_returns_nothing(world: &World) {
    let (gateway, pod) = (&world.milan.pod, &world.pods[1]);
    world.lab.nodes[1].nft(
        "table inet turns {
            chain pre { type filter hook prerouting priority -400; iifname != \"cniberth*\" udp dport 7 counter; }
        }",
    );
    let strays = [("0.0.0.0:0", "10.71.9.9"), ("[::]:0", "fd71:0:0:9::9")];
    for (any, stray) in &strays[..world.lab.families] {
        assert_eq!(gateway.route_to(stray)["dev"], "eth0");
        let socket = pod.enter(|| UdpSocket::bind(any)).unwrap();
        socket.send_to(b"?", (*stray, 7)).unwrap();
    }
    expect_both_ways(pod, &world.milan);
    let counted = world.lab.nodes[1].run("nft list table inet turns");
    let once_each = format!("packets {} ", world.lab.families);
    assert!(counted.contains(&once_each), "{counted}");
    world.lab.nodes[1].nft("delete table inet turns");
}

/// A UDP socket sets DF on whatever fits its route.
pub fn full_size_packets_pass_whole(world: &World) {
    let (node, pod, gateway) = (&world.lab.nodes[0], &world.pods[0], &world.milan);
    assert_eq!(fabric(node, MILAN).unwrap()["mtu"], 1450 - 50);
    let hosts: [&Host; 5] = [
        pod,
        node,
        &world.lab.nodes[1],
        &gateway.pod,
        &gateway.behind,
    ];
    let fragments = || {
        hosts.map(|host| {
            let counters = host.enter(|| files::read("/proc/thread-self/net/snmp"));
            let mut lines = counters.lines().map(|line| line.split(' '));
            let mut ip = lines.next().unwrap().zip(lines.next().unwrap());
            ip.find(|(name, _)| *name == "FragCreates")
                .unwrap()
                .1
                .to_owned()
        })
    };
    let before = fragments();
    for ((own, remote), headers) in pod.addresses.iter().zip(MILAN.addresses()).zip([28, 48]) {
        expect_datagram(pod, &remote, 1400 - headers);
        expect_datagram(&gateway.behind, own, 1400 - headers);
    }
    assert_eq!(fragments(), before);

    // A packet as large as the pod's own link draws the tunnel's MTU from the node.
    let [remote, _] = MILAN.addresses();
    eventually(|| {
        let socket = pod.enter(|| UdpSocket::bind("0.0.0.0:0"))?;
        socket.send_to(&[0; 1450 - 28], (&*remote, POD_PORT))?;
        let route = pod.run(&format!("ip route get {remote}"));
        ensure!(route.contains("mtu 1400"), "{route}");
        Ok(())
    });
}

fn expect_datagram(from: &Host, to: &str, bytes: usize) {
    let any = if to.contains(':') {
        "[::]:0"
    } else {
        "0.0.0.0:0"
    };
    let socket = from.enter(|| UdpSocket::bind(any)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.send_to(&vec![0; bytes], (to, POD_PORT)).unwrap();
    let answer = socket.recv(&mut [0; 256]);
    assert!(
        answer.is_ok(),
        "{bytes} bytes from {} to {to}: {answer:?}",
        from.name
    );
}

pub fn calico_blocks_and_borrowed_addresses_are_reached(world: &World) {
    let (lab, node) = (&world.lab, &world.lab.nodes[0]);
    let expect_published = |prefixes: Value| {
        eventually(|| {
            let object = lab.api.get("/api/v1/nodes/n1")?;
            let text = object["metadata"]["annotations"]["berth.cni/fabric"].as_str();
            let member: Value = serde_json::from_str(text.context("no annotation")?)?;
            ensure!(member["prefixes"] == prefixes, "{member}");
            Ok(())
        });
    };
    expect_published(json!(["10.244.1.0/26"]));
    let borrower = lab.pod(node, "borrower", 200);
    expect_published(json!(["10.244.1.0/26", "10.244.1.200/32"]));
    expect_both_ways(&borrower, &world.milan);
    node.ip("route add blackhole 10.244.1.192/26 proto 12");
    expect_published(json!(["10.244.1.0/26", "10.244.1.192/26"]));
    expect_both_ways(&borrower, &world.milan);
}
