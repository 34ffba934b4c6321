//! Paths that break, and faults that operators have reported.

use berth_tests::{NODE, Netlink, Node, PEER, ROUTER, Step, Wiring, isolated, settles, steadily};
use nix::sys::signal::Signal;

use super::*;

#[test]
fn a_tunnel_without_the_peers_route_yields_nothing() {
    isolated(|| {
        let cluster = Cluster::boot();
        cluster.ip(&format!("route add 10.0.0.0/8 via {ROUTER}"));
        let mut flannel = cluster.primary(Kind::Flannel);
        flannel.until(Step::Healthy);
        assert_eq!(cluster.expect(&cluster.target, TARGET, TARGET_PORT), NODE);
        let agent = start_agent();
        eventually(|| agent.answers("/readyz", 200));
        settles(|| broken(&agent, None, "10.0.0.0/8"));
        flannel.finish();
        eventually(|| proven(&agent, "gateway", TUNNEL, "flannel.1"));
    });
}

#[test]
fn a_route_over_an_unaddressed_tunnel_yields_nothing() {
    isolated(|| {
        let cluster = Cluster::boot();
        let mut calico = cluster.primary(Kind::CalicoIpip).without(Step::Address);
        calico.finish();
        assert_eq!(
            cluster.show(&format!("route get {TARGET}"))[0]["prefsrc"],
            NODE
        );
        let agent = start_agent();
        settles(|| broken(&agent, None, "dev tunl0"));
        unready(&agent, "tunl0 to get an address").unwrap();
        calico.take(Step::Address);
        eventually(|| proven(&agent, "gateway", TUNNEL, "tunl0"));
    });
}

#[test]
fn ipip_routes_that_leave_by_the_uplink_after_a_reboot_are_named() {
    isolated(|| {
        let (cluster, _, agent) = proven_node(Kind::CalicoIpip);
        eventually(|| entry()?["waitFor"].get(0).cloned().context("no waitFor"));
        drop(agent);
        std::fs::remove_dir_all(files::STATE_DIR).unwrap();
        cluster.ip(&format!(
            "link del tunl0; route add 10.244.1.0/26 via {PEER} proto bird"
        ));
        cluster
            .peer
            .ip(&format!("route replace 10.244.0.0/26 via {NODE}"));
        assert_eq!(cluster.expect(&cluster.target, TARGET, TARGET_PORT), NODE);

        let agent = start_agent();
        settles(|| {
            broken(
                &agent,
                None,
                "\"10.244.1.0/26 via 192.0.2.11 dev eth0\" bypasses",
            )
        });
        unready(&agent, "tunl0").unwrap();
    });
}

#[test]
fn with_two_uplinks_the_source_is_the_kernels_answer() {
    isolated(|| {
        let cluster = Cluster::boot();
        cluster.primary(Kind::CalicoNoEncap).finish();
        cluster.ip(
            "link add eth1 up type veth peer name eth1 netns peer; addr add 198.51.100.1/24 dev eth1",
        );
        cluster
            .peer
            .ip("link set eth1 up; addr add 198.51.100.2/24 dev eth1");
        cluster.ip("route replace 10.244.1.0/26 via 198.51.100.2 proto bird");
        let pod = cluster.pod("web").wiring(Wiring::Calico).wire();
        let local = json!({"name": "local", "address": pod.address()});
        agent::configure(&json!({"targets": [gateway(), local]}));

        let agent = Agent::start();
        eventually(|| proven(&agent, "gateway", "198.51.100.1", "eth1"));
        let seen = cluster.expect(&pod, pod.address(), berth_tests::POD_PORT);
        eventually(|| proven(&agent, "local", &seen, &pod.veth));
    });
}

#[test]
fn a_local_pod_is_reached_from_the_bridge() {
    isolated(|| {
        let (cluster, _, agent) = proven_node(Kind::Flannel);
        let pod = cluster.pod("web").wire();
        let target = |name, probe| json!({"name": name, "address": pod.address(), "probe": probe});
        agent::configure(&json!({"targets": [target("echo", "icmp"), target("refused", "tcp:9")]}));
        for name in ["echo", "refused"] {
            eventually(|| proven(&agent, name, pod.gateway(), "cni0"));
        }
    });
}

#[test]
fn icmp_works_through_a_ping_socket_too() {
    isolated(|| {
        let (cluster, _, agent) = proven_node(Kind::Flannel);
        cluster.sysctl("ipv4/ping_group_range", "0 0");
        agent::configure(&json!({"targets": [{"name": "echo", "address": TARGET}]}));
        eventually(|| proven(&agent, "echo", TUNNEL, "flannel.1"));
    });
}

