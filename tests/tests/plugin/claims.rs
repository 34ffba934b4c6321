//! Who owns a port: the newest claim wins, and DEL and GC remove only what is theirs.

use berth_tests::*;
use serde_json::{Value, json};

use crate::{PORT, on_node};

#[test]
fn a_new_pod_takes_over_from_one_that_vanished() {
    on_node(|node| {
        let old = node.pod("old").ports(tcp_and_udp(PORT)).start();
        old.unplug();
        let new = node.pod("new").ports(tcp_and_udp(PORT)).start();
        node.client.expect_both(&new, NODE, PORT);
        node.expect_both(&new, LOCALHOST, PORT);
    });
}

#[test]
fn late_dels_of_the_old_owner_harm_nobody() {
    on_node(|node| {
        let old = node.pod("old").ports([tcp(PORT), tcp(8081)]).start();
        let new = node.pod("new").ports([tcp(PORT)]).start();
        node.client.expect(&new, NODE, PORT);
        node.client.expect(&old, NODE, 8081);
        let repeated = old.call("DEL").env("CNI_NETNS", "").without("prevResult");
        for call in [old.call("DEL"), repeated] {
            call.ok();
            node.client.expect(&new, NODE, PORT);
            node.client.expect_nobody(Proto::Tcp, NODE, 8081);
        }
        new.call("CHECK").ok();
    });
}

#[test]
fn a_reused_address_survives_its_old_owners_del() {
    on_node(|node| {
        let start = |name| {
            let spec = node.pod(name).address("10.244.0.9");
            spec.ports([tcp(PORT)]).start()
        };
        let old = start("old");
        old.unplug();
        let new = start("new");
        old.call("DEL").env("CNI_NETNS", "").ok();
        node.client.expect(&new, NODE, PORT);
        new.expect(&new, NODE, PORT);
        new.call("CHECK").ok();
    });
}

#[test]
fn a_wildcard_evicts_a_host_ip_that_the_node_gets_later() {
    on_node(|node| {
        const FLOATING: &str = "192.0.2.50";
        let _old = node
            .pod("old")
            .ports([mapping("tcp", FLOATING, PORT)])
            .start();
        let new = node.pod("new").ports([tcp(PORT)]).start();
        node.ip(&format!("addr add {FLOATING}/24 dev to-client"));
        node.client.expect(&new, FLOATING, PORT);
    });
}

#[test]
fn a_wildcard_evicts_where_the_table_does_not_list_its_host_ips() {
    on_node(|node| {
        for (verb, port) in [("delete", 8000), ("flush", 8010)] {
            let start = |name, ports| node.pod(&format!("{name}-{verb}")).ports([ports]).start();
            let first = start("first", mapping("tcp", NODE, port));
            let _second = start("second", mapping("tcp", NODE_B, port + 1));
            node.nft(&format!("{verb} set inet berth host_ips4"));
            first.call("CHECK").ok();
            // The first ADD lists the claims, and the second relies on what that one noted.
            let (third, fourth) = (start("third", tcp(port)), start("fourth", tcp(port + 1)));
            node.client.expect(&third, NODE, port);
            node.client.expect(&fourth, NODE_B, port + 1);
        }
    });
}

#[test]
fn a_range_of_wildcards_evicts_too() {
    on_node(|node| {
        let _old = node.pod("old").ports([mapping("tcp", NODE, 8999)]).start();
        let new = node.pod("new").ports((8000..9000).map(tcp)).start();
        node.client.expect(&new, NODE, 8999);
    });
}

#[test]
fn a_wildcard_evicts_an_older_host_ip() {
    on_node(|node| {
        let ports = [NODE, NODE6].map(|address| mapping("tcp", address, PORT));
        let dual = |name| node.pod(name).families(Families::Dual);
        let old = dual("old").ports(ports).start();
        let new = dual("new").ports([tcp(PORT)]).start();
        for address in [NODE, NODE_B, NODE6] {
            node.client.expect(&new, address, PORT);
        }
        old.delete();
        node.client.expect(&new, NODE, PORT);
    });
}

#[test]
fn a_host_ip_beats_an_older_wildcard() {
    on_node(|node| {
        let old = node.pod("old").ports([tcp(PORT)]).start();
        let new = node.pod("new").ports([mapping("tcp", NODE, PORT)]).start();
        node.client.expect(&new, NODE, PORT);
        old.delete();
        node.client.expect(&new, NODE, PORT);
        node.client.expect_nobody(Proto::Tcp, NODE_B, PORT);
    });
}

#[test]
fn one_pod_may_hold_a_wildcard_a_host_ip_and_a_duplicate() {
    on_node(|node| {
        let ports = [mapping("tcp", NODE, PORT), tcp(PORT), tcp(PORT)];
        let web = node.pod("web").ports(ports).start();
        node.client.expect(&web, NODE, PORT);
        node.client.expect(&web, NODE_B, PORT);
        web.call("CHECK").ok();
        web.delete();
        web.is_forgotten().unwrap();
    });
}

