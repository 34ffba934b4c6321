//! `conditionsV4` and `conditionsV6`, in iptables and nftables words.

use berth_tests::*;

use crate::{PORT, on_node};

/// Under each condition: is the pod reached by the client at the node's address, by the client at
/// its second address, and by a far host that comes in by another link?
fn expect_matches(node: &Node, key: &str, table: &[(&str, [bool; 3])]) {
    let v4 = ("198.51.100.1/24", "198.51.100.100/24");
    let far = node.attach("far", &[v4, ("2001:db8:2::1/64", "2001:db8:2::100/64")]);
    node.ip("addr add 2001:db8:1::2/64 dev to-client");
    let [first, second] = match key {
        "conditionsV4" => [NODE, NODE_B],
        _ => [NODE6, "2001:db8:1::2"],
    };
    let web = node.pod("web").families(Families::Dual).wire();
    // Every row stays in force, as several networks' conditions would on one node.
    let calls: Vec<_> = (PORT..)
        .zip(table)
        .map(|(port, (words, _))| {
            let call = web.call("ADD").env("CNI_CONTAINERID", &format!("c{port}"));
            let words: Vec<_> = words.split(' ').collect();
            let call = call.ports([tcp(port)]).set(key, words);
            call.ok();
            call
        })
        .collect();
    for ((port, (words, matches)), call) in (PORT..).zip(table).zip(calls) {
        println!("{key}: {words}");
        node.serve_over(Proto::Tcp, first, port);
        node.serve_over(Proto::Tcp, second, port);
        let callers = [(&node.client, first), (&node.client, second), (&far, first)];
        for ((caller, address), matched) in callers.into_iter().zip(matches) {
            caller.expect(if *matched { &web } else { node }, address, port);
        }
        let other_family = if first == NODE { NODE6 } else { NODE };
        far.expect(&web, other_family, port);
        call.env("CNI_COMMAND", "CHECK").ok();
    }
}

#[test]
fn ipv4_in_iptables_words() {
    on_node(|node| {
        let table = [
            ("-s 192.0.2.0/24", [true, true, false]),
            ("! -s 192.0.2.100", [false, false, true]),
            ("--source 10.0.0.0/8,198.51.100.64/26", [false, false, true]),
            ("-d 192.0.2.2", [false, true, false]),
            ("! -d 192.0.2.2/31", [true, false, true]),
            ("-i to-far", [false, false, true]),
            ("! -i to-f+", [true, true, false]),
            ("-i to-f", [false, false, false]),
            ("-i to-client ! -d 192.0.2.1", [false, true, false]),
        ];
        expect_matches(node, "conditionsV4", &table);
    });
}

#[test]
fn ipv4_in_nftables_words() {
    on_node(|node| {
        let table = [
            ("ip saddr 192.0.2.0/24", [true, true, false]),
            ("ip saddr != 192.0.2.100", [false, false, true]),
            (
                "ip saddr { 10.0.0.0/8, 198.51.100.100 }",
                [false, false, true],
            ),
            ("ip daddr != { 192.0.2.2, 10.0.0.1 }", [true, false, true]),
            ("iifname \"to-c*\"", [true, true, false]),
            ("iifname != to-client", [false, false, true]),
            ("ip daddr 192.0.2.1 iif to-client", [true, false, false]),
        ];
        expect_matches(node, "conditionsV4", &table);
    });
}

#[test]
fn ipv6_in_both_syntaxes() {
    on_node(|node| {
        let table = [
            ("-s 2001:db8:1::/64", [true, true, false]),
            ("! -d 2001:db8:1::2", [true, false, true]),
            ("-i to-far", [false, false, true]),
            ("ip6 saddr != 2001:db8::/47", [false, false, true]),
            ("ip6 daddr 2001:db8:1::2", [false, true, false]),
        ];
        expect_matches(node, "conditionsV6", &table);
    });
}

#[test]
fn they_apply_to_the_node_itself_and_go_with_their_last_pod() {
    on_node(|node| {
        let start = |name, port| {
            let spec = node.pod(name).ports([tcp(port)]);
            spec.key("conditionsV4", ["!", "-d", "127.0.0.0/8"]).start()
        };
        let (web, twin) = (start("web", PORT), start("twin", 8081));
        node.serve(LOCALHOST, PORT);
        twin.delete();
        node.expect(node, LOCALHOST, PORT);
        node.expect(&web, NODE, PORT);
        web.delete();
        web.is_forgotten().unwrap();
    });
}
