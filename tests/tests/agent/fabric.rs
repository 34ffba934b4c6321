//! What the agent clears of fabrics on a node that has none configured.

use berth_tests::*;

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
