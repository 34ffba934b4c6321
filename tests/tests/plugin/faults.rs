//! The machine fails under the plugin. Pods start and stop all the same.

use std::process::Command;

use berth_tests::*;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{PORT, on_node};

fn web(node: &Node) -> Pod {
    let spec = node.pod("web").version("1.1.0").ports(tcp_and_udp(PORT));
    spec.key("routes", json!([{"dst": "10.71.0.0/16"}])).wire()
}

/// Every verb but DEL, for a pod that stays.
fn starts(node: &Node, pod: &Pod) -> Outcome {
    let added = pod.call("ADD").run();
    added.ok();
    let valid = json!([{"containerID": pod.id, "ifname": "eth0"}]);
    for verb in ["VERSION", "STATUS", "GC", "CHECK"] {
        pod.call(verb)
            .set("cni.dev/valid-attachments", valid.clone())
            .ok();
    }
    node.client.expect_both(pod, NODE, PORT);
    added
}

fn stops(node: &Node, pod: &Pod) {
    pod.call("DEL").env("CNI_PATH", isolate::BIN).ok();
    node.client.expect(node, NODE, PORT);
    assert_eq!(pod.route_to(REMOTE)["dst"], "default");
}

#[test]
fn every_verb_works_when_run_is_full_or_read_only() {
    on_node(|node| {
        node.serve(NODE, PORT);
        let web = web(node);
        for fault in DiskFault::ALL {
            // On a folder that berth has never used, and then on one that holds the pod's record.
            let run = Disk::mount(files::STATE_DIR);
            run.fail(fault);
            let added = starts(node, &web);
            assert!(added.stderr.contains(fault.cause()), "{added}");
            stops(node, &web);
            web.is_forgotten().unwrap();

            run.mend();
            web.add();
            run.fail(fault);
            stops(node, &web);
            starts(node, &web);
            run.mend();
            stops(node, &web);
            web.is_forgotten().unwrap();
        }
    });
}

#[test]
fn every_verb_works_on_a_damaged_record() {
    on_node(|node| {
        node.serve(NODE, PORT);
        let web = web(node);
        for (damage, cause) in files::DAMAGES {
            web.add();
            let record = files::tree(files::RECORDS).remove(0);
            damage(&record);
            web.call("CHECK").ok();
            let collected = web
                .call("GC")
                .set("cni.dev/valid-attachments", json!([]))
                .run();
            assert!(
                collected.success() && collected.stderr.contains(cause),
                "{collected}"
            );
            starts(node, &web);
            assert!(files::read(&record).contains(&web.id));

            damage(&record);
            stops(node, &web);
            assert_eq!(files::names(files::RECORDS), [""; 0]);
        }
    });
}

fn held(node: &Node, hold: u32) -> Pod {
    let spec = node.pod("held").key("waitFor", ["vpn0"]);
    spec.key("holdSeconds", hold).key("waitSeconds", 0).wire()
}

/// Whether an ADD passes that comes `seconds` from now, by the boot clock of a time namespace.
fn passes_in(seconds: u32, pod: &Pod) -> bool {
    let call = pod.call("ADD");
    let (inner, mut command) = (call.command(), Command::new("unshare"));
    command.args(["--fork", "--time", "--boottime", &seconds.to_string()]);
    command.envs(
        inner
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    let outcome = Running::start(command.arg(inner.get_program()), call.conf.to_string()).wait();
    assert!(
        outcome.success() || outcome.refused().code == 11,
        "{outcome}"
    );
    outcome.success()
}

#[test]
fn an_outage_that_nobody_saw_end_does_not_use_up_the_next_ones_hold() {
    on_node(|node| {
        let pod = held(node, 1000);
        let retries_from = |start: u32| {
            let mut tries = (start..start + 2000).step_by(30);
            tries.find(|later| passes_in(*later, &pod)).unwrap() - start
        };
        for outage in [0, 10_000, 20_000] {
            assert!(retries_from(outage) > 900, "the outage at {outage} s");
        }
    });
}

#[test]
fn a_runtime_that_seldom_retries_is_not_held_for_ever() {
    on_node(|node| {
        let pod = held(node, 1000);
        assert_eq!(
            [0, 5000, 10_000].map(|later| passes_in(later, &pod)),
            [false, false, true]
        );
    });
}

#[test]
fn a_hold_that_cannot_be_timed_counts_from_the_boot() {
    on_node(|node| {
        let (pod, run) = (held(node, 1000), Disk::mount(files::STATE_DIR));
        for fault in DiskFault::ALL {
            run.fail(fault);
            assert!(passes_in(1000, &pod));
            run.mend();
        }
    });
}

#[test]
fn a_held_add_that_has_lost_events_sees_the_gate_open() {
    on_node(|node| {
        let mut add = held(node, 0).call("ADD").set("waitSeconds", 120).spawn();
        add.expect_blocked("for vpn0");
        // Until it has subscribed, nothing can overrun.
        eventually(|| {
            add.signal(Signal::SIGCONT);
            add.expect_blocked("for vpn0");
            add.signal(Signal::SIGSTOP);
            Netlink::Route.flood(node);
            anyhow::ensure!(Netlink::Route.overrun_sockets() > 0, "nothing overran");
            Ok(())
        });
        node.ip("link add vpn0 up type veth peer name vpn1; link set vpn1 up");
        node.ip("addr add 10.1.0.1/32 dev vpn0");
        add.signal(Signal::SIGCONT);
        add.expect_end().ok();
    });
}
