//! The rig proves itself without berth, so that a failure elsewhere is berth's.

use berth_tests::*;

#[test]
fn every_wiring_carries_both_families() {
    isolated(|| {
        let node = Node::boot();
        for wiring in Wiring::ALL {
            let spec = node.pod(&format!("{wiring:?}")).wiring(wiring);
            let pod = spec.families(Families::Dual).wire();
            assert_eq!(node.client.expect_both(&pod, pod.address(), 80), CLIENT);
            let address6 = host::without_prefix(pod.result["ips"][1]["address"].as_str().unwrap());
            assert_eq!(node.client.expect_both(&pod, address6, 80), CLIENT6);
            pod.unplug();
            assert!(!node.link_is_up(&pod.veth));
        }
    });
}

/// Replays a primary in a shuffled order, then starts and stops a pod under its own conflist.
fn carries_traffic(kind: Kind) {
    let node = Cluster::boot();
    assert_eq!(node.expect(&node.target, TARGET, TARGET_PORT), NODE);
    let mut primary = node.primary(kind).shuffled(1);
    primary.finish();
    let source = node.expect(&node.target, TARGET, TARGET_PORT);
    assert_eq!(source, primary.source());
    assert_eq!(node.route_to(TARGET)["dev"], primary.device());

    let web = Runtime::default().run(node.pod("web").ports([tcp(8080)]));
    node.client.expect(&web, NODE, 8080);
    assert!(web.cache_file().exists());
    web.stop();
    node.client.expect_nobody(Proto::Tcp, NODE, 8080);
}

macro_rules! stand_ins {
    ($($name:ident: $kind:ident,)*) => {$(
        #[test]
        fn $name() {
            isolated(|| carries_traffic(Kind::$kind));
        }
    )*};
}

stand_ins! {
    flannel: Flannel,
    flannel_host_gw: FlannelHostGw,
    canal: Canal,
    calico_vxlan: CalicoVxlan,
    calico_ipip: CalicoIpip,
    calico_no_encap: CalicoNoEncap,
    kindnet: Kindnet,
    weave: Weave,
}
