//! ADD waits for the primary, for a bounded time.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use berth_tests::*;

use crate::{PORT, in_cluster, on_node};

const TRY_AGAIN: u64 = 11;

fn gated(node: &Node, name: &str, kind: Kind) -> Pod {
    let routed = matches!(kind.name(), "calico" | "canal");
    let wiring = if routed {
        Wiring::Calico
    } else {
        Wiring::Bridge
    };
    let spec = node.pod(name).wiring(wiring).ports([tcp(PORT)]);
    spec.key("primary", kind.name())
        .key("waitSeconds", 120)
        .wire()
}

/// Asks the gate without waiting.
fn passes(pod: &Pod) -> bool {
    let outcome = pod.call("ADD").set("waitSeconds", 0).run();
    assert!(
        outcome.success() || outcome.refused().code == TRY_AGAIN,
        "{outcome}"
    );
    outcome.success()
}

/// One ADD is held from boot through every step before `last`, and `last` releases it.
fn released_by(kind: Kind, last: Step) {
    in_cluster(|node| {
        let (mut primary, web) = (node.primary(kind), gated(node, "web", kind));
        let mut add = web.call("ADD").spawn();
        for step in kind.steps().iter().take_while(|step| **step != last) {
            primary.take(*step);
            assert!(!passes(&web), "open after {step:?}");
        }
        add.expect_blocked(&format!("before {last:?}"));
        primary.take(last);
        assert_eq!(add.expect_end().ok(), web.result);
        node.client.expect(&web, NODE, PORT);
    });
}

#[test]
fn flannel() {
    released_by(Kind::Flannel, Step::SubnetEnv);
}

#[test]
fn flannel_host_gw() {
    released_by(Kind::FlannelHostGw, Step::SubnetEnv);
}

#[test]
fn canal() {
    released_by(Kind::Canal, Step::SubnetEnv);
}

#[test]
fn calico_vxlan() {
    released_by(Kind::CalicoVxlan, Step::Address);
}

/// Real BIRD installs the block route while `tunl0` is down, and the others at a later scan.
#[test]
fn calico_ipip() {
    released_by(Kind::CalicoIpip, Step::Routes);
}

#[test]
fn calico_without_a_tunnel() {
    released_by(Kind::CalicoNoEncap, Step::Block);
}

#[test]
fn weave() {
    released_by(Kind::Weave, Step::Address);
}

#[test]
fn calico_without_a_tunnel_or_a_block_goes_by_felix() {
    in_cluster(|node| {
        let web = gated(node, "web", Kind::CalicoNoEncap);
        let mut add = web.call("ADD").spawn();
        add.expect_blocked("before Felix is ready");
        node.primary(Kind::CalicoNoEncap).take(Step::Healthy);
        add.expect_end().ok();
    });
}

/// Real Felix addresses its tunnel a moment before it installs its routes.
#[test]
fn a_felix_that_is_starting_holds_it_until_the_routes_are_in() {
    in_cluster(|node| {
        let mut calico = node.primary(Kind::CalicoVxlan);
        node.serve_readiness(LOCALHOST, 9099, || false);
        calico.until(Step::Address);
        let mut add = gated(node, "web", Kind::CalicoVxlan).call("ADD").spawn();
        add.expect_blocked("while Felix is starting");
        calico.take(Step::Block);
        add.expect_end().ok();
    });
}

/// Real Felix is ready seconds before real BIRD installs a route.
fn held_by_bird(kind: Kind) {
    const HEARD: &str = "/run/calico/heard";
    in_cluster(|node| {
        let calico = node.primary(kind).without(Step::Bird);
        calico.without(Step::Block).without(Step::Routes).finish();
        let web = gated(node, "web", kind);
        assert!(passes(&web));

        drop(bird::listen(node));
        let error = web.call("ADD").set("waitSeconds", 0).refused();
        assert!(error.text.contains("BIRD"), "{error:?}");

        bird::serve(node, 0, || !Path::new(HEARD).exists());
        let mut add = web.call("ADD").spawn();
        add.expect_blocked("while BIRD waits for its peers");
        files::write(HEARD, "");
        add.expect_end().ok();
    });
}

#[test]
fn a_bird_that_is_starting_holds_it_with_no_tunnel() {
    held_by_bird(Kind::CalicoNoEncap);
}

#[test]
fn a_bird_that_is_starting_holds_it_over_ipip() {
    held_by_bird(Kind::CalicoIpip);
}

