//! The chart refuses what the agent would, so that a mistake never reaches a node.

use std::path::Path;

use berth_agent::config::Config;
use berth_agent::reconcile::fabric::Ids;
use serde_json::{Value, json};

use crate::kubernetes_chart::template_with;

const DST: &str = "10.71.0.0/16";

/// Requires that both take `values` or both refuse them, and returns the chart's refusal.
#[track_caller]
fn verdict(values: &Value) -> Option<String> {
    let chart = template_with(&values.to_string());
    let agent = Config::parse(Path::new("values"), &values.to_string()).map(drop);
    assert_eq!(
        chart.success(),
        agent.is_ok(),
        "{values}: {agent:?}, {}",
        chart.stderr
    );
    agent.is_err().then_some(chart.stderr)
}

/// `words` are those of the refusal; empty where there must be none.
#[track_caller]
fn expect(values: Value, words: &str) {
    let refusal = verdict(&values);
    assert_eq!(refusal.is_none(), words.is_empty(), "{values}: {refusal:?}");
    let refusal = refusal.unwrap_or_default();
    assert!(refusal.contains(words), "{values}: {refusal}");
}

fn fabrics(named: &[(&str, &str)]) -> Value {
    let gateway = json!({"namespace": "a", "selector": "a=b"});
    let fabric = |(name, cidrs): &(&str, &str)| json!({"name": name, "cidrs": Vec::from_iter(cidrs.split(' ')), "gateway": gateway});
    json!({"fabrics": Vec::from_iter(named.iter().map(fabric))})
}

#[test]
fn on_targets() {
    let target = |name, address, probe| json!({"name": name, "address": address, "probe": probe});
    let twin = target("a", "10.0.0.1", "icmp");
    expect(json!({"targets": [twin, twin]}), "two targets");
    for (name, address, probe, words) in [
        ("a-1.B_", "10.0.0.1", "tcp:65535", ""),
        ("a", "::ffff:10.0.0.1", "icmp", ""),
        ("a", "fec0::1", "icmp", ""),
        ("a+b", "10.0.0.1", "icmp", "name"),
        ("a", "10.0.0.1", "tcp:65536", "probe"),
        ("a", "10.0.0", "icmp", "address"),
        ("a", "fd00:::1", "icmp", "address"),
        ("a", "224.0.0.1", "icmp", "routable"),
        ("a", "::ffff:224.0.0.1", "icmp", "routable"),
        ("a", "255.255.255.255", "icmp", "routable"),
        ("a", "::0.0.0.0", "icmp", "routable"),
        ("a", "FEBF::1", "icmp", "routable"),
        ("a", "ff02::1", "icmp", "routable"),
    ] {
        expect(json!({"targets": [target(name, address, probe)]}), words);
    }
}

#[test]
fn on_routes() {
    for (routes, words) in [
        (json!([{"dst": "192.168.1.128/25", "gw": "10.0.0.1"}]), ""),
        (
            json!([{"dst": "fd71::/128", "mtu": 1280}, {"dst": "::/0"}]),
            "",
        ),
        (json!([{"dst": DST}, {"dst": DST, "priority": 5}]), ""),
        (json!([{"dst": "10.71.0.0/33"}]), "dst"),
        (json!([{"dst": "10.71.0.1/16"}]), "host bits"),
        (json!([{"dst": "fd71:0:0:1::/48"}]), "host bits"),
        (json!([{"dst": "fd71::1::/128"}]), "not an IPv6"),
        (json!([{"dst": "fd71:0:0/48"}]), "not an IPv6"),
        (json!([{"dst": ":1::/48"}]), "not an IPv6"),
        (json!([{"dst": DST, "gw": "fd00::1"}]), "gw"),
        (json!([{"dst": DST, "gw": "0.0.0.0"}]), "gw"),
        (json!([{"dst": "fd71::/48", "gw": "::ffff:10.0.0.1"}]), "gw"),
        (json!([{"dst": "fd71::/48", "mtu": 1279}]), "mtu"),
        (
            json!([{"dst": DST}, {"dst": DST, "table": 254}]),
            "two routes",
        ),
        (
            json!([{"dst": "fd71::/48"}, {"dst": "FD71:0::/48", "priority": 1024}]),
            "two routes",
        ),
    ] {
        expect(json!({ "routes": routes }), words);
    }
}

#[test]
fn on_fabrics() {
    let other = "10.72.0.0/16";
    for (named, words) in [
        (&[("a", "10.71.0.0/16 fd71::/48"), ("b", other)][..], ""),
        (&[("a", DST), ("a", other)], "two fabrics"),
        (&[("a", DST), ("b", "10.64.0.0/10")], "of fabric a"),
        (&[("a", "fd71::/48 fd71:0:0:3::/64")], "of fabric a"),
        (&[("a", "0.0.0.0/0")], "reserved"),
        (&[("a", "128.0.0.0/1")], "reserved"),
        (&[("a", "fd00::/8")], "reserved"),
    ] {
        expect(fabrics(named), words);
    }
}

#[test]
fn on_names_that_give_two_fabrics_one_id() {
    for name in ["a", "milan", &"Z".repeat(63)] {
        let mut names = (0..).map(|number| format!("f{number}"));
        let twin = names.find(|twin| Ids::of(twin).collide_with(Ids::of(name)));
        expect(
            fabrics(&[(name, DST), (&twin.unwrap(), "10.72.0.0/16")]),
            "rename",
        );
    }
}

#[test]
fn on_random_networks() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut network = || {
        let groups = ["0", "0", "00", "8000", "1", ""];
        let rest = [(); 2]
            .map(|()| groups[random.usize(..groups.len())])
            .join(":");
        format!("fd71:{rest}::/{}", random.u8(16..64))
    };
    let cases = (0..30).map(|_| fabrics(&[("a", &network()), ("b", &network())]));
    let refused = cases.filter_map(|values| verdict(&values)).count();
    assert!((1..30).contains(&refused), "{refused}");
}
