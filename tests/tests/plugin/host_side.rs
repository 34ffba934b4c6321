//! Where the primary routes each pod over its own veth, ADD verifies the host's end.

use berth_tests::*;

use crate::{PORT, in_cluster, on_node};

/// The result shapes that berth knows as routed, with their primaries.
const ROUTED: [(Wiring, &str); 4] = [
    (Wiring::Calico, "calico"),
    (Wiring::Calico331, "calico"),
    (Wiring::Ptp, "kindnet"),
    (Wiring::Ptp, "none"),
];

fn routed_pods(node: &Cluster) -> impl Iterator<Item = (u16, Pod)> {
    node.primary(Kind::CalicoVxlan)
        .without(Step::Files)
        .finish();
    (PORT..).zip(ROUTED).map(|(port, (wiring, primary))| {
        let spec = node.pod(&format!("{wiring:?}-{primary}")).wiring(wiring);
        (port, spec.key("primary", primary).ports([tcp(port)]).wire())
    })
}

fn expect_mended(node: &Cluster, damage: impl Fn(&Pod) -> String) {
    for (port, pod) in routed_pods(node) {
        for _ in ["before the first ADD", "after it"] {
            node.ip(&damage(&pod));
            pod.call("CHECK").refused();
            pod.add();
            assert!(node.link_is_up(&pod.veth));
            assert_eq!(node.route_to(pod.address())["dev"], pod.veth);
            node.client.expect(&pod, NODE, port);
            pod.call("CHECK").ok();
        }
    }
}

#[test]
fn a_veth_that_is_down_is_mended() {
    in_cluster(|node| expect_mended(node, |pod| format!("link set {} down", pod.veth)));
}

#[test]
fn a_missing_route_is_mended() {
    in_cluster(|node| expect_mended(node, |pod| format!("route del {}/32", pod.address())));
}

#[test]
fn a_veth_that_is_gone_fails_add() {
    in_cluster(|node| {
        for (_, pod) in routed_pods(node) {
            node.ip(&format!("link del {}", pod.veth));
            let error = pod.call("ADD").refused();
            assert!(error.text.contains(&pod.veth), "{error:?}");
            pod.call("DEL")
                .without("prevResult")
                .env("CNI_PATH", isolate::BIN)
                .ok();
            pod.is_forgotten().unwrap();
        }
    });
}

#[test]
fn a_pod_without_ports_is_mended_in_both_families() {
    in_cluster(|node| {
        node.primary(Kind::CalicoVxlan)
            .without(Step::Files)
            .finish();
        let spec = node
            .pod("web")
            .wiring(Wiring::Calico)
            .families(Families::Dual);
        let web = spec.key("primary", "calico").wire();
        node.ip(&format!("link set {} down", web.veth));
        web.add();
        for ip in web.result["ips"].as_array().unwrap() {
            let address = host::without_prefix(ip["address"].as_str().unwrap());
            assert_eq!(node.route_to(address)["dev"], web.veth);
        }
        web.expect(&node.target, TARGET, TARGET_PORT);
    });
}

#[test]
fn other_shapes_get_no_host_route() {
    on_node(|node| {
        for (wiring, primary) in [
            (Wiring::Bridge, "none"),
            (Wiring::Weave, "none"),
            (Wiring::Cilium, "cilium"),
        ] {
            let spec = node.pod(&format!("{wiring:?}")).wiring(wiring);
            let pod = spec.key("primary", primary).wire();
            // Cilium forwards in BPF, and by default has no route for each pod.
            node.ip(&format!("route flush dev {}", pod.veth));
            let before = node.run("ip -4 route");
            pod.add();
            assert_eq!(node.run("ip -4 route"), before, "{wiring:?}");
        }
    });
}
