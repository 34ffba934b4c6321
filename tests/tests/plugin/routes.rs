//! Routes in the pod.

use berth_tests::wiring::{CALICO_NEXT_HOP, CALICO_NEXT_HOP6};
use berth_tests::*;
use serde_json::{Value, json};

use crate::{in_cluster, on_node};

const DST: &str = "10.71.0.0/16";

fn added(pod: &Pod, result: &Value) -> Vec<Value> {
    let list = |result: &Value| result["routes"].as_array().cloned().unwrap_or_default();
    list(result).split_off(list(&pod.result).len())
}

#[test]
fn they_leave_by_the_pods_own_next_hop_in_every_shape() {
    in_cluster(|node| {
        node.client
            .ip(&format!("route add 10.89.0.0/24 via {NODE}"));
        for wiring in Wiring::ALL {
            let spec = node
                .pod(&format!("{wiring:?}"))
                .wiring(wiring)
                .version("1.1.0");
            let route = json!({"dst": DST, "mtu": 1340});
            let pod = spec.key("routes", [route]).wire();
            let next_hop = pod.route_to(REMOTE)["gateway"].clone();
            pod.add();
            let mut result = pod.add();

            let route = pod.route_to(REMOTE);
            assert_eq!((&route["dst"], &route["gateway"]), (&json!(DST), &next_hop));
            assert_eq!(route["metrics"][0]["mtu"], 1340);
            pod.expect(&node.client, REMOTE, POD_PORT);
            let listed = added(&pod, &result);
            assert_eq!(listed.len(), 1, "{result}");
            assert_eq!(
                (&listed[0]["dst"], &listed[0]["mtu"]),
                (&json!(DST), &json!(1340))
            );

            pod.call("CHECK").set("prevResult", result.clone()).ok();
            let mut expected = pod.result.clone();
            (result["routes"], expected["routes"]) = (Value::Null, Value::Null);
            assert_eq!(result, expected);
        }
    });
}

#[test]
fn each_family_gets_its_own() {
    on_node(|node| {
        let routes = json!([{"dst": DST}, {"dst": "fd71::/48", "mtu": 1300}]);
        let spec = |name| node.pod(name).key("routes", routes.clone());
        let routed = spec("routed")
            .wiring(Wiring::Calico)
            .families(Families::Dual)
            .start();
        assert_eq!(routed.route_to(REMOTE)["gateway"], CALICO_NEXT_HOP);
        assert_eq!(routed.route_to("fd71::1")["gateway"], CALICO_NEXT_HOP6);
        assert_eq!(routed.route_to("fd71::1")["dst"], "fd71::/48");
        routed.add();

        for (name, families, dst) in [
            ("four", Families::V4, DST),
            ("six", Families::V6, "fd71::/48"),
        ] {
            let pod = spec(name).families(families).wire();
            let listed = added(&pod, &pod.add());
            assert_eq!(
                listed.iter().map(|route| &route["dst"]).collect::<Vec<_>>(),
                [dst]
            );
            pod.call("CHECK").ok();
        }
    });
}

#[test]
fn every_field_reaches_the_kernel() {
    on_node(|node| {
        let route = json!({
            "dst": DST, "gw": "10.244.0.200", "mtu": 1340, "advmss": 1300, "priority": 7, "table": 1000,
        });
        let on_link = json!({"dst": "10.72.0.0/16", "scope": 253});
        let spec = node.pod("web").version("1.1.0");
        let web = spec.key("routes", [route.clone(), on_link]).wire();
        assert_eq!(added(&web, &web.add())[0], route);
        let shown = &web.show("route show table 1000")[0];
        assert_eq!(
            (&shown["gateway"], &shown["metric"]),
            (&route["gw"], &route["priority"])
        );
        assert_eq!(shown["metrics"], json!([{"mtu": 1340, "advmss": 1300}]));
        assert_eq!(web.route_to("10.72.0.1")["scope"], "link");
        web.call("CHECK").ok();
    });
}

#[test]
fn older_results_list_only_the_fields_that_they_have() {
    on_node(|node| {
        let spec = node.pod("web").version("0.3.1");
        let web = spec
            .key("routes", json!([{"dst": DST, "mtu": 1340}]))
            .wire();
        let listed = added(&web, &web.add());
        assert_eq!(
            (&listed[0]["dst"], &listed[0]["mtu"]),
            (&json!(DST), &Value::Null)
        );
        assert_eq!(web.route_to(REMOTE)["metrics"][0]["mtu"], 1340);
    });
}

#[test]
fn check_notices_a_lost_or_changed_route_and_add_restores_it() {
    on_node(|node| {
        let web = node
            .pod("web")
            .key("routes", json!([{"dst": DST, "mtu": 1340}]))
            .start();
        for damage in ["del", "change"] {
            web.ip(&format!("route {damage} {DST} via {}", web.gateway()));
            let error = web.call("CHECK").refused();
            assert!(error.text.contains(DST), "{error:?}");
            web.add();
            web.call("CHECK").ok();
        }
    });
}

#[test]
fn an_unreachable_next_hop_fails_add_and_takes_no_port() {
    on_node(|node| {
        let old = node.pod("old").ports([tcp(8080)]).start();
        let spec = node.pod("web").ports([tcp(8080)]);
        let web = spec
            .key("routes", json!([{"dst": DST, "gw": "203.0.113.1"}]))
            .wire();
        let error = web.call("ADD").refused();
        assert!(error.text.contains("203.0.113.1"), "{error:?}");
        web.delete();
        web.is_forgotten().unwrap();
        node.client.expect(&old, NODE, 8080);
    });
}
