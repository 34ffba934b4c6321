//! Fabrics. All but `kubelets` run on the real API server with stand-ins for kubelet and the primary.

mod changes;
mod filters;
mod firewalls;
mod kubelets;
mod mending;
mod removal;
mod traffic;

use std::process::Command;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use berth_integration::berth::Berth;
use berth_integration::fabric::{Gateway, Lab, MILAN, Pod, Remote, TURIN, row};
use berth_integration::{Machine, SLOW};
use berth_tests::{Host, Kind, POD_PORT, Proto, Running, eventually, in_parallel, isolated_for};
use serde_json::{Value, json};

/// A lab with a pod on every node, and Milan's gateway on n2.
struct World {
    pods: Vec<Pod>,
    milan: Gateway,
    lab: Lab,
}

impl World {
    fn start(kind: Kind, machines: u8) -> Self {
        let lab = Lab::start(kind, machines);
        let pods = in_parallel(&lab.nodes, |node| {
            lab.pod(node, &format!("pod-{}", node.name), 10)
        });
        let milan = lab.gateway(&lab.nodes[1], "milan", 20, MILAN);
        Self { pods, milan, lab }
    }

    fn start_agents(&self) {
        self.lab.start_agents(&self.lab.config(&[MILAN]));
        self.expect_traffic(&self.milan);
    }

    /// Requires that every pod reaches the host behind `gateway` as itself, and is reached by it.
    #[track_caller]
    fn expect_traffic(&self, gateway: &Gateway) {
        self.lab.expect_ready(gateway);
        self.pods
            .iter()
            .for_each(|pod| expect_both_ways(pod, gateway));
    }
}

#[test]
fn under_flannel_in_both_families() {
    isolated_for(SLOW * 5, || {
        let world = World::start(Kind::Flannel, 3);
        for (name, scenario) in [
            (
                "observe mode",
                removal::observing_builds_nothing as fn(&World),
            ),
            ("start", World::start_agents),
            ("nodes", traffic::nodes_use_their_proven_source),
            ("sizes", traffic::full_size_packets_pass_whole),
            ("restarts", mending::a_restart_changes_nothing),
            ("damage", mending::every_attribute_is_mended),
            ("reloads", mending::a_firewall_reload_is_survived),
            ("silence", mending::status_follows_the_probes),
            ("filters", filters::only_the_two_ends_get_into_the_tunnel),
            ("sources", filters::inner_sources_are_checked),
            ("leaks", changes::nothing_takes_the_default_route),
            ("a new source", changes::a_new_source_is_followed),
            ("two fabrics", changes::a_second_gateway_moves),
            ("overlaps", removal::an_overlap_changes_nothing),
            ("removal", removal::each_node_cleans_up_by_itself),
        ] {
            announce(name);
            scenario(&world);
        }
    });
}

#[test]
fn under_calico_behind_firewalls() {
    isolated_for(SLOW * 5, || {
        let world = World::start(Kind::CalicoNoEncap, 2);
        for (name, scenario) in [
            ("start", World::start_agents as fn(&World)),
            ("nodes", traffic::nodes_use_their_proven_source),
            (
                "blocks",
                traffic::calico_blocks_and_borrowed_addresses_are_reached,
            ),
            ("filters", filters::only_the_two_ends_get_into_the_tunnel),
            ("FORWARD", firewalls::forward_drops_are_passed_after_policy),
            ("firewalld", firewalls::firewalld_is_left_alone),
            ("peers", changes::one_peer_among_many_is_touched_alone),
            (
                "uninstall",
                removal::remove_mode_and_uninstall_leave_nothing,
            ),
        ] {
            announce(name);
            scenario(&world);
        }
    });
}

#[test]
fn over_calicos_overlay() {
    isolated_for(SLOW * 2, || {
        let world = World::start(Kind::CalicoVxlan, 2);
        world.start_agents();
        traffic::nodes_use_their_proven_source(&world);
        traffic::full_size_packets_pass_whole(&world);
    });
}

fn announce(scenario: &str) {
    eprintln!(
        "{}: {scenario}",
        humantime::format_rfc3339_millis(SystemTime::now())
    );
}

#[track_caller]
fn expect_both_ways(pod: &Pod, gateway: &Gateway) {
    for (own, remote) in pod.addresses.iter().zip(gateway.remote.addresses()) {
        let seen = eventually(|| pod.reaches(&gateway.behind, Proto::Tcp, &remote, POD_PORT));
        assert_eq!(&seen, own);
        assert_eq!(gateway.behind.expect_both(pod, own, POD_PORT), remote);
    }
}