#[test]
fn a_takeover_brings_its_own_policy() {
    on_node(|node| {
        node.pod("old")
            .ports([tcp(PORT)])
            .key("masqAll", true)
            .start();
        let new = node.pod("new").ports([tcp(PORT)]).start();
        assert_eq!(node.client.expect(&new, NODE, PORT), CLIENT);
    });
}

#[test]
fn repeated_adds_need_one_del_and_surplus_dels_succeed() {
    on_node(|node| {
        node.serve(NODE, PORT);
        let web = node.pod("web").ports([tcp(PORT)]).wire();
        web.delete();
        let other = node.pod("other").ports([tcp(8081)]).start();
        assert_eq!(web.add(), web.add());
        node.client.expect(&web, NODE, PORT);
        for _ in 0..2 {
            web.delete();
            node.client.expect(node, NODE, PORT);
        }
        other.expect(&other, NODE, 8081);
        node.expect(&other, LOCALHOST, 8081);
    });
}

#[test]
fn a_repeated_add_replaces_the_mappings() {
    on_node(|node| {
        let web = node.pod("web").ports([tcp(PORT)]).start();
        web.call("ADD").ports([tcp(8081)]).ok();
        node.client.expect(&web, NODE, 8081);
        node.client.expect_nobody(Proto::Tcp, NODE, PORT);
        web.call("ADD").ports(Value::Null).ok();
        node.client.expect_nobody(Proto::Tcp, NODE, 8081);
    });
}

#[test]
fn del_needs_only_the_container_id() {
    on_node(|node| {
        let web = node.pod("web").ports(tcp_and_udp(PORT)).wire();
        let del = || web.call("DEL");
        for call in [
            del().ports(Value::Null),
            del().without("runtimeConfig").without("prevResult"),
            del().set("name", "renamed"),
            del().env("CNI_NETNS", "/run/netns/gone"),
            del().env("CNI_NETNS", "/dev/null"),
            del().without("CNI_NETNS").without("CNI_ARGS"),
            del().set("cniVersion", "0.3.1").without("prevResult"),
        ] {
            web.add();
            call.ok();
            web.is_forgotten().unwrap();
        }
    });
}

#[test]
fn two_links_of_one_container_are_two_attachments() {
    on_node(|node| {
        let web = node.pod("web").ports([tcp(PORT)]).start();
        web.call("DEL").env("CNI_IFNAME", "net1").ok();
        node.client.expect(&web, NODE, PORT);
    });
}

fn gc(network: &str, key: &str, valid: Value) {
    let conf = json!({"cniVersion": "1.1.0", "name": network, "type": "berth", key: valid});
    assert_eq!(Call::new("GC", conf).ok(), Value::Null);
}

#[test]
fn gc_drops_only_the_unlisted_attachments_of_its_network() {
    on_node(|node| {
        let spec = |name, port| node.pod(name).ports([tcp(port)]).version("1.1.0");
        let (leaked, kept) = (spec("leaked", PORT).start(), spec("kept", 8081).start());
        let other = spec("other", 8082)
            .network("other")
            .wiring(Wiring::Ptp)
            .start();
        leaked.unplug();
        let valid = json!([{"containerID": kept.id, "ifname": "eth0"}]);
        gc("net", "cni.dev/valid-attachments", valid.clone());
        leaked.is_forgotten().unwrap();
        gc("net", "cni.dev/attachments", valid);
        node.client.expect(&kept, NODE, 8081);

        kept.unplug();
        gc("net", "cni.dev/valid-attachments", Value::Null);
        kept.is_forgotten().unwrap();
        node.client.expect(&other, NODE, 8082);
    });
}

#[test]
fn fifty_adds_at_once_on_a_fresh_node() {
    on_node(|node| {
        let wire = |port| {
            let spec = node.pod(&format!("p{port}")).wiring(Wiring::Calico);
            (spec.ports([tcp(port)]).wire(), port)
        };
        let pods: Vec<_> = (9000..9050).map(wire).collect();
        in_parallel(&pods, |(pod, _)| pod.add());
        let (gone, staying) = pods.split_at(25);
        in_parallel(gone, |(pod, _)| pod.delete());
        for (pod, port) in staying {
            node.client.expect(pod, NODE, *port);
        }
        for (_, port) in gone {
            node.serve_over(Proto::Tcp, NODE, *port);
            node.client.expect(node, NODE, *port);
        }
    });
}

#[test]
fn racing_claims_leave_one_whole_owner() {
    on_node(|node| {
        let wire = |number| {
            let spec = node.pod(&format!("p{number}")).wiring(Wiring::Calico);
            spec.ports([tcp(PORT), udp(PORT), tcp(8081)]).wire()
        };
        let pods: Vec<_> = (0..8).map(wire).collect();
        in_parallel(&pods, Pod::add);
        let who = eventually(|| Ok(node.client.ask(Proto::Tcp, NODE, 8081)?)).who;
        let (winner, losers): (Vec<_>, Vec<_>) = pods.iter().partition(|pod| pod.name == who);
        in_parallel(losers, Pod::delete);
        node.client.expect_both(winner[0], NODE, PORT);
    });
}
