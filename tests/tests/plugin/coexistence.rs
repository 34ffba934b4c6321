//! Life beside other traffic, other programs' rules, firewall reloads and portmap.

use berth_tests::*;

use crate::{PORT, on_node};

#[test]
fn traffic_for_another_machine_passes_through() {
    on_node(|node| {
        let far = node.attach_far();
        let ports = [
            tcp(PORT),
            udp(PORT),
            mapping("tcp", FAR, 8081),
            mapping("udp", FAR, 8081),
        ];
        let web = node.pod("web").ports(ports).start();
        node.client.expect(&web, NODE, PORT);
        for port in [PORT, 8081] {
            far.serve(FAR, port);
            assert_eq!(node.client.expect_both(&far, FAR, port), CLIENT);
            assert_eq!(web.expect_both(&far, FAR, port), web.address());
            node.expect_both(&far, FAR, port);
        }
    });
}

#[test]
fn a_service_on_the_same_address_and_port_wins_and_sees_the_client() {
    on_node(|node| {
        let backend = node.pod("backend").wire();
        let web = node
            .pod("web")
            .ports([tcp(PORT)])
            .key("masqAll", true)
            .start();
        // Made after berth's chains, and then before them.
        for _ in 0..2 {
            node.iptables(&format!(
                "*nat
                 -A PREROUTING -d {NODE} -p tcp --dport {PORT} -j DNAT --to-destination {}:80
                 -A PREROUTING -d 10.96.0.9 -p tcp -j DNAT --to-destination {}:80
                 COMMIT",
                backend.address(),
                web.address(),
            ));
            web.add();
            assert_eq!(node.client.expect(&backend, NODE, PORT), CLIENT);
            assert_eq!(node.client.expect(&web, "10.96.0.9", POD_PORT), CLIENT);
            node.client.expect(&web, NODE_B, PORT);
            node.flush_ruleset();
        }
    });
}

#[test]
fn service_addresses_on_kube_ipvs0_are_spared() {
    on_node(|node| {
        let services = ["10.96.0.1", "fd00:96::1"];
        // Not every kernel has the dummy driver that kube-proxy uses.
        node.ip("link add kube-ipvs0 type bridge; addr add 10.96.0.1/32 dev kube-ipvs0");
        node.ip("addr add fd00:96::1/128 dev kube-ipvs0 nodad; link set kube-ipvs0 up");
        let web = node
            .pod("web")
            .families(Families::Dual)
            .ports(tcp_and_udp(PORT))
            .start();
        node.client.expect(&web, NODE, PORT);
        for service in services {
            node.serve(service, PORT);
            for caller in [&**node, &web, &node.client] {
                caller.expect_both(node, service, PORT);
            }
        }
    });
}

/// CVE-2020-8558: a pod that routes 127.0.0.1 to the node must get no answer.
fn pod_that_calls_loopback(node: &Node) -> Pod {
    let pod = node.pod("neighbour").start();
    pod.sysctl("ipv4/conf/eth0/route_localnet", "1");
    pod.ip(&format!("route add {LOCALHOST}/32 via {}", pod.gateway()));
    pod
}

fn expect_closed_loopback(pod: &Pod) {
    let tries = [(Proto::Tcp, 7000), (Proto::Udp, 7000), (Proto::Tcp, 8081)];
    in_parallel(tries, |(proto, port)| {
        pod.expect_nobody(proto, LOCALHOST, port)
    });
}

#[test]
fn a_rootless_node_serves_loopback_to_itself_alone() {
    isolate::isolated_in_user_namespace(|| {
        let node = Node::boot();
        node.serve(LOCALHOST, 7000);
        let ports = [tcp(PORT), udp(PORT), mapping("tcp", LOCALHOST, 8081)];
        let web = node.pod("web").ports(ports).start();
        web.call("CHECK").ok();
        node.expect_both(&web, LOCALHOST, PORT);
        node.expect(&web, LOCALHOST, 8081);
        assert_eq!(node.client.expect_both(&web, NODE, PORT), CLIENT);

        let pod = pod_that_calls_loopback(&node);
        expect_closed_loopback(&pod);
        // Older kernels allow the rewrite here too, and need neither of these.
        let is_routed = node
            .run("cat /proc/sys/net/ipv4/conf/cni0/route_localnet")
            .trim()
            == "1";
        assert_eq!(node.ruleset().contains("lo_guard"), is_routed);
        if is_routed {
            // The guard is what kept it out, and the next ADD brings it back.
            node.nft("flush chain inet berth lo_guard");
            pod.expect(&node, LOCALHOST, 7000);
            node.pod("next").ports([tcp(8082)]).start();
            expect_closed_loopback(&pod);
        }
    });
}

#[test]
fn loopback_services_stay_as_they_were() {
    on_node(|node| {
        node.serve("127.0.0.53", 53);
        node.serve(LOCALHOST, 7000);
        let ports = [tcp(PORT), mapping("tcp", LOCALHOST, 8081)];
        let web = node.pod("web").ports(ports).start();
        node.expect(&web, LOCALHOST, PORT);
        assert_eq!(node.expect_both(node, "127.0.0.53", 53), LOCALHOST);

        let pod = pod_that_calls_loopback(node);
        let closed = || expect_closed_loopback(&pod);
        closed();
        node.flush_ruleset();
        closed();
        web.delete();
        closed();
        // The check above could have seen an answer.
        node.sysctl("ipv4/conf/cni0/route_localnet", "1");
        pod.expect(node, LOCALHOST, 7000);
    });
}

