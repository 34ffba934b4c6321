//! What goes wrong with Liqo's tunnels, in turn, on one cluster. The gateway starts on n1.

use std::time::Instant;

use anyhow::ensure;
use berth_tests::{POD_PORT, Proto, in_parallel, steadily};
use serde_json::json;

use crate::api::{self, LIQO};
use crate::cluster::{Cluster, NODES};
use crate::peer::{Peer, gateway_link};
use crate::stand_in::PORT;

const MILAN: Peer = Peer {
    name: "milan",
    number: 1,
};
const TURIN: Peer = Peer {
    name: "turin",
    number: 2,
};
/// n2's addresses, on its uplink and on `flannel.1`.
const UPLINK: &str = "192.0.2.12";
const OVERLAY: &str = "10.244.2.0";

type Scenario = fn(&mut Cluster);

pub fn all(cluster: &mut Cluster) {
    let scenarios: [(&str, Scenario); 7] = [
        (
            "without berth, a late flannel cuts a node off",
            a_late_flannel_cuts_a_node_off,
        ),
        (
            "observe mode reports that, and patches nothing",
            observe_mode_only_reports,
        ),
        (
            "manage mode restores traffic, and keeps it",
            manage_mode_restores_traffic,
        ),
        (
            "ids are renumbered, and one node reboots",
            renumbering_cuts_off_the_rebooted_node,
        ),
        ("both ends are damaged", damage_is_named_at_both_ends),
        ("the gateway moves", the_remedies_work),
        (
            "two gateways need different sources",
            a_conflict_is_reported_without_flapping,
        ),
    ];
    for (what, scenario) in scenarios {
        let began = Instant::now();
        eprintln!("{what}");
        scenario(cluster);
        eprintln!("  passed in {:.0?}", began.elapsed());
    }
}

#[track_caller]
fn expect_words(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "no {word:?} in {text}");
    }
}

#[track_caller]
fn expect_event(cluster: &mut Cluster, node: u8, reason: &str, words: &str) {
    cluster.until(|cluster| {
        let events = cluster.events(node, reason);
        ensure!(
            events.iter().any(|event| event.contains(words)),
            "{reason} on n{node}: {events:?}"
        );
        Ok(())
    });
}

#[track_caller]
fn expect_published(cluster: &mut Cluster, node: u8, source: &str) {
    cluster.until(|cluster| {
        let (found, _) = cluster.published(node);
        ensure!(
            found == source,
            "n{node} has published {found}, not {source}"
        );
        Ok(())
    });
}

fn expect_cut_off(cluster: &Cluster, node: u8, peer: Peer) {
    cluster
        .node(node)
        .expect_nobody(Proto::Tcp, &peer.far_address(), POD_PORT);
}

fn set_mode(node: u8, mode: Option<&str>) {
    let change = json!({"metadata": {"labels": {"berth.cni/mode": mode}}});
    api::patch(&format!("/api/v1/nodes/n{node}"), &change);
}

fn a_late_flannel_cuts_a_node_off(cluster: &mut Cluster) {
    in_parallel([1, 3], |node| cluster.start_flannel(node));
    cluster.start_gateway(MILAN, 1);
    cluster.number_tunnels(MILAN, 10);
    (1..=NODES).for_each(|node| cluster.start_fabric(node));
    expect_published(cluster, 2, UPLINK);
    cluster.start_flannel(2);
    cluster.until(|cluster| {
        let far_end = cluster.gateways[MILAN.name]
            .pod
            .link_is_up(&gateway_link(2));
        ensure!(
            far_end && cluster.node(2).link_is_up(&MILAN.link()),
            "n2's tunnel is not built"
        );
        [1, 3]
            .into_iter()
            .try_for_each(|node| cluster.reaches(cluster.node(node), MILAN).map(drop))
    });
    expect_cut_off(cluster, 2, MILAN);
    assert_eq!(cluster.published(2).0, UPLINK);
}

fn observe_mode_only_reports(cluster: &mut Cluster) {
    let before = [1, 2, 3].map(|node| cluster.published(node));
    set_mode(2, Some("observe"));
    (1..=NODES).for_each(|node| cluster.start_agent(node));
    let report =
        cluster.until(|cluster| cluster.reports(2, &["liqo-source-wrong", "liqo-cut-off"]));
    expect_words(&report, &[UPLINK, OVERLAY, "kubectl patch internalnode n2"]);
    expect_event(cluster, 2, "LiqoSourceWrong", OVERLAY);
    for node in [1, 3] {
        cluster.until(|cluster| {
            cluster
                .is_connected(node)
                .and_then(|()| cluster.reports(node, &[]))
        });
    }
    assert_eq!([1, 2, 3].map(|node| cluster.published(node)), before);
    expect_cut_off(cluster, 2, MILAN);
}

fn manage_mode_restores_traffic(cluster: &mut Cluster) {
    set_mode(2, None);
    cluster.until(Cluster::is_well);
    assert_eq!(cluster.published(2).0, OVERLAY);
    expect_event(
        cluster,
        2,
        "LiqoSourceCorrected",
        &format!("remote was {UPLINK}"),
    );

    // Liqo may write a wrong source again at any time, and in either field.
    for (node, side) in [(2, "remote"), (1, "local")] {
        let change = json!({"status": {"nodeIP": {side: "192.0.2.99"}}});
        api::patch(&format!("{LIQO}/internalnodes/n{node}/status"), &change);
        expect_event(
            cluster,
            node,
            "LiqoSourceCorrected",
            &format!("{side} was 192.0.2.99"),
        );
    }
    cluster.until(Cluster::is_well);
}

