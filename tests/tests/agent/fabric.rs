//! What the agent clears of fabrics on a node that has none configured.

use berth_tests::*;

use crate::firewall::hide;

const OWN_TABLE: u32 = 0x6200_0001;

fn routing(host: &Host) -> String {
    host.run("ip -4 route show table all") + &host.run("ip rule")
}

#[test]
fn only_routes_and_rules_in_berths_tables_are_cleared() {
    isolated(|| {
        let node = Node::boot();
        let pod = node.pod("web").wire();
        let hosts: [(&Host, u8); 2] = [(&node, 97), (&pod, 96)];
        let before = hosts.map(|(host, protocol)| {
            host.ip(&format!(
                "route add blackhole 203.0.113.0/25 proto {protocol}
                route add blackhole 203.0.113.0/25 proto {protocol} table 0x61ffffff
                route add blackhole 203.0.113.0/25 proto {protocol} table 0x63000000
                rule add to 203.0.113.0/25 lookup 50 pref 97 protocol {protocol}
                rule add to 203.0.113.0/25 lookup {OWN_TABLE} pref 500 protocol {protocol}"
            ));
            routing(host)
        });
        agent::run(&["uninstall"]).text();
        assert_eq!(hosts.map(|(host, _)| routing(host)), before);

        for (host, protocol) in hosts {
            host.ip(&format!(
                "route add unreachable 10.71.0.0/16 proto {protocol} table {OWN_TABLE}
                rule add to 10.71.0.0/16 lookup {OWN_TABLE} pref 97 protocol {protocol}"
            ));
        }
        agent::run(&["uninstall"]).text();
        assert_eq!(hosts.map(|(host, _)| routing(host)), before);
    });
}

#[test]
fn restored_accepts_remain_until_they_can_be_removed() {
    isolated(|| {
        let node = Node::boot();
        let rules = "*filter
-A FORWARD -i cniberth+ -m comment --comment \"berth fabric\" -j ACCEPT
-A FORWARD -j DROP
COMMIT
";
        for backend in ["nft", "legacy"] {
            node.feed(&format!("iptables-{backend}-restore"), rules);
            let tool = format!("/usr/sbin/xtables-{backend}-multi");
            isolate::bind("/bin/false", &tool);
            for _ in 0..2 {
                let outcome = agent::run(&["uninstall"]);
                assert!(!outcome.success());
                assert!(outcome.stdout.contains("may remain"), "{}", outcome.stdout);
            }
            node.run(&format!("umount {tool}"));
            agent::run(&["uninstall"]).text();
            let left = node.run(&format!("iptables-{backend} -S FORWARD"));
            assert_eq!(left.trim(), "-P FORWARD ACCEPT\n-A FORWARD -j DROP");
        }
        node.nft(
            r#"table inet site {
                chain site { iifname "cniberth*" return comment "berth fabric"; }
            }"#,
        );
        agent::run(&["uninstall"]).text();
        assert!(!node.ruleset().contains("berth"));
        assert!(!std::path::Path::new(files::STATE_DIR).exists());
    });
}

#[test]
fn tables_that_are_not_berths_doing_need_no_tool() {
    isolated(|| {
        let node = Node::boot();
        node.run("iptables-nft -A FORWARD -j DROP");
        node.run("iptables-legacy -A FORWARD -j DROP");
        node.nft("table inet site { chain site { drop; }; }");
        hide("xtables-nft-multi");
        hide("xtables-legacy-multi");
        hide("nft");
        agent::run(&["uninstall"]).text();
    });
}
