//! Who reaches a hostPort, and which source the pod sees.

use std::io::ErrorKind;

use berth_tests::*;
use serde_json::json;

use crate::{PORT, on_node};

#[test]
fn an_outside_caller_keeps_its_address() {
    on_node(|node| {
        let web = node.pod("web").ports(tcp_and_udp(PORT)).start();
        for address in [NODE, NODE_B] {
            assert_eq!(node.client.expect_both(&web, address, PORT), CLIENT);
        }
        node.client.expect_nobody(Proto::Tcp, NODE, POD_PORT);
    });
}

#[test]
fn each_protocol_has_its_own_owner() {
    on_node(|node| {
        let web = node.pod("web").ports([tcp(PORT), tcp(8081)]).start();
        let dns = node.pod("dns").ports([udp(PORT)]).start();
        node.client.expect(&web, NODE, PORT);
        node.client.expect_over(&dns, Proto::Udp, NODE, PORT);
        node.client.expect_nobody(Proto::Udp, NODE, 8081);
    });
}

#[test]
fn every_result_shape_serves_every_caller() {
    on_node(|node| {
        let other = node.pod("other").families(Families::Dual).start();
        for (port, wiring) in (PORT..).zip(Wiring::ALL) {
            let spec = node.pod(&format!("{wiring:?}")).ports(tcp_and_udp(port));
            let pod = spec.wiring(wiring).families(Families::Dual).wire();
            assert_eq!(pod.add(), pod.result, "{wiring:?}");
            pod.call("CHECK").ok();
            for (address, client) in [(NODE, CLIENT), (NODE6, CLIENT6)] {
                assert_eq!(node.client.expect_both(&pod, address, port), client);
                for caller in [&**node, &pod, &other] {
                    caller.expect_both(&pod, address, port);
                }
            }
            node.expect_both(&pod, LOCALHOST, port);
        }
    });
}

#[test]
fn bridge_neighbours_do_not_depend_on_br_netfilter() {
    on_node(|node| {
        node.bridge_netfilter(false);
        let dual = |name| node.pod(name).families(Families::Dual);
        let web = dual("web").ports(tcp_and_udp(PORT)).start();
        let neighbour = dual("neighbour").start();
        for address in [NODE, NODE6, web.gateway()] {
            neighbour.expect_both(&web, address, PORT);
            web.expect_both(&web, address, PORT);
        }
        let direct = neighbour.expect(&web, web.address(), POD_PORT);
        assert_eq!(direct, neighbour.address());
    });
}

#[test]
fn host_ip_narrows_a_mapping() {
    on_node(|node| {
        let start = |name, address| {
            let ports = [mapping("tcp", address, PORT), mapping("udp", address, PORT)];
            node.pod(name).ports(ports).families(Families::Dual).start()
        };
        let (a, b) = (start("a", NODE), start("b", NODE_B));
        let (six, local) = (start("six", NODE6), start("local", LOCALHOST));
        node.client.expect_both(&a, NODE, PORT);
        node.client.expect_both(&b, NODE_B, PORT);
        node.client.expect_both(&six, NODE6, PORT);
        node.expect_both(&local, LOCALHOST, PORT);
        node.client.expect_nobody(Proto::Tcp, a.gateway(), PORT);
        node.expect_nobody(Proto::Tcp, "127.0.0.2", PORT);
    });
}

#[test]
fn an_unspecified_host_ip_selects_its_family() {
    on_node(|node| {
        let ports = [mapping("tcp", "0.0.0.0", 8004), mapping("tcp", "::", 8006)];
        let web = node
            .pod("web")
            .ports(ports)
            .families(Families::Dual)
            .start();
        node.client.expect(&web, NODE_B, 8004);
        node.client.expect_nobody(Proto::Tcp, NODE6, 8004);
        node.client.expect(&web, NODE6, 8006);
        node.client.expect_nobody(Proto::Tcp, NODE, 8006);
    });
}

#[test]
fn a_family_that_the_pod_lacks_is_left_alone() {
    on_node(|node| {
        let start = |name, families, port, foreign| {
            let ports = [tcp(port), udp(port), mapping("tcp", foreign, 9000)];
            node.pod(name).families(families).ports(ports).start()
        };
        let four = start("four", Families::V4, 8004, NODE6);
        let six = start("six", Families::V6, 8006, NODE);
        node.client.expect_both(&four, NODE, 8004);
        assert_eq!(node.client.expect_both(&six, NODE6, 8006), CLIENT6);
        six.expect_both(&six, NODE6, 8006);
        for (address, port) in [(NODE6, 8004), (NODE, 8006), (NODE, 9000), (NODE6, 9000)] {
            node.serve(address, port);
            node.client.expect(node, address, port);
        }
        four.call("CHECK").ok();
        six.call("CHECK").ok();
    });
}