fn renumbering_cuts_off_the_rebooted_node(cluster: &mut Cluster) {
    let earlier = [1, 3].map(|node| cluster.events(node, "LiqoCutOff"));
    cluster.number_tunnels(MILAN, 20);
    cluster.reboot(2);
    cluster.start_flannel(2);
    cluster.start_fabric(2);
    cluster.start_agent(2);
    if !cluster.release.keeps_old_ids() {
        return cluster.until(Cluster::is_well);
    }
    let report = cluster.until(|cluster| {
        let report = cluster.reports(2, &["liqo-cut-off"])?;
        ensure!(report.contains("the gateway's end differs"), "{report}");
        Ok(report)
    });
    expect_words(
        &report,
        &[
            "node n2 is cut off",
            "kubectl delete pod -n liqo-tenant-milan",
        ],
    );
    expect_cut_off(cluster, 2, MILAN);
    expect_event(cluster, 2, "LiqoCutOff", "node n2 is cut off");

    // The others' two ends agree on the old id, so they still pass packets.
    let [gateways, other] = [1, 3].map(|node| {
        cluster.until(|cluster| {
            cluster
                .is_connected(node)
                .and_then(|()| cluster.reports(node, &["liqo-id-mismatch"]))
        })
    });
    expect_words(&gateways, &["for node n2, liqo.node2 has id 12, not 22"]);
    expect_words(
        &other,
        &["liqo.milan has id 13, not 23", "restart the gateway"],
    );
    expect_event(cluster, 1, "LiqoIdMismatch", "gateway liqo-tenant-milan/");
    assert_eq!(
        [1, 3].map(|node| cluster.events(node, "LiqoCutOff")),
        earlier
    );

    cluster.start_gateway(MILAN, 1);
    cluster.until(Cluster::is_well);
}

fn damage_is_named_at_both_ends(cluster: &mut Cluster) {
    let link = MILAN.link();
    // The kernel resets the MTU with the remote, so that is put back.
    cluster.gateways[MILAN.name].pod.ip(
        "link set liqo.node2 type geneve id 22 remote 192.0.2.98; link set liqo.node2 mtu 1340
         addr flush dev liqo.node3",
    );
    cluster.node(2).ip(&format!("addr flush dev {link}"));
    cluster.node(3).ip(&format!(
        "link set {link} type geneve id 23 remote 10.244.1.99; link set {link} mtu 1340"
    ));
    for (node, codes, words) in [
        (
            1,
            ["liqo-remote-wrong", "liqo-address-lost"],
            [
                "for node n2, liqo.node2 has remote 192.0.2.98, not 10.244.2.0",
                "for node n3, liqo.node3 lacks its address 10.80.1.1",
            ],
        ),
        (
            2,
            ["liqo-address-lost", "liqo-cut-off"],
            ["liqo.milan lacks its address 10.80.0.2", "spec.nodeName=n2"],
        ),
        (
            3,
            ["liqo-remote-wrong", "liqo-cut-off"],
            ["liqo.milan has remote 10.244.1.99", "spec.nodeName=n3"],
        ),
    ] {
        expect_words(
            &cluster.until(|cluster| cluster.reports(node, &codes)),
            &words,
        );
    }
    expect_event(cluster, 1, "LiqoRemoteWrong", "Remedy: restart the gateway");
    expect_event(
        cluster,
        2,
        "LiqoAddressLost",
        "Remedy: restart Liqo's fabric",
    );
}

/// The new gateway runs on another node, whose agent takes over its inspection.
fn the_remedies_work(cluster: &mut Cluster) {
    cluster.start_fabric(2);
    cluster.start_gateway(MILAN, 3);
    cluster.until(Cluster::is_well);
}

fn a_conflict_is_reported_without_flapping(cluster: &mut Cluster) {
    // As under flannel's DirectRouting: n1 and n2 share a subnet, and n3 does not.
    cluster
        .node(2)
        .ip("route replace 10.244.1.0/24 via 192.0.2.11");
    cluster
        .node(1)
        .ip(&format!("route replace 10.244.2.0/24 via {UPLINK}"));
    // Liqo exempts a gateway's tunnel packets from the primary's masquerade.
    cluster.node(1).iptables(&format!(
        "*nat\n-I POSTROUTING -p udp --dport {PORT} -j ACCEPT\nCOMMIT"
    ));
    cluster.start_gateway(TURIN, 1);
    cluster.number_tunnels(TURIN, 30);
    let report =
        cluster.until(|cluster| cluster.reports(2, &["liqo-source-conflict", "liqo-cut-off"]));
    expect_words(
        &report,
        &[
            &format!("{OVERLAY} for liqo-tenant-milan/"),
            &format!("{UPLINK} for liqo-tenant-turin/"),
        ],
    );
    expect_event(cluster, 2, "LiqoSourceConflict", "it holds one address");

    // Whichever of the two Liqo writes last, stays.
    for (source, served) in [(OVERLAY, MILAN), (UPLINK, TURIN)] {
        api::patch(
            &format!("{LIQO}/internalnodes/n2/status"),
            &json!({"status": {"nodeIP": {"remote": source}}}),
        );
        let written = cluster.published(2);
        cluster.until(|cluster| {
            let report = cluster.reports(2, &["liqo-source-conflict", "liqo-cut-off"])?;
            ensure!(
                report.contains(&format!("it holds one address, {source}")),
                "{report}"
            );
            cluster.reaches(cluster.node(2), served)
        });
        steadily(|| {
            ensure!(
                cluster.published(2) == written && written.0 == source,
                "the field was written"
            );
            Ok(())
        });
    }
}
