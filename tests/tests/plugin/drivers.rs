//! What needs the drivers of a distribution's kernel: SCTP, IPVS and WireGuard.

use berth_tests::*;

use crate::{PORT, on_node};

#[test]
#[ignore = "needs the VM"]
fn sctp_in_vm() {
    on_node(|node| {
        let spec = node.pod("web").families(Families::Dual);
        let web = spec.ports([mapping("sctp", "", PORT)]).start();
        for (wildcard, address, client) in [("0.0.0.0", NODE, CLIENT), ("::", NODE6, CLIENT6)] {
            web.serve_over(Proto::Sctp, wildcard, POD_PORT);
            assert_eq!(
                node.client.expect_over(&web, Proto::Sctp, address, PORT),
                client
            );
            node.client.expect_nobody(Proto::Tcp, address, PORT);
        }
        web.call("CHECK").ok();
        web.delete();
        node.client.expect_nobody(Proto::Sctp, NODE, PORT);
    });
}

#[test]
#[ignore = "needs the VM"]
fn an_ipvs_service_keeps_its_port_in_vm() {
    on_node(|node| {
        let (service, backend) = ("10.96.0.10", node.pod("backend").wire());
        node.ip(&format!(
            "link add kube-ipvs0 type dummy; addr add {service}/32 dev kube-ipvs0"
        ));
        node.run(&format!("ipvsadm -A -t {service}:{PORT} -s rr"));
        node.run(&format!(
            "ipvsadm -a -t {service}:{PORT} -r {}:80 -m",
            backend.address()
        ));
        node.sysctl("ipv4/vs/conntrack", "1");
        node.client.expect(&backend, service, PORT);

        let web = node.pod("web").ports([tcp(PORT)]).start();
        node.client.expect(&web, NODE, PORT);
        node.client.expect(&backend, service, PORT);
        node.expect(&backend, service, PORT);
    });
}

#[test]
#[ignore = "needs the VM"]
fn wireguard_tunnels_open_the_gate_in_vm() {
    on_node(|node| {
        files::write(
            "/run/flannel/subnet.env",
            "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.0.1/24\n",
        );
        for (primary, link) in [("flannel", "flannel-wg"), ("calico", "wireguard.cali")] {
            node.ip(&format!("link add {link} up type wireguard"));
            let web = node
                .pod(primary)
                .key("primary", primary)
                .key("waitSeconds", 120)
                .wire();
            let mut add = web.call("ADD").spawn();
            add.expect_blocked(&format!("with {link} unaddressed"));
            node.ip(&format!("addr add 10.244.0.0/32 dev {link}"));
            add.expect_end().ok();
            node.ip(&format!("link del {link}"));
        }
    });
}

#[test]
#[ignore = "needs the VM"]
fn birds_routes_over_tunl0_do_not_open_the_gate_in_vm() {
    isolated(|| {
        let node = Cluster::boot();
        let bird = |host: &Host, number: u8, own: &str, other: &str| {
            let conf = format!("/run/rig/{}.conf", host.name);
            files::write(&conf, bird_conf(number, own, other));
            host.ip("link set tunl0 up");
            let mut command = std::process::Command::new("bird");
            command.args(["-f", "-c", &conf, "-s", &format!("{conf}.ctl")]);
            host.enter(|| Running::start(&mut command, ""))
        };
        // Calico routes each pod past its block's blackhole.
        node.peer.ip(&format!("route add {TARGET} dev to-target"));
        let _daemons = [bird(&node, 0, NODE, PEER), bird(&node.peer, 1, PEER, NODE)];
        eventually(|| {
            let routes = [node.route_to(TARGET), node.peer.route_to("10.244.0.1")];
            let learnt =
                |route: &serde_json::Value| route["dev"] == "tunl0" && route["protocol"] == "bird";
            anyhow::ensure!(routes.iter().all(learnt), "BIRD has made only {routes:?}");
            Ok(())
        });
        // The fault: the route is there, and its source is the uplink's.
        assert_eq!(
            node.show(&format!("route get {TARGET}"))[0]["prefsrc"],
            NODE
        );

        let spec = node.pod("web").wiring(Wiring::Calico).ports([tcp(PORT)]);
        let web = spec.key("primary", "calico").key("waitSeconds", 120).wire();
        let mut add = web.call("ADD").spawn();
        add.expect_blocked("with tunl0 unaddressed");
        node.ip("addr add 10.244.0.0/32 dev tunl0");
        add.expect_end().ok();
        assert_eq!(web.expect(&node.target, TARGET, TARGET_PORT), web.address());
        node.peer.expect(&web, NODE, PORT);
    });
}

/// Announces the node's block, and routes the peer's over `tunl0`, as Calico's BIRD does.
fn bird_conf(number: u8, own: &str, other: &str) -> String {
    format!(
        "router id {own};
         protocol device {{}}
         protocol static {{ ipv4; route 10.244.{number}.0/26 blackhole; }}
         ipv4 table tunnels;
         protocol static {{
           ipv4 {{ table tunnels; }}; route {other}/32 via {other} % 'tunl0' onlink;
         }}
         protocol kernel {{ ipv4 {{ export all; }}; }}
         protocol bgp {{
           local {own} as 64512; neighbor {other} as 64512; connect delay time 1;
           ipv4 {{ import all; export all; next hop self; gateway recursive; igp table tunnels; }};
         }}"
    )
}