#[test]
fn direct_routes_lost_with_the_uplink_withdraw_the_path() {
    isolated(|| {
        let (cluster, mut flannel, agent) = proven_node(Kind::FlannelHostGw);
        cluster.ip(&format!(
            "link set eth0 down; link set eth0 up; route add default via {ROUTER}"
        ));
        settles(|| broken(&agent, Some(NODE), "flannel has no route to it"));
        assert!(
            finding(&agent, "path-unrouted")
                .unwrap()
                .contains("default via")
        );
        flannel.take(Step::Routes);
        eventually(|| proven(&agent, "gateway", NODE, "eth0"));
    });
}

#[test]
fn a_deleted_tunnel_is_noticed_and_so_is_its_return() {
    isolated(|| {
        let (cluster, mut flannel, agent) = proven_node(Kind::Flannel);
        for _ in 0..2 {
            cluster.ip("link del flannel.1");
            settles(|| broken(&agent, Some(TUNNEL), "default via"));
            unready(&agent, "flannel.1 to be created").unwrap();
            for step in [Step::Link, Step::Address, Step::Routes] {
                flannel.take(step);
            }
            eventually(|| proven(&agent, "gateway", TUNNEL, "flannel.1"));
            agent.answers("/readyz", 200).unwrap();
        }
        assert_eq!(events(&agent, "PathBroken").len(), 2);
    });
}

#[test]
fn a_peer_that_falls_silent_degrades_the_node_and_holds_nobody() {
    isolated(|| {
        let (cluster, _, agent) = proven_node(Kind::Flannel);
        cluster.plug_peer(false);
        eventually(|| broken(&agent, Some(TUNNEL), "get no answer"));
        let status = agent.status().unwrap();
        assert_eq!(
            (&status["ready"], &status["degraded"]),
            (&json!(true), &json!(true))
        );
        assert!(!agent::run(&["status"]).success());
        cluster.plug_peer(true);
        eventually(|| proven(&agent, "gateway", TUNNEL, "flannel.1"));
        assert!(agent::run(&["status"]).text().contains("PathBroken"));
    });
}

#[test]
fn a_restarted_agent_keeps_the_last_source_of_this_boot_only() {
    isolated(|| {
        let (cluster, _, agent) = proven_node(Kind::Flannel);
        drop(agent);
        cluster.ip("route del 10.244.1.0/24");
        let agent = start_agent();
        settles(|| broken(&agent, Some(TUNNEL), "default via"));
        assert_eq!(events(&agent, "AgentStarted").len(), 2);

        let boot = agent.status().unwrap()["bootId"].take();
        agent.stop();
        files::write(
            SOURCES,
            files::read(SOURCES).replace(boot.as_str().unwrap(), "earlier"),
        );
        let agent = start_agent();
        eventually(|| broken(&agent, None, "default via"));
    });
}

#[test]
fn a_change_whose_event_was_lost_is_found() {
    isolated(|| {
        let (cluster, mut flannel, mut agent) = proven_node(Kind::Flannel);
        agent.signal(Signal::SIGSTOP);
        Netlink::Route.flood(&cluster);
        assert!(Netlink::Route.overrun_sockets() > 0, "nothing overran");
        cluster.ip("route del 10.244.1.0/24");
        agent.signal(Signal::SIGCONT);

        eventually(|| broken(&agent, Some(TUNNEL), "default via"));
        flannel.take(Step::Routes);
        eventually(|| proven(&agent, "gateway", TUNNEL, "flannel.1"));
        steadily(|| agent.answers("/readyz", 200));
    });
}

#[test]
fn an_api_server_that_is_down_is_logged_once_however_often_it_is_tried() {
    isolated(|| {
        let _node = Node::boot();
        let kubeconfig = serde_json::json!({
            "current-context": "a",
            "clusters": [{"name": "a", "cluster": {"server": "http://127.0.0.1:6443"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        });
        files::write("/run/rig/kubeconfig", kubeconfig.to_string());
        let mut command = agent::command(&["run", "--node-name", "n1"]);
        let agent = Agent::start_with(command.env("KUBECONFIG", "/run/rig/kubeconfig"));
        settles(|| {
            let log = agent.log();
            anyhow::ensure!(
                log.matches("api-unreachable").count() == 1 && !log.contains("ERROR"),
                "{log}"
            );
            Ok(())
        });
    });
}
