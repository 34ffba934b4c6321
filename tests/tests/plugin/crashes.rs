//! A kill at any instant, and damaged state, leave nothing that the next call does not cure.

use std::fs;

use berth_tests::*;
use serde_json::json;

use crate::{PORT, on_node};

fn victim(node: &Node) -> Pod {
    let spec = node.pod("web").wiring(Wiring::Ptp).ports(tcp_and_udp(PORT));
    spec.key("routes", json!([{"dst": "10.71.0.0/16"}])).wire()
}

/// A DEL that does not go on to run portmap, which would only cost time here.
fn del(pod: &Pod) -> Call {
    pod.call("DEL").env("CNI_PATH", isolate::BIN)
}

/// Calls `round` with 0, 1, 2... until the plugin outruns the kill.
fn at_every_instant(round: impl Fn(usize) -> bool) {
    let rounds = (0..).take_while(|calls| {
        println!("killed after {calls} system calls");
        round(*calls)
    });
    assert!(rounds.count() > 10, "the plugin was hardly ever killed");
}

#[test]
fn del_cleans_up_after_a_killed_first_add_exhaustively() {
    on_node(|node| {
        let web = victim(node);
        at_every_instant(|calls| {
            node.flush_ruleset();
            let _ = fs::remove_dir_all(files::STATE_DIR);
            let killed = web.call("ADD").killed_after(calls);
            del(&web).without("prevResult").ok();
            web.is_forgotten().unwrap();
            killed
        });
    });
}

#[test]
fn a_killed_takeover_is_all_or_nothing_and_can_be_retried_exhaustively() {
    on_node(|node| {
        let (old, web) = (
            node.pod("old").ports(tcp_and_udp(PORT)).wire(),
            victim(node),
        );
        let who = |proto| eventually(|| Ok(node.client.ask(proto, NODE, PORT)?)).who;
        at_every_instant(|calls| {
            old.add();
            let killed = web.call("ADD").killed_after(calls);
            assert_eq!(who(Proto::Tcp), who(Proto::Udp));
            web.add();
            del(&old).ok();
            node.client.expect_both(&web, NODE, PORT);
            web.call("CHECK").ok();
            del(&web).ok();
            killed
        });
        web.is_forgotten().unwrap();
    });
}

#[test]
fn a_killed_del_can_be_retried_exhaustively() {
    on_node(|node| {
        let (other, web) = (node.pod("other").ports([tcp(8081)]).start(), victim(node));
        node.serve(NODE, PORT);
        let flow = node.client.connect(Proto::Udp, NODE, PORT);
        at_every_instant(|calls| {
            web.add();
            flow.expect(&web);
            let killed = del(&web).killed_after(calls);
            node.client.expect(&other, NODE, 8081);
            del(&web)
                .without("prevResult")
                .without("runtimeConfig")
                .ok();
            web.is_forgotten().unwrap();
            flow.expect(node);
            killed
        });
    });
}

#[test]
fn damaged_or_lost_records_stop_neither_add_nor_del() {
    on_node(|node| {
        let web = victim(node);
        let other = node.pod("other").ports([tcp(PORT)]).wire();
        let damages: [&dyn Fn(); 3] = [
            &|| {
                files::tree(files::STATE_DIR)
                    .iter()
                    .for_each(|path| files::write(path, ""))
            },
            &|| {
                files::tree(files::STATE_DIR)
                    .iter()
                    .for_each(|path| files::write(path, b"\xff{"))
            },
            &|| fs::remove_dir_all(files::STATE_DIR).unwrap(),
        ];
        for damage in damages {
            web.add();
            damage();
            other.add();
            node.client.expect(&other, NODE, PORT);
            del(&web).ok();
            node.client.expect(&other, NODE, PORT);
            node.client.expect_nobody(Proto::Udp, NODE, PORT);
            del(&other).ok();
            other.is_forgotten().unwrap();
        }
    });
}
