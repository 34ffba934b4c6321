//! Pods and their hostPorts.

use berth_agent::firewall::Backend;

use super::*;
use crate::firewall::map_with_portmap;

#[test]
fn a_veth_that_is_down_unrouted_or_gone() {
    isolated(|| {
        let node = Healthy::boot(Kind::CalicoVxlan);
        let (veth, address) = (&node.web.veth, node.web.address());
        node.ip(&format!("link set {veth} down"));
        let finding = expect_only("pod-veth-down", veth);
        assert_eq!(finding.text("object"), "pod default/web");
        finding.remedy();
        node.ip(&format!("route del {address}"));
        expect_only("pod-route-missing", "blackhole").remedy();
        node.client.expect(&node.web, NODE, 8080);
        node.web.ip("addr flush dev eth0");
        assert!(codes(&doctor()).contains(&"pod-veth-gone"));

        node.ip(&format!("link del {veth}"));
        expect_only("pod-veth-gone", veth);
        node.web.stop();
        expect_clean();
    });
}

#[test]
fn a_host_port_without_a_rule_under_portmap_and_under_berth() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.iptables("*nat\n-F PREROUTING\nCOMMIT");
        node.client.expect_nobody(Proto::Tcp, NODE, 8080);
        expect_only("hostport-missing", "pod default/web asked for 8080/tcp");
        node.web.stop();

        agent::run(&["install"]).text();
        for (number, damage) in [
            "delete table inet berth",
            "flush map inet berth by_port4",
            "flush table inet berth",
        ]
        .into_iter()
        .enumerate()
        {
            let pod = start_pod(&node, &format!("db{number}"), 5432);
            expect_clean();
            node.nft(damage);
            expect_only("hostport-missing", "5432/tcp");
            pod.stop();
        }
    });
}

#[test]
fn a_dead_pods_rule_in_each_backend() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.web.stop();
        agent::run(&["install"]).text();
        let web = start_pod(&node, "next", 8080);
        for backend in [
            Backend::Nftables,
            Backend::IptablesNft,
            Backend::IptablesLegacy,
        ] {
            for (port, code) in [(9090, "hostport-stale"), (8080, "hostport-shadowed")] {
                let dead = node
                    .pod(&format!("{backend:?}{port}"))
                    .network("cbr0")
                    .ports([tcp(port)])
                    .wire();
                map_with_portmap(&dead, backend);
                dead.unplug();
                let report = doctor();
                let found = report["findings"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter(|finding| finding["code"] != "iptables-split");
                let [finding] = Vec::from_iter(found)[..] else {
                    panic!("{report:#}")
                };
                assert!(
                    finding["code"] == code
                        && finding["object"].to_string().contains(&dead.id[..12]),
                    "{finding:#}"
                );
                if backend == Backend::IptablesLegacy {
                    run(&["reset", "--cni", "portmap", "--yes"]).text();
                } else {
                    Finding(finding.clone()).remedy();
                }
                node.client.expect(&web, NODE, 8080);
            }
        }
        expect_clean();
    });
}

#[test]
fn a_port_that_two_pods_or_the_host_want() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        let rival = start_pod(&node, "rival", 8080);
        expect_only("hostport-conflict", "but it leads to pod default/");
        rival.stop();
        node.serve_over(Proto::Udp, NODE, 8080);
        expect_clean();
        node.serve_over(Proto::Tcp, NODE, 8080);
        expect_only(
            "hostport-hides-listener",
            &format!("(pid 1) listens on {NODE}:8080"),
        );
    });
}

#[test]
fn one_port_is_followed_from_the_wire_to_the_pod() {
    isolated(|| {
        let node = Healthy::boot(Kind::CalicoVxlan);
        let failing = || {
            let report = doctor_with(&["--port", "8080"]);
            let steps = report["ways"][0]["steps"].as_array().unwrap().iter();
            let failing: Vec<_> = steps
                .filter(|step| step["passes"] != true)
                .map(|step| format!("{}: {}", step["step"], step["detail"]))
                .collect();
            // What doctor says is what a packet does.
            assert_eq!(
                node.client
                    .reaches(&node.web, Proto::Tcp, NODE, 8080)
                    .is_ok(),
                failing.is_empty(),
                "{report:#}"
            );
            assert_eq!(report["healthy"], failing.is_empty());
            failing.concat()
        };
        assert_eq!(failing(), "");
        for (table, rule, step) in [
            ("raw", "PREROUTING -p tcp --dport 8080 -j DROP", "arrives"),
            (
                "nat",
                "PREROUTING -p tcp --dport 8080 -j DNAT --to-destination 10.244.1.7:1",
                "is translated",
            ),
            (
                "filter",
                "FORWARD -i eth0 -o cali+ -j REJECT",
                "is forwarded",
            ),
        ] {
            node.run(&format!("iptables -t {table} -I {rule}"));
            let said = failing();
            assert!(said.contains(step) && said.contains(table), "{said}");
            node.run(&format!("iptables -t {table} -D {rule}"));
        }
        node.web.stop_serving();
        assert!(failing().contains("nothing in the pod listens"));
        let unused = run(&["doctor", "--port", "9"]);
        assert!(
            !unused.success() && unused.stdout.contains("no running pod"),
            "{unused}"
        );
    });
}

#[test]
fn native_portmaps_chain_for_host_ips_comes_before_an_older_rule() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.web.stop();
        let [_any, named] = [("any", ""), ("named", NODE)].map(|(name, host_ip)| {
            let pod =
                Runtime::default().create(node.pod(name).ports([mapping("tcp", host_ip, 8080)]));
            // The runtime's record, with the rules in the other backend.
            pod.add().unwrap();
            let chain = Runtime::default().chain().unwrap();
            pod.calls("DEL", &chain)
                .iter()
                .for_each(|call| drop(call.ok()));
            map_with_portmap(&pod, Backend::Nftables);
            pod
        });
        let (target, id) = (named.address(), &named.id);
        node.nft(&format!(
            "flush chain ip cni_hostport hostip_hostports
            add rule ip cni_hostport hostip_hostports ip daddr {NODE} tcp dport 8080 dnat to {target}:80 comment \"{id}\""
        ));
        node.client.expect(&named, NODE, 8080);
        let report = doctor();
        assert!(
            !report["findings"].to_string().contains("hostport-"),
            "{report:#}"
        );
    });
}
