//! Every primary and mode: nothing but the source that the peer sees is ever published.

use anyhow::ensure;
use berth_tests::files::{BIN_DIR, CONF_DIR};
use berth_tests::{Host, NODE, PEER, Step, eventually_within, isolated, isolated_for, settles};

use super::*;

/// Starts the primary step by step under a running agent.
fn boots(kind: Kind, seed: Option<u64>) {
    let cluster = Cluster::boot();
    let mut primary = cluster.primary(kind);
    assert_eq!(cluster.expect(&cluster.target, TARGET, TARGET_PORT), NODE);
    let agent = start_agent();
    eventually(|| broken(&agent, None, "no primary"));
    primary.until(Step::Files);
    settles(|| broken(&agent, None, "\"default via 192.0.2.254 dev eth0\""));
    if kind != Kind::Kindnet {
        unready(&agent, "waiting for").unwrap();
    }

    let mut primary = match seed {
        Some(seed) => primary.shuffled(seed),
        None => primary,
    };
    primary.finish();
    let seen = cluster.expect(&cluster.target, TARGET, TARGET_PORT);
    assert_eq!(seen, primary.source());
    expect_only(&agent, &seen, primary.device());
    assert_eq!(agent.status().unwrap()["primary"]["name"], kind.name());
    eventually(|| {
        let awaited = entry()?["waitFor"].get(0).cloned().unwrap_or_default();
        ensure!(awaited == json!(kind.tunnel()), "waitFor has {awaited}");
        Ok(())
    });
}

fn expect_only(agent: &Agent, source: &str, device: &str) {
    eventually(|| proven(agent, "gateway", source, device));
    eventually(|| agent.answers("/readyz", 200));
    for message in events(agent, "PathProven") {
        assert!(
            message.ends_with(&format!("source {source} on {device}")),
            "{message}"
        );
    }
}

macro_rules! boots {
    ($($name:ident: $kind:ident $seed:expr;)*) => {$(
        #[test]
        fn $name() {
            isolated(|| boots(Kind::$kind, $seed));
        }
    )*};
}

boots! {
    flannel_vxlan: Flannel None;
    flannel_vxlan_in_another_order: Flannel Some(1);
    flannel_host_gw: FlannelHostGw None;
    canal: Canal None;
    calico_vxlan: CalicoVxlan None;
    calico_vxlan_in_another_order: CalicoVxlan Some(2);
    calico_ipip: CalicoIpip None;
    calico_without_encapsulation: CalicoNoEncap None;
    kindnet: Kindnet None;
    weave: Weave None;
}

#[test]
#[ignore = "needs the VM"]
fn calico_over_real_ipip_in_vm() {
    isolated(|| boots(Kind::CalicoIpip, None));
}

/// A node with a sample's files and a running agent, for modes that have no stand-in.
fn with_sample(sample: &str) -> (Cluster, Agent) {
    let cluster = Cluster::boot();
    files::install_sample(sample, CONF_DIR, BIN_DIR);
    let agent = start_agent();
    eventually(|| broken(&agent, None, "default via"));
    (cluster, agent)
}

/// Runs `side` for the node and the peer, with its own number and the other's, and both uplinks.
fn on_both(cluster: &Cluster, side: impl Fn(&Host, [u8; 2], [&str; 2])) {
    side(&cluster.peer, [1, 0], [PEER, NODE]);
    side(cluster, [0, 1], [NODE, PEER]);
}

fn write_lease() {
    files::replace(
        "/run/flannel/subnet.env",
        "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.0.1/24\n\
         FLANNEL_IPV6_NETWORK=fd00:244::/56\nFLANNEL_IPV6_SUBNET=fd00:244::1/64\n",
    );
}

fn add_vxlan(host: &Host, name: &str, remote: &str) {
    host.ip(&format!(
        "link add {name} up type vxlan id 7 dstport 8472 remote {remote}"
    ));
}

/// A VXLAN link named `name` stands in for the primary's link.
fn tunnel_between(cluster: &Cluster, name: &str, route_options: &str) {
    on_both(cluster, |host, [own, other], [_, remote]| {
        add_vxlan(host, name, remote);
        host.ip(&format!(
            "route add 10.244.{other}.0/24 via 10.244.{other}.0 dev {name} onlink {route_options}
             addr add 10.244.{own}.0/32 dev {name}"
        ));
    });
}

#[test]
fn flannel_with_another_vni() {
    isolated(|| {
        let (cluster, agent) = with_sample("flannel");
        tunnel_between(&cluster, "flannel.7", "");
        write_lease();
        expect_only(&agent, TUNNEL, "flannel.7");
        cluster.ip("link set flannel.7 down");
        eventually(|| unready(&agent, "flannel.7 to come up"));
    });
}