#[test]
fn a_bird_that_does_not_answer_holds_it_until_a_peer_is_routed() {
    in_cluster(|node| {
        let mut calico = node.primary(Kind::CalicoIpip).without(Step::Bird);
        calico.until(Step::Link);
        let web = gated(node, "web", Kind::CalicoIpip);
        let stuck = bird::listen(node);
        assert!(!passes(&web));
        drop(stuck);
        assert!(!passes(&web));
        // As with no encapsulation, where the ipip module makes its link all the same.
        node.ip(&format!("route add 10.244.1.0/26 via {PEER} proto 12"));
        assert!(passes(&web));
    });
}

/// Real BIRD listens, finds that it has no configuration yet, and ends.
#[test]
fn a_bird_that_hangs_up_holds_it() {
    in_cluster(|node| {
        node.primary(Kind::CalicoNoEncap).take(Step::Healthy);
        let web = gated(node, "web", Kind::CalicoNoEncap);
        assert!(passes(&web));
        let ending = bird::listen(node);
        std::thread::spawn(move || ending.incoming().for_each(drop));
        assert!(!passes(&web));
    });
}

/// Until Felix has loaded the ipip module, real BIRD sends its routes by the uplink.
#[test]
fn routes_that_bird_will_move_to_its_tunnel_hold_it() {
    in_cluster(|node| {
        node.primary(Kind::CalicoNoEncap).finish();
        let web = gated(node, "web", Kind::CalicoIpip);
        assert!(passes(&web));
        node.primary(Kind::CalicoIpip).take(Step::Bird);
        let error = web.call("ADD").set("waitSeconds", 0).refused();
        assert!(error.text.contains("tunl0"), "{error:?}");
    });
}

#[test]
fn routes_over_a_tunnel_with_no_address_hold_it() {
    in_cluster(|node| {
        node.primary(Kind::CalicoIpip)
            .without(Step::Address)
            .finish();
        let web = gated(node, "web", Kind::CalicoIpip);
        let error = web.call("ADD").set("waitSeconds", 0).refused();
        assert!(
            error.code == TRY_AGAIN && error.text.contains("tunl0"),
            "{error:?}"
        );
    });
}

#[test]
fn it_closes_when_the_tunnel_loses_its_address() {
    in_cluster(|node| {
        let (mut flannel, web) = (
            node.primary(Kind::Flannel),
            gated(node, "web", Kind::Flannel),
        );
        flannel.finish();
        assert!(passes(&web));
        node.ip("addr flush dev flannel.1");
        let mut add = web.call("ADD").spawn();
        add.expect_blocked("with flannel.1 unaddressed");
        flannel.take(Step::Address);
        add.expect_end().ok();
    });
}

#[test]
fn primaries_whose_add_is_the_proof_are_not_waited_for() {
    on_node(|node| {
        for primary in ["kindnet", "cilium", "none"] {
            assert!(passes(&node.pod(primary).key("primary", primary).wire()));
        }
    });
}

#[test]
fn wait_for_needs_each_link_up_with_a_real_address() {
    on_node(|node| {
        let spec = node.pod("web").key("waitFor", ["vpn0", "vpn1"]);
        let web = spec.key("waitSeconds", 120).wire();
        let mut add = web.call("ADD").spawn();
        for step in [
            "link add vpn0 type veth peer name vpn1; addr add 10.1.0.1/32 dev vpn0",
            "link set vpn0 up; link set vpn1 up",
            "addr add fe80::1/64 dev vpn1; addr add 169.254.7.7/16 dev vpn1",
            "link del vpn0; link add vpn0 up type veth peer name vpn1; link set vpn1 up",
            "addr add fd00:1::1/64 dev vpn1",
        ] {
            node.ip(step);
            assert!(!passes(&web), "open after {step}");
        }
        add.expect_blocked("with vpn0 unaddressed");
        node.ip("addr add 10.1.0.1/32 dev vpn0");
        add.expect_end().ok();
    });
}

#[test]
fn a_wait_that_runs_out_says_why_and_leaves_nothing() {
    on_node(|node| {
        let spec = node.pod("web").ports([tcp(PORT)]).key("waitFor", ["vpn0"]);
        let web = spec.key("waitSeconds", 1).wire();
        let started = Instant::now();
        let error = web.call("ADD").refused();
        assert!(started.elapsed() >= Duration::from_secs(1));
        assert!(
            error.code == TRY_AGAIN && error.text.contains("vpn0"),
            "{error:?}"
        );
        web.is_forgotten().unwrap();
        web.call("DEL").without("prevResult").ok();
    });
}

