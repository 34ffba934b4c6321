//! Restarts, damage and silence.

use berth_integration::Endpoint;
use berth_integration::berth::AGENT;
use berth_integration::fabric::PORT;
use berth_tests::poll::STEADY;
use nix::sys::signal::Signal;

use super::*;

pub fn a_restart_changes_nothing(world: &World) {
    let (lab, gateway) = (&world.lab, &world.milan);
    let hosts = lab
        .nodes
        .iter()
        .map(|node| -> &Host { node })
        .chain([&*gateway.pod]);
    let witnesses = in_parallel(hosts, Witness::start);
    let [address, _] = MILAN.addresses();
    let behind = Endpoint {
        pod: &gateway.behind.name,
        address: &address,
        port: POD_PORT,
    };
    let config = lab.config(&[MILAN]);
    behind.stays_up_during(&world.pods[0], || {
        in_parallel(&lab.nodes, |node| Berth(node).stop());
        lab.start_agents(&config);
        lab.expect_ready(gateway);
        // Killed this time, and with no answer from the API server.
        lab.api.freeze(true);
        lab.start_agents(&config);
        lab.expect_ready(gateway);
        lab.api.freeze(false);
        for node in &lab.nodes {
            eventually(|| {
                let status = Berth(node).status()?;
                ensure!(
                    status["mode"] == "manage" && status["degraded"] == false,
                    "{status}"
                );
                Ok(())
            });
        }
    });
    for witness in witnesses {
        assert_eq!(witness.changes(), [""; 0]);
    }
}

/// What udev, networkd, a firewall reload or a slip of the hand would do, to either end.
const DAMAGE: [&str; 22] = [
    "ip link del $LINK",
    "ip link set $LINK down",
    "ip link set $LINK mtu 1200",
    "ip link set $LINK address 02:00:00:00:00:99",
    "ip link set $LINK type vxlan remote 192.0.2.99",
    "ip link set $LINK type vxlan local 192.0.2.99",
    "ip link set $LINK type vxlan learning",
    "replace id 99 dstport 19780",
    "replace id $ID dstport 4799",
    "echo 2 > /proc/sys/net/ipv4/conf/$LINK/rp_filter",
    "echo 0 > /proc/sys/net/ipv4/conf/$LINK/forwarding",
    "ip addr flush dev $LINK scope global; ip addr add 198.51.100.1/32 dev $LINK",
    "ip -4 neigh flush dev $LINK nud permanent; ip -6 neigh flush dev $LINK nud permanent",
    "ip neigh replace $(ip -4 neigh show dev $LINK | head -1 | cut -d' ' -f1) lladdr 02:00:00:00:00:99 dev $LINK",
    "bridge fdb replace $MAC dev $LINK dst 192.0.2.99",
    "bridge fdb del $MAC dev $LINK; bridge fdb add 02:00:00:00:00:99 dev $LINK dst 192.0.2.99 port 9",
    "ip -4 route flush table $TABLE; ip -6 route flush table $TABLE",
    "ip route replace $(ip route show table $TABLE dev $LINK | head -1) dev $LINK table $TABLE mtu 600",
    "ip route add 198.51.100.0/24 dev $LINK",
    "ip -4 rule del priority 97; ip -6 rule del priority 97",
    "nft delete table inet $FILTER",
    "nft flush table inet $FILTER",
];

pub fn every_attribute_is_mended(world: &World) {
    let nodes = &world.lab.nodes;
    let ends: [(_, &Host, _); 2] = [
        (&nodes[0], &nodes[0], "berth_fabric"),
        (&nodes[1], &world.milan.pod, "berth_gateway"),
    ];
    in_parallel(ends, |(node, host, filter)| {
        let (sound, link) = (holdings(host), tunnel(host));
        let id = u32::from_str_radix(&link[link.len() - 6..], 16).unwrap();
        let prelude = format!(
            "LINK={link} FILTER={filter} ID={id} TABLE={}
             MAC=$(bridge fdb show dev $LINK | head -1 | cut -d' ' -f1)
             replace() {{ printf 'link del %s\nlink add %s up type vxlan %s\n' $LINK $LINK \"$*\" | ip -batch -; }}",
            0x6200_0000 + id
        );
        for damage in DAMAGE {
            // Or the agent would mend one half of some damage before the other is done.
            let signal = |signal| node.daemon(AGENT, |agent| agent.signal(signal));
            signal(Signal::SIGSTOP);
            host.try_run(&["sh", "-ec", &format!("{prelude}\n{damage}")], "")
                .text();
            assert_ne!(holdings(host), sound, "`{damage}` did no damage");
            signal(Signal::SIGCONT);
            expect_holdings(host, &sound, damage);
        }
    });
    world.expect_traffic(&world.milan);
    let timeline = Berth(&world.lab.nodes[0]).status().unwrap()["timeline"].to_string();
    assert!(timeline.contains("FabricRepaired"), "{timeline}");
}

/// A reload keeps the table as `nft` lists it, or loses it while the primary's masquerade stays.
pub fn a_firewall_reload_is_survived(world: &World) {
    let (node, pod, [remote, _]) = (&world.lab.nodes[0], &world.pods[0], MILAN.addresses());
    Berth(node).stop();
    for (host, table) in [
        (&**node, "berth_fabric"),
        (&*world.milan.pod, "berth_gateway"),
    ] {
        let saved = host.run(&format!("nft list table inet {table}"));
        host.nft(&format!("delete table inet {table}\n{saved}"));
    }
    expect_both_ways(pod, &world.milan);
    node.nft("delete table inet berth_fabric");
    let flow = pod.connect(Proto::Udp, &remote, POD_PORT);
    assert!(flow.ask_within(STEADY).is_err(), "nothing masquerades");
    Berth(node).start_in_cluster(&world.lab.config(&[MILAN]));
    flow.expect(&world.milan.behind);
    assert_eq!(flow.ask().unwrap().source, pod.addresses[0]);
}

/// Every link, route and path is right throughout. Only packets can tell.
pub fn status_follows_the_probes(world: &World) {
    let (node, other) = (&world.lab.nodes[0], &world.lab.nodes[2]);
    node.nft(&format!(
        "table inet cut {{ chain out {{ type filter hook output priority 0; udp dport {PORT} drop; }}; }}"
    ));
    expect_finding(node, "fabric-silent", "default/milan");
    expect_readiness(node, false);
    assert!(!Berth(node).command("status").success());
    expect_readiness(other, true);
    node.nft("delete table inet cut");
    expect_readiness(node, true);

    node.run("iptables-nft -A INPUT -p udp --dport 10000:20000 -j DROP");
    let finding = expect_finding(node, "fabric-input", "--dport 10000:20000 -j DROP");
    expect_readiness(node, false);
    node.run(finding["remedy"].as_str().unwrap());
    expect_readiness(node, true);
    node.run("iptables-nft -F INPUT");
}