#[test]
fn flannel_ipv6() {
    isolated(|| {
        let (cluster, agent) = with_sample("flannel");
        let pod = cluster
            .peer
            .attach("pod6", &[("fd00:244:0:1::1/64", "fd00:244:0:1::7/64")]);
        pod.serve("fd00:244:0:1::7", TARGET_PORT);
        let target =
            |name, probe| json!({"name": name, "address": "fd00:244:0:1::7", "probe": probe});
        agent::configure(
            &json!({"targets": [target("gateway", "icmp"), target("tcp", "tcp:8083")]}),
        );
        cluster.ip("addr add 2001:db8::1/64 dev eth0 nodad");
        on_both(&cluster, |host, [_, other], [_, remote]| {
            add_vxlan(host, "flannel-v6.1", remote);
            host.ip(&format!(
                "route add fd00:244:0:{other}::/64 via fd00:244:0:{other}::a dev flannel-v6.1 onlink"
            ));
        });
        write_lease();
        eventually(|| broken(&agent, None, "address of that tunnel's own"));
        unready(&agent, "flannel-v6.1 to get an address").unwrap();

        on_both(&cluster, |host, [own, _], _| {
            host.ip(&format!(
                "addr add fd00:244:0:{own}::a/128 dev flannel-v6.1 nodad"
            ));
        });
        expect_only(&agent, "fd00:244::a", "flannel-v6.1");
        eventually(|| proven(&agent, "tcp", "fd00:244::a", "flannel-v6.1"));
    });
}

#[test]
#[ignore = "needs the VM"]
fn flannel_ipip_in_vm() {
    isolated(|| {
        let (cluster, agent) = with_sample("flannel");
        on_both(&cluster, |host, [own, other], [local, remote]| {
            host.ip(&format!(
                "link add flannel.ipip up type ipip local {local}
                 route add 10.244.{other}.0/24 via {remote} dev flannel.ipip onlink
                 addr add 10.244.{own}.0/32 dev flannel.ipip"
            ));
        });
        write_lease();
        expect_only(&agent, TUNNEL, "flannel.ipip");
    });
}

#[test]
#[ignore = "needs the VM"]
fn flannel_wireguard_needs_its_peer_in_vm() {
    isolated(|| {
        let (cluster, agent) = with_sample("flannel");
        let keys = [0, 1].map(|_| cluster.run("wg genkey"));
        on_both(&cluster, |host, [own, _], _| {
            host.ip(&format!(
                "link add flannel-wg up type wireguard; addr add 10.244.{own}.0/32 dev flannel-wg
                 route add 10.244.0.0/16 dev flannel-wg"
            ));
            let key = format!("/run/key{own}");
            files::write(&key, &keys[usize::from(own)]);
            host.run(&format!(
                "wg set flannel-wg listen-port 51820 private-key {key}"
            ));
        });
        write_lease();
        eventually(|| broken(&agent, None, "get no answer"));

        on_both(&cluster, |host, [_, other], [_, remote]| {
            let public = host.feed("wg pubkey", &keys[usize::from(other)]);
            host.run(&format!(
                "wg set flannel-wg peer {} endpoint {remote}:51820 allowed-ips 10.244.{other}.0/24",
                public.trim()
            ));
        });
        expect_only(&agent, TUNNEL, "flannel-wg");
    });
}

#[test]
fn calico_wireguard_routes_in_a_table_of_its_own() {
    isolated(|| {
        let (cluster, agent) = with_sample("calico");
        tunnel_between(&cluster, "wireguard.cali", "table 1");
        settles(|| broken(&agent, None, "default via"));
        on_both(&cluster, |host, _, _| {
            host.ip("rule add priority 99 lookup 1")
        });
        expect_only(&agent, TUNNEL, "wireguard.cali");
    });
}

#[test]
fn calico_cross_subnet_reaches_a_neighbour_by_the_uplink() {
    isolated(|| {
        let (cluster, _, agent) = proven_node(Kind::CalicoVxlan);
        cluster.ip(&format!("route replace 10.244.1.0/26 via {PEER} proto 80"));
        eventually(|| proven(&agent, "gateway", NODE, "eth0"));
    });
}

#[test]
fn cilium() {
    isolated(|| {
        let (cluster, agent) = with_sample("cilium");
        eventually(|| agent.answers("/readyz", 200));
        tunnel_between(&cluster, "cilium_host", "proto kernel");
        expect_only(&agent, TUNNEL, "cilium_host");
    });
}

#[test]
fn cilium_that_never_makes_an_overlay_leaves_routing_to_the_network() {
    isolated_for(SETTLING * 2, || {
        let (cluster, agent) = with_sample("cilium");
        cluster.ip("link add cilium_host up type bridge; addr add 10.244.0.9/32 dev cilium_host");
        settles(|| broken(&agent, None, "default via"));
        eventually_within(SETTLING, || proven(&agent, "gateway", NODE, "eth0"));
    });
}

#[test]
fn under_an_unknown_primary_the_probe_alone_is_proof() {
    isolated(|| {
        let _cluster = Cluster::boot();
        files::install_sample("bridge", CONF_DIR, BIN_DIR);
        expect_only(&start_agent(), NODE, "eth0");
    });
}
