//! The agent's config.

use berth_tests::agent::CONFIG;

use super::*;

fn targets(count: usize) -> Value {
    let target =
        |index| json!({"name": format!("t{index}"), "address": format!("10.244.1.{index}")});
    (1..=count).map(target).collect()
}

fn fabrics(count: usize, cidrs: usize) -> Value {
    let fabric = |index: usize| {
        let cidrs = Vec::from_iter((index * cidrs..).take(cidrs).map(network));
        let gateway = json!({"namespace": "vpn", "selector": "app=gateway"});
        json!({"name": format!("site{index}"), "gateway": gateway, "cidrs": cidrs})
    };
    (0..count).map(fabric).collect()
}

/// Each level holds the one before it ten times.
fn aliases(first: &str, levels: usize) -> String {
    let level = |level| {
        format!(
            "  l{}: &l{0} [{}]\n",
            level + 1,
            format!("*l{level},").repeat(10)
        )
    };
    format!(
        "routes:\n- l0: &l0 {first}\n{}",
        String::from_iter((0..levels).map(level))
    )
}

#[test]
fn a_config_past_a_limit_is_refused() {
    isolated(|| {
        let _node = Node::boot();
        files::install_sample("bridge", CONF_DIR, BIN_DIR);
        let before = cni_files();
        let refuses =
            |words: &str| expect_refusal(&run(agent::command(&["install"]), TO_REFUSE), words);
        for (text, words) in [
            (
                json!({"targets": targets(65)}).to_string(),
                "limit of 64 targets",
            ),
            (
                json!({"routes": routes(ROUTES + 1)}).to_string(),
                "limit is 4096",
            ),
            (
                json!({"fabrics": fabrics(17, 1)}).to_string(),
                "limit of 16 fabrics",
            ),
            (
                json!({"fabrics": fabrics(1, 65)}).to_string(),
                "1 to 64 cidrs",
            ),
            (padded("{}", 2 * MIB + 1), "limit of 2 MiB"),
            (format!("routes: {}", nested(64)), "too complex"),
            (format!("routes:\n{}", "- ".repeat(100_000)), "too complex"),
            (aliases("x", 12), "limit of 131072"),
            (aliases(&"x".repeat(100_000), 4), "too complex"),
        ] {
            files::write(CONFIG, text);
            refuses(words);
        }
        each_endless_file(CONFIG, "limit of 2 MiB", refuses);
        assert_eq!(cni_files(), before);
    });
}

#[test]
fn a_config_at_every_limit_is_put_into_force() {
    isolated(|| {
        let _node = Node::boot();
        files::install_sample("bridge", CONF_DIR, BIN_DIR);
        // The longest routes that there are.
        let route = |index| {
            json!({
                "dst": format!("fd71:ffff:ffff:ffff:ffff:ffff:ffff:{:x}/128", 0x1000 + index),
                "gw": "fd00:ffff:ffff:ffff:ffff:ffff:ffff:ffff",
                "mtu": 65_000, "advmss": 65_000, "priority": u32::MAX, "table": u32::MAX, "scope": 100,
            })
        };
        let routes: Value = (0..ROUTES).map(route).collect();
        let config = json!({"targets": targets(64), "routes": routes, "fabrics": fabrics(16, 64)});
        files::write(CONFIG, padded(config, 2 * MIB));
        let installed = run(agent::command(&["install", "--output", "json"]), TO_WORK).ok();
        assert_eq!(installed["chain"]["holdsBerth"], true, "{installed:.2000}");
        let entries = files::entries(&Runtime::default().chain().unwrap());
        assert!(entries.iter().any(|entry| entry["routes"] == routes));
        let paths = installed["paths"].as_array().unwrap();
        assert!(paths.iter().any(|path| path["target"] == "t64"));
    });
}
