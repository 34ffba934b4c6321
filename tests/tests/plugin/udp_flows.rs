//! A UDP flow never ends, so conntrack would pin it to its first destination.

use berth_tests::*;

use crate::{PORT, on_node};

#[test]
fn a_running_flow_follows_the_port() {
    on_node(|node| {
        let flows = [
            node.client.connect(Proto::Udp, NODE, PORT),
            node.client.connect(Proto::Udp, NODE6, PORT),
            node.connect(Proto::Udp, LOCALHOST, PORT),
        ];
        let expect = |owner: &Host| flows.iter().for_each(|flow| flow.expect(owner));
        let start = |name| {
            node.pod(name)
                .families(Families::Dual)
                .ports([udp(PORT)])
                .start()
        };
        for address in [NODE, NODE6, LOCALHOST] {
            node.serve(address, PORT);
        }
        expect(node);
        let old = start("old");
        expect(&old);
        let new = start("new");
        expect(&new);
        old.delete();
        expect(&new);
        new.delete();
        expect(node);
    });
}

#[test]
fn a_flow_that_nobody_answered_reaches_the_pod() {
    on_node(|node| {
        let flow = node.client.connect(Proto::Udp, NODE_B, PORT);
        flow.poke();
        let ports = (8000..8200).map(|port| mapping("udp", NODE_B, port));
        flow.expect(&node.pod("dns").ports(ports).start());
    });
}

#[test]
fn an_ipv6_flow_is_found_among_any_number_of_link_local_addresses() {
    on_node(|node| {
        // Without any rule, conntrack would not see the flows.
        let _web = node.pod("web").ports([tcp(PORT)]).start();
        node.ip("link add many up type bridge");
        let cases = [("fec0::1", 110), ("2001:db8:7::1", 1_000), ("fdff::1", 0)];
        for (port, (address, more)) in (PORT..).zip(cases) {
            let link_local = (0..more).map(|host| format!("fe80::{port:x}:{host:x}"));
            let commands = (link_local.chain([address.to_owned()]))
                .map(|address| format!("addr add {address}/128 dev many nodad\n"));
            node.ip(&commands.collect::<String>());
            node.client.ip(&format!("route add {address} via {NODE6}"));
            node.serve(address, port);
            eventually(|| node.client.reaches(node, Proto::Udp, address, port));
            let flow = node.client.connect(Proto::Udp, address, port);
            flow.expect(node);
            let dns = node.pod(&format!("dns{port}")).families(Families::Dual);
            flow.expect(&dns.ports([udp(port)]).start());
        }
    });
}

#[test]
fn other_flows_are_spared() {
    on_node(|node| {
        let far = node.attach_far();
        let keeper = node
            .pod("keeper")
            .ports([mapping("udp", NODE_B, PORT)])
            .start();
        far.serve(FAR, PORT);
        node.serve(NODE, PORT);
        node.serve(NODE, 8081);
        node.serve(NODE6, 8081);
        node.client.serve(CLIENT6, PORT + 2);
        let spared = [
            node.client.connect(Proto::Udp, FAR, PORT),
            node.client.connect(Proto::Udp, FAR, PORT + 2),
            node.client.connect(Proto::Udp, NODE, 8081),
            node.client.connect(Proto::Udp, NODE_B, PORT),
            node.client.connect(Proto::Tcp, NODE, PORT),
            node.connect(Proto::Udp, CLIENT6, PORT + 2),
            node.client.connect(Proto::Udp, NODE6, 8081),
        ];
        let ports = [mapping("udp", NODE, PORT), udp(PORT + 2)];
        let dns = node.pod("dns").families(Families::Dual).ports(ports).wire();
        for verb in ["ADD", "DEL"] {
            spared.iter().for_each(Connection::poke);
            dns.call(verb).ok();
            let table = node.run("conntrack --dump") + &node.run("conntrack --dump --family ipv6");
            assert!(!table.contains("dport=0 "), "a decoy is left:\n{table}");
            for flow in &spared {
                let listed = table.contains(&format!("sport={} ", flow.source_port()));
                assert!(
                    listed,
                    "{verb} removed flow {}:\n{table}",
                    flow.source_port()
                );
            }
        }
        spared[3].expect(&keeper);
    });
}

#[test]
fn gc_frees_a_flow_too() {
    on_node(|node| {
        node.serve(NODE, PORT);
        let dns = node.pod("dns").ports([udp(PORT)]).version("1.1.0").start();
        let flow = node.client.connect(Proto::Udp, NODE, PORT);
        flow.expect(&dns);
        dns.unplug();
        let none = serde_json::json!([]);
        dns.call("GC").set("cni.dev/valid-attachments", none).ok();
        flow.expect(node);
    });
}