fn fabric(node: &Machine, remote: Remote) -> Result<Value> {
    row(&Berth(node).status()?, remote)
}

/// Waits until Milan's fabric is ready on `node`, or is not, and returns its status.
#[track_caller]
fn expect_readiness(node: &Machine, ready: bool) -> Value {
    eventually(|| {
        let row = fabric(node, MILAN)?;
        ensure!(row["ready"] == ready, "on {}: {row}", node.name);
        Ok(row)
    })
}

/// Waits for a finding whose text has `words`.
#[track_caller]
fn expect_finding(node: &Machine, code: &str, words: &str) -> Value {
    eventually(|| {
        let status = Berth(node).status()?;
        let mut findings = status["findings"].as_array().into_iter().flatten();
        let found = findings.find(|each| each["code"] == code && each.to_string().contains(words));
        found
            .cloned()
            .with_context(|| format!("no {code} with {words:?}: {}", status["findings"]))
    })
}

/// The name of the first link of the fabrics'.
#[track_caller]
fn tunnel(host: &Host) -> String {
    let links = host.show("link show type vxlan");
    let names = links
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|link| link["ifname"].as_str());
    names
        .into_iter()
        .find(|name| name.contains("berth"))
        .expect("a tunnel")
        .to_owned()
}

/// What a host holds of the fabrics', without the numbers that the kernel hands out.
fn holdings(host: &Host) -> Vec<String> {
    let script = r#"
        for family in -4 -6; do
            ip $family rule | grep '^97:'
            ip $family route show table all | grep -E 'table 16[0-9]{8}|berth' | grep -v 'proto kernel'
            ip $family -o addr | grep berth | grep -v fe80 | cut -d: -f2-
            ip $family neigh show nud permanent | grep berth
        done
        ip -d -o link | grep berth | cut -d: -f2-
        bridge fdb | grep berth
        grep . /proc/sys/net/ipv4/conf/*berth*/rp_filter /proc/sys/net/ipv4/conf/*berth*/forwarding
        for table in berth_fabric berth_gateway; do nft list table inet $table; done
        for save in iptables-nft-save ip6tables-nft-save iptables-legacy-save 'nft list ruleset'; do
            $save | grep 'berth fabric'
        done"#;
    let listed = host.try_run(&["sh", "-c", script], "").stdout;
    let mut lines: Vec<_> = listed.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

#[track_caller]
fn expect_holdings(host: &Host, wanted: &[String], after: &str) {
    eventually(|| {
        let held = holdings(host);
        let lacking: Vec<_> = wanted.iter().filter(|line| !held.contains(line)).collect();
        let extra: Vec<_> = held.iter().filter(|line| !wanted.contains(line)).collect();
        ensure!(
            held == wanted,
            "after {after}, {} lacks {lacking:#?} and has {extra:#?}",
            host.name
        );
        Ok(())
    });
}

/// Hears every change to a host's links, addresses, routes, rules, fixed neighbours and nftables.
struct Witness<'a> {
    host: &'a Host,
    monitors: [Running; 2],
}

impl<'a> Witness<'a> {
    fn start(host: &'a Host) -> Self {
        let start = |line: &str| {
            let mut command = Command::new("stdbuf");
            host.enter(|| Running::start(command.arg("-oL").args(line.split(' ')), ""))
        };
        let monitors = ["ip -o monitor link address route rule neigh", "nft monitor"].map(start);
        let witness = Self { host, monitors };
        witness.catch_up("start");
        witness
    }

    /// Makes changes of its own until both monitors have shown one.
    fn catch_up(&self, mark: &str) {
        let rule = format!("iif witness-{mark} table 7");
        eventually(|| {
            self.host.ip(&format!("rule add {rule}; rule del {rule}"));
            self.host.nft(&format!(
                "add table ip witness-{mark}; delete table ip witness-{mark}"
            ));
            let heard = |monitor: &Running| monitor.log().contains(&format!("witness-{mark}"));
            ensure!(self.monitors.iter().all(heard), "the monitors are silent");
            Ok(())
        });
    }

    /// The changes to what the fabrics hold.
    fn changes(self) -> Vec<String> {
        self.catch_up("end");
        let log = self.monitors.each_ref().map(Running::log).concat();
        let is_ours = |line: &&str| {
            ["cniberth", "berthgw", "berth_", "proto 96", "proto 97"]
                .iter()
                .any(|word| line.contains(word))
                && !line.contains("NOARP")
        };
        log.lines().filter(is_ours).map(str::to_owned).collect()
    }
}
