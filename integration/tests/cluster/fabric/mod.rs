//! Fabrics. All but the first test run on the real API server with stand-ins for kubelet and the primary.

mod changes;
mod filters;
mod firewalls;
mod formats;
mod mending;
mod removal;
mod traffic;

use anyhow::{Context, ensure};
use berth_integration::berth::Berth;
use berth_integration::fabric::{
    Gateway, Lab, MILAN, Pod, Remote, TURIN, Witness, expect_readiness, fabric, holdings,
};
use berth_integration::{Machine, Replayed, SLOW, isolated_cluster, scenario};
use berth_tests::{Host, Kind, POD_PORT, Proto, eventually, in_parallel};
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
fn under_kubelets_through_a_reboot_restarts_a_new_node_and_a_move() {
    let primary = Replayed {
        kind: Kind::Flannel,
        machines: 3,
    };
    isolated_cluster(SLOW * 10, || {
        scenario::fabric::survive(Box::new(primary), false)
    });
}

#[test]
fn under_flannel_in_both_families() {
    isolated_cluster(SLOW * 5, || {
        let world = World::start(Kind::Flannel, 3);
        for (name, case) in [
            (
                "observe mode",
                removal::observing_builds_nothing as fn(&World),
            ),
            ("start", World::start_agents),
            ("nodes", traffic::nodes_use_their_proven_source),
            ("services", traffic::a_service_may_have_a_remote_endpoint),
            (
                "loops",
                traffic::a_gateway_with_no_way_onward_returns_nothing,
            ),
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
            (
                "no overlaps",
                removal::guards_and_service_addresses_are_no_overlap,
            ),
            ("removal", removal::each_node_cleans_up_by_itself),
        ] {
            eprintln!("{name}");
            case(&world);
        }
    });
}

#[test]
fn under_calico_behind_firewalls() {
    isolated_cluster(SLOW * 5, || {
        let world = World::start(Kind::CalicoNoEncap, 2);
        for (name, case) in [
            ("start", World::start_agents as fn(&World)),
            ("nodes", traffic::nodes_use_their_proven_source),
            (
                "blocks",
                traffic::calico_blocks_and_borrowed_addresses_are_reached,
            ),
            ("filters", filters::only_the_two_ends_get_into_the_tunnel),
            ("FORWARD", firewalls::forward_drops_are_passed_after_policy),
            ("site chains", firewalls::policy_after_a_site_chain_applies),
            ("firewalld", firewalls::firewalld_is_left_alone),
            ("peers", changes::one_peer_among_many_is_touched_alone),
            (
                "uninstall",
                removal::remove_mode_and_uninstall_leave_nothing,
            ),
        ] {
            eprintln!("{name}");
            case(&world);
        }
    });
}

#[test]
fn over_calicos_overlay() {
    isolated_cluster(SLOW * 2, || {
        let world = World::start(Kind::CalicoVxlan, 2);
        world.start_agents();
        traffic::nodes_use_their_proven_source(&world);
        traffic::a_service_may_have_a_remote_endpoint(&world);
        traffic::a_gateway_with_no_way_onward_returns_nothing(&world);
        traffic::full_size_packets_pass_whole(&world);
    });
}

#[track_caller]
fn expect_both_ways(pod: &Pod, gateway: &Gateway) {
    for (own, remote) in pod.addresses.iter().zip(gateway.remote.addresses()) {
        let seen = eventually(|| pod.reaches(&gateway.behind, Proto::Tcp, &remote, POD_PORT));
        assert_eq!(&seen, own);
        assert_eq!(gateway.behind.expect_both(pod, own, POD_PORT), remote);
    }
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