#[test]
fn del_releases_both_families() {
    on_node(|node| {
        let spec = node.pod("web").families(Families::Dual);
        let web = spec.ports(tcp_and_udp(PORT)).start();
        for address in [NODE, NODE6] {
            node.serve(address, PORT);
            node.client.expect_both(&web, address, PORT);
        }
        web.delete();
        for address in [NODE, NODE6] {
            node.client.expect_both(node, address, PORT);
        }
        web.is_forgotten().unwrap();
    });
}

#[test]
fn one_host_port_range_reaches_several_container_ports() {
    on_node(|node| {
        let to = |host: u16, pod: u16| json!({"hostPort": host, "containerPort": pod, "protocol": "TCP"});
        let web = node
            .pod("web")
            .ports([to(1, 81), to(65535, 80), to(2, 82)])
            .start();
        web.serve("0.0.0.0", 81);
        node.client.expect(&web, NODE, 1);
        node.client.expect(&web, NODE, 65535);
        node.client.expect_nobody(Proto::Tcp, NODE, 2);
    });
}

#[test]
fn masq_all_hides_every_caller_of_that_pod_only() {
    on_node(|node| {
        let dual = |name, port| {
            node.pod(name)
                .families(Families::Dual)
                .ports(tcp_and_udp(port))
        };
        let hidden = dual("hidden", PORT).key("masqAll", true).start();
        let plain = dual("plain", 8081).start();
        assert_eq!(
            node.client.expect_both(&hidden, NODE, PORT),
            hidden.gateway()
        );
        assert_ne!(node.client.expect_both(&hidden, NODE6, PORT), CLIENT6);
        node.expect_both(&hidden, LOCALHOST, PORT);
        assert_eq!(node.client.expect_both(&plain, NODE, 8081), CLIENT);
        assert_eq!(
            node.client.expect(&hidden, hidden.address(), POD_PORT),
            CLIENT
        );
    });
}

#[test]
fn snat_false_never_changes_a_source() {
    on_node(|node| {
        let plain = node.pod("plain").ports([tcp(8081)]).start();
        let spec = node.pod("web").ports(tcp_and_udp(PORT));
        let web = spec.key("snat", false).key("masqAll", true).start();
        assert_eq!(node.client.expect_both(&web, NODE, PORT), CLIENT);
        assert_eq!(node.expect_both(&web, NODE, PORT), NODE);
        assert_eq!(plain.expect_both(&web, NODE, PORT), plain.address());
        node.expect(&plain, LOCALHOST, 8081);
    });
}

#[test]
fn ipv6_loopback_does_not_hang() {
    on_node(|node| {
        let web = node
            .pod("web")
            .ports([tcp(PORT)])
            .families(Families::Dual)
            .start();
        node.expect(&web, NODE6, PORT);
        let answer = node.ask_within(poll::PATIENCE, Proto::Tcp, "::1", PORT);
        assert_eq!(answer.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    });
}

#[test]
fn a_connection_by_loopback_lasts() {
    on_node(|node| {
        let web = node.pod("web").ports(tcp_and_udp(PORT)).start();
        for proto in Proto::BOTH {
            let connection = node.connect(proto, LOCALHOST, PORT);
            (0..20).for_each(|_| connection.expect(&web));
        }
    });
}

#[test]
fn a_pod_with_ten_thousand_mappings() {
    on_node(|node| {
        let web = node.pod("web").ports([tcp(PORT)]).start();
        let spec = node.pod("media").families(Families::Dual);
        let media = spec.ports((10_000..15_000).flat_map(tcp_and_udp)).start();
        for port in [10_000, 12_345, 14_999] {
            node.client.expect_both(&media, NODE, port);
            node.client.expect_both(&media, NODE6, port);
        }
        node.client.expect_nobody(Proto::Udp, NODE, 15_000);
        media.call("CHECK").ok();
        media.delete();
        media.is_forgotten().unwrap();
        node.client.expect(&web, NODE, PORT);
    });
}

#[test]
fn an_address_added_later_is_served() {
    on_node(|node| {
        let web = node.pod("web").ports([tcp(PORT)]).start();
        node.ip("addr add 192.0.2.3/24 dev to-client");
        node.client.expect(&web, "192.0.2.3", PORT);
    });
}

#[test]
fn the_target_is_the_first_address_of_the_pod_link() {
    on_node(|node| {
        let web = node.pod("web").ports([tcp(PORT)]).wire();
        let mut result = web.result.clone();
        let second_link = json!({"name": "net1", "sandbox": web.netns});
        result["interfaces"]
            .as_array_mut()
            .unwrap()
            .push(second_link);
        result["ips"] = json!([
            {"address": "10.244.0.1/24", "interface": 0},
            {"address": "10.9.9.9/24", "interface": 3},
            web.result["ips"][0],
            {"address": "10.244.0.250/24", "interface": 2},
        ]);
        web.call("ADD").set("prevResult", result).ok();
        node.client.expect(&web, NODE, PORT);
    });
}