#[test]
fn a_held_add_blocks_no_other_call() {
    on_node(|node| {
        let (held, free) = (
            gated(node, "held", Kind::Flannel),
            node.pod("free").ports([tcp(8081)]).wire(),
        );
        let mut add = held.call("ADD").spawn();
        add.expect_blocked("without flannel");
        for verb in ["ADD", "CHECK", "DEL"] {
            free.call(verb).spawn().expect_end().ok();
        }
        assert!(add.is_running());
    });
}

#[test]
fn the_hold_ends_and_each_outage_gets_its_own() {
    on_node(|node| {
        let spec = |name| node.pod(name).ports([tcp(PORT)]).key("waitFor", ["vpn0"]);
        let web = spec("web")
            .key("holdSeconds", 2)
            .key("waitSeconds", 120)
            .wire();
        let strict = spec("strict").key("holdSeconds", 0).wire();
        // The clock starts at the first held ADD, not at boot or at a pod's birth.
        sleep(Duration::from_secs(2));
        let held_then_passed = || {
            let started = Instant::now();
            web.call("ADD").spawn().expect_end().ok();
            assert!(started.elapsed() >= Duration::from_millis(1900));
            assert!(passes(&web));
        };
        held_then_passed();
        node.client.expect(&web, NODE, PORT);
        assert!(!passes(&strict));

        node.ip("link add vpn0 up type veth peer name vpn1; link set vpn1 up");
        node.ip("addr add 10.1.0.1/32 dev vpn0");
        assert!(passes(&web));
        node.ip("link del vpn0");
        held_then_passed();
    });
}

#[test]
fn a_network_with_another_lease_does_not_restart_the_hold() {
    in_cluster(|node| {
        node.primary(Kind::Flannel).finish();
        let spec = |name| node.pod(name).key("primary", "flannel");
        let held = spec("held").key("subnetFile", "/run/other.env");
        let held = held.key("holdSeconds", 1).wire();
        assert!(!passes(&held));
        sleep(Duration::from_secs(1));
        assert!(passes(&spec("free").wire()));
        assert!(passes(&held));
    });
}

#[test]
fn canal_opens_without_a_lease_on_the_host_once_felix_is_ready() {
    isolated(|| {
        let node = Cluster::boot();
        node.primary(Kind::Flannel).finish();
        std::fs::remove_file("/run/flannel/subnet.env").unwrap();
        let web = node.pod("web").key("primary", "canal").wire();
        assert_eq!(web.call("ADD").set("waitSeconds", 0).refused().code, 11);
        let add = web.call("ADD").set("waitSeconds", 25).spawn();
        node.serve_health(LOCALHOST, 9099);
        assert!(add.wait().success());
    });
}

/// Real Felix can be ready while flanneld has addressed its tunnel, and has no rules or routes yet.
fn canal_with_only_an_address(then: fn(&Node, &Pod)) {
    in_cluster(|node| {
        let web = gated(node, "web", Kind::Canal);
        node.serve_health(LOCALHOST, 9099);
        node.primary(Kind::Flannel).until(Step::Address);
        assert!(!passes(&web));
        then(node, &web);
    });
}

#[test]
fn canal_waits_for_flannels_routes() {
    canal_with_only_an_address(|node, web| {
        node.ip("route add 10.244.1.0/24 via 10.244.1.0 dev flannel.1 onlink");
        assert!(passes(web));
    });
}

#[test]
fn canal_with_no_peer_opens_by_itself() {
    canal_with_only_an_address(|node, web| {
        web.call("ADD").set("waitSeconds", 25).ok();
        node.ip("addr add fe80::99/64 dev flannel.1 nodad; addr add 10.99.0.1/32 dev flannel.1");
        assert!(passes(web));
    });
}

#[test]
fn flannels_lease_may_lie_elsewhere() {
    isolated(|| {
        let node = Cluster::boot();
        node.primary(Kind::Flannel).finish();
        let web = node
            .pod("web")
            .key("primary", "flannel")
            .key("subnetFile", "/run/snap.env")
            .wire();
        assert!(
            web.call("ADD")
                .set("waitSeconds", 0)
                .refused()
                .text
                .contains("/run/snap.env")
        );
        std::fs::rename("/run/flannel/subnet.env", "/run/snap.env").unwrap();
        web.add();
    });
}
