//! What fills a node beside its pods: other programs' rules, routes and tracked flows.

use std::net::{Ipv4Addr, UdpSocket};

use berth_tests::{CLIENT, Host, NODE, Node, Proto};

/// kube-proxy's nat rules for this many Services of two endpoints: eight each.
pub fn service_rules(services: usize) -> String {
    let mut chains = String::from("*nat\n:KUBE-SERVICES - [0:0]\n:KUBE-MARK-MASQ - [0:0]\n");
    let mut rules = String::from(
        "-A PREROUTING -j KUBE-SERVICES\n-A OUTPUT -j KUBE-SERVICES\n\
         -A KUBE-MARK-MASQ -j MARK --or-mark 0x4000\n",
    );
    for number in 0..services {
        let (service, host) = (
            format!("KUBE-SVC-{number}"),
            format!("{}.{}", number / 256, number % 256),
        );
        let address =
            format!("-d 10.96.{host} -p tcp --dport 443 -m comment --comment app/s{number}");
        chains += &format!(":{service} - [0:0]\n");
        rules += &format!("-A KUBE-SERVICES {address} -j {service}\n");
        rules += &format!("-A {service} ! -s 10.244.0.0/16 {address} -j KUBE-MARK-MASQ\n");
        for (network, chance) in [
            (100, "-m statistic --mode random --probability 0.5"),
            (101, ""),
        ] {
            let (endpoint, pod) = (
                format!("KUBE-SEP-{number}-{network}"),
                format!("10.{network}.{host}"),
            );
            chains += &format!(":{endpoint} - [0:0]\n");
            rules += &format!("-A {service} {chance} -j {endpoint}\n");
            rules += &format!("-A {endpoint} -s {pod} -j KUBE-MARK-MASQ\n");
            rules += &format!("-A {endpoint} -p tcp -j DNAT --to-destination {pod}:8443\n");
        }
    }
    chains + &rules + "COMMIT\n"
}

/// Calico's routes to this many blocks of other nodes, by `vxlan.calico`.
pub fn add_routes(node: &Host, count: usize) {
    let first = Ipv4Addr::new(10, 128, 0, 0).to_bits();
    let route = |block| {
        let block = Ipv4Addr::from_bits(block);
        format!("route add {block}/26 via 10.0.0.1 dev vxlan.calico onlink\n")
    };
    node.ip(&(first..)
        .step_by(64)
        .take(count)
        .map(route)
        .collect::<String>());
}

/// Adds UDP flows from the node to its client.
pub fn add_flows(node: &Node, count: usize) {
    const PORTS: std::ops::Range<u16> = 10_000..11_000;
    node.sysctl("netfilter/nf_conntrack_udp_timeout", "1800");
    node.expect_nobody(Proto::Tcp, CLIENT, PORTS.start);
    node.enter(|| {
        for source_port in (40_000..).take(count.div_ceil(PORTS.len())) {
            let socket = UdpSocket::bind((NODE, source_port)).expect("binding a socket");
            for port in PORTS {
                socket.send_to(b"?", (CLIENT, port)).expect("sending");
            }
        }
    });
    let made = node.run("conntrack --count");
    assert!(
        made.trim().parse().is_ok_and(|made: usize| made >= count),
        "conntrack holds only {made} of {count} flows"
    );
}
