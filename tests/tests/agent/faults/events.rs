//! Events that are lost, or not to be had.

use std::process::Command;

use berth_agent::firewall::Backend;
use nix::sys::signal::Signal;

use super::*;
use crate::firewall::map_with_portmap;

/// Does `damage` unheard: while the agent is stopped, after a flood on `host` has filled its queue.
fn unheard(agent: &mut Agent, netlink: Netlink, host: &Host, damage: impl FnOnce()) {
    settles(|| is_well(agent));
    agent.signal(Signal::SIGSTOP);
    netlink.flood(host);
    assert!(netlink.overrun_sockets() > 0, "nothing overran");
    damage();
    agent.signal(Signal::SIGCONT);
}

#[test]
fn an_overrun_on_the_node_hides_no_damage_to_a_veth() {
    isolated(|| {
        let node = node_with(Kind::CalicoVxlan);
        let mut agent = join();
        let web = run_pod(&node, "web", 8080);
        unheard(&mut agent, Netlink::Route, &node, || {
            node.ip(&format!("link set {} down", web.veth));
        });
        eventually(|| serves(&node, &web, 8080));
    });
}

#[test]
fn an_overrun_in_one_pod_hides_no_damage_to_another() {
    isolated(|| {
        let node = node_with(Kind::CalicoVxlan);
        let mut agent = join();
        let (web, noisy) = (run_pod(&node, "web", 8080), run_pod(&node, "noisy", 8081));
        unheard(&mut agent, Netlink::Route, &noisy, || {
            web.ip("route del 10.71.0.0/16");
        });
        eventually(|| has_route(&web));
    });
}

#[test]
fn an_overrun_in_nftables_hides_neither_a_flush_nor_a_dead_pods_rules() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let dead = node.pod("dead").ports([tcp(8080)]).wire();
        map_with_portmap(&dead, Backend::Nftables);
        let saved = node.run("nft list table ip cni_hostport");
        dead.unplug();
        let mut agent = join();
        let web = run_pod(&node, "web", 8080);
        eventually(|| serves(&node, &web, 8080));
        unheard(&mut agent, Netlink::Netfilter, &node, || {
            node.nft(&format!("delete table inet berth\n{saved}"));
        });
        settles(|| serves(&node, &web, 8080));
    });
}

/// A user namespace has inotify limits of its own, so the machine's are left alone.
fn files_are_polled_while_inotify_lacks(what: &str) {
    node_with(Kind::CalicoVxlan);
    let limit = format!("/proc/sys/user/max_inotify_{what}");
    let (mut command, inner) = (Command::new("unshare"), agent::command(&["run"]));
    let script = format!("echo 0 >{limit} && exec \"$@\"");
    command.args(["--map-root-user", "sh", "-c", &script, "-"]);
    let agent = Agent::start_with(command.arg(inner.get_program()).args(inner.get_args()));
    eventually(|| names(&agent, "folders-polled", &format!("no inotify {what}")));
    rewrite_source(1400);
    agent::configure(&serde_json::json!({"routes": [{"dst": "10.72.0.0/16"}]}));
    eventually(|| {
        let chain = Runtime::default().chain()?.to_string();
        ensure!(chain.contains("10.72.0.0/16"), "{chain}");
        chain_has_mtu(1400)
    });

    let mut raise = Command::new("nsenter");
    raise.args([
        "--user",
        "--target",
        &agent.pid().to_string(),
        "tee",
        &limit,
    ]);
    Running::start(&mut raise, "100").wait().text();
    eventually(|| {
        let findings = agent.status()?["findings"].to_string();
        ensure!(!findings.contains("folders-polled"), "{findings}");
        Ok(())
    });
}

#[test]
fn inotify_watches_run_out() {
    isolated(|| files_are_polled_while_inotify_lacks("watches"));
}

#[test]
fn inotify_instances_run_out() {
    isolated(|| files_are_polled_while_inotify_lacks("instances"));
}
