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