#[test]
fn every_verb_works_after_a_flush() {
    on_node(|node| {
        let old = node.pod("old").ports(tcp_and_udp(PORT)).start();
        let gone = node.pod("gone").ports(tcp_and_udp(8082)).start();
        node.flush_ruleset();
        old.call("CHECK").refused();
        gone.delete();
        let new = node.pod("new").ports([tcp(8081)]).start();
        node.client.expect(&new, NODE, 8081);
        node.expect(&new, LOCALHOST, 8081);
        old.add();
        old.call("CHECK").ok();
        node.client.expect_both(&old, NODE, PORT);
        gone.is_forgotten().unwrap();
    });
}

#[test]
fn add_mends_a_table_whose_rules_were_flushed() {
    on_node(|node| {
        let old = node.pod("old").ports([tcp(PORT)]).start();
        node.nft("flush table inet berth");
        old.call("CHECK").refused();
        let new = node.pod("new").ports([tcp(8081)]).start();
        node.client.expect(&new, NODE, 8081);
        node.client.expect(&old, NODE, PORT);
    });
}

#[test]
fn a_saved_ruleset_loads_again_and_still_works() {
    on_node(|node| {
        let dual = |name| node.pod(name).families(Families::Dual);
        let ports = [
            tcp(PORT),
            udp(PORT),
            mapping("tcp", NODE6, 8083),
            mapping("udp", NODE, 8083),
        ];
        let web = dual("web").ports(ports).start();
        let picky = (dual("picky").ports([tcp(8081)]).key("masqAll", true))
            .key(
                "conditionsV4",
                ["-s", "192.0.2.0/24,10.0.0.0/8", "!", "-i", "eth+"],
            )
            .key("conditionsV6", ["ip6 daddr != fd00::/8"])
            .start();
        let raw = dual("raw").ports([tcp(8082)]).key("snat", false).start();
        let saved = node.ruleset();
        node.nft(&format!("flush ruleset\n{saved}"));

        for address in [NODE, NODE6] {
            node.client.expect_both(&web, address, PORT);
            web.expect_both(&web, address, PORT);
            node.client.expect(&picky, address, 8081);
            node.client.expect(&raw, address, 8082);
        }
        node.expect_both(&web, LOCALHOST, PORT);
        let new = dual("new").ports([tcp(PORT)]).start();
        for pod in [&web, &picky, &raw] {
            pod.call("ADD").ports([tcp(9000)]).ok();
            pod.delete();
            pod.is_forgotten().unwrap();
        }
        node.client.expect(&new, NODE, PORT);
    });
}

#[test]
fn nothing_but_its_own_table_changes() {
    on_node(|node| {
        let web = node.pod("web").ports(tcp_and_udp(PORT)).wire();
        node.iptables("*nat\n-A POSTROUTING -s 10.1.0.0/16 -j MASQUERADE\nCOMMIT");
        let observe = || {
            (
                node.ruleset(),
                node.run("ip rule"),
                node.run("ip -4 route show table all"),
            )
        };
        let before = observe();
        web.add();
        assert!(!node.ruleset().contains(" mark "), "{}", node.ruleset());
        assert!(node.run("iptables-save").contains("10.1.0.0/16"));
        web.delete();
        node.nft("table inet berth; delete table inet berth");
        assert_eq!(observe(), before);
    });
}

#[test]
fn connections_outlive_other_pods_and_a_takeover() {
    on_node(|node| {
        let web = node.pod("web").ports([tcp(PORT)]).start();
        let connections = [
            node.client.connect(Proto::Tcp, NODE, PORT),
            node.connect(Proto::Tcp, LOCALHOST, PORT),
        ];
        let expect = || {
            connections
                .iter()
                .for_each(|connection| connection.expect(&web))
        };
        expect();
        node.pod("brief").ports(tcp_and_udp(8081)).start().delete();
        web.add();
        expect();
        node.pod("new").ports([tcp(PORT)]).start();
        expect();
    });
}

#[test]
fn del_clears_what_portmap_made_before_the_switch() {
    on_node(|node| {
        node.serve(NODE, PORT);
        let web = node.pod("web").ports([tcp(PORT)]).wire();
        for backend in ["iptables", "nftables"] {
            web.call("ADD")
                .reference("portmap")
                .set("backend", backend)
                .ok();
            node.client.expect(&web, NODE, PORT);
            web.call("DEL").set("backend", backend).ok();
            node.client.expect(node, NODE, PORT);
        }
    });
}

#[test]
fn a_failing_portmap_does_not_fail_del() {
    on_node(|node| {
        let folder = "/run/rig/broken";
        std::fs::create_dir(folder).unwrap();
        std::os::unix::fs::symlink("/usr/bin/false", format!("{folder}/portmap")).unwrap();
        let web = node.pod("web").ports([tcp(PORT)]).wire();
        assert!(web.call("DEL").env("CNI_PATH", folder).ok().is_null());
    });
}
