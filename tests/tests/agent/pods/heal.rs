use std::fs;
use std::os::unix::fs::MetadataExt;

use super::*;

/// The table as a set of lines, without the handles that every new object gets afresh.
fn table(node: &Node) -> std::collections::BTreeSet<String> {
    let listed = node
        .try_run(&["nft", "list", "table", "inet", "berth"], "")
        .stdout;
    let parts = listed.split(['\n', ',', '{', '}']);
    parts.map(|part| part.trim().to_owned()).collect()
}

#[test]
fn a_flush_kills_ports_for_good_without_the_agent_and_not_with_it() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        agent::run(&["install"]).text();
        let web = Runtime::default().run(node.pod("web").ports(tcp_and_udp(8080)));
        let gone = Runtime::default().run(node.pod("gone").ports([tcp(9000)]));
        gone.stop();
        node.serve(NODE, 9000);
        node.flush_ruleset();
        node.nft("add table inet other; add chain inet other track { type filter hook prerouting priority 0; }; add rule inet other track ct state new");
        node.client.expect_nobody(Proto::Tcp, NODE, 8080);
        let born_in_the_gap = node.client.connect(Proto::Udp, NODE, 8080);
        born_in_the_gap.poke();

        let _agent = join();
        eventually(|| serves(&node, &web, 8080));
        eventually(|| Ok(born_in_the_gap.ask()?));
        node.flush_ruleset();
        eventually(|| serves(&node, &web, 8080));
        node.expect_both(&web, LOCALHOST, 8080);
        node.client.expect(&node, NODE, 9000);
    });
}

#[test]
fn every_single_rule_chain_and_element_comes_back() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let _agent = join();
        let ports = [tcp(8080), mapping("tcp", NODE, 8081)];
        let web = Runtime::default().run(node.pod("web").ports(ports));
        let whole = table(&node);
        let list = || -> Vec<Value> {
            let listed: Value = serde_json::from_str(&node.run("nft -j list chains inet")).unwrap();
            let chains = listed["nftables"].as_array().unwrap().iter();
            chains
                .map(|item| item["chain"].clone())
                .filter(|chain| chain["table"] == "berth")
                .collect()
        };
        let damage = |command: String| {
            node.nft(&command);
            eventually(|| {
                ensure!(table(&node) == whole, "after `{command}`");
                Ok(())
            });
        };
        for chain in list() {
            let name = chain["name"].as_str().unwrap();
            let handles = || -> Vec<String> {
                let listed = node.run(&format!("nft -a list chain inet berth {name}"));
                let rules = listed.lines().filter(|line| line.contains("comment"));
                rules
                    .map(|line| line.rsplit(' ').next().unwrap().to_owned())
                    .collect()
            };
            for position in 0..handles().len() {
                damage(format!(
                    "delete rule inet berth {name} handle {}",
                    handles()[position]
                ));
            }
            if chain["hook"].is_string() {
                damage(format!(
                    "flush chain inet berth {name}; delete chain inet berth {name}"
                ));
            }
        }
        for command in [
            "delete element inet berth by_port4 { tcp . 8080 }",
            "delete element inet berth to_port4 { tcp . 8080 }",
            "delete element inet berth by_addr4 { 192.0.2.1 . tcp . 8081 }",
            "flush map inet berth to_addr4",
            "insert rule inet berth claims accept",
            "add table inet berth { flags dormant; }",
            "add chain inet berth lo_in { policy drop; }",
            "rename chain inet berth translate other",
            "flush table inet berth",
            "delete table inet berth",
        ] {
            damage(command.to_owned());
        }
        node.client.expect(&web, NODE, 8080);
        node.client.expect(&web, NODE, 8081);
    });
}

#[test]
fn a_reload_of_an_old_saved_ruleset_revives_no_dead_pod() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let _agent = join();
        let old = Runtime::default().run(node.pod("old").ports([tcp(8080), tcp(9000)]));
        let saved = node.run("nft list table inet berth");
        old.stop();
        let new = Runtime::default().run(node.pod("new").ports([tcp(8080)]));
        node.nft(&format!("flush ruleset\n{saved}"));
        eventually(|| serves(&node, &new, 8080));
        node.serve(NODE, 9000);
        eventually(|| serves(&node, &node, 9000));
    });
}

#[test]
fn pod_routes_come_back_and_follow_the_config_with_no_namespace_held_open() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let agent = join();
        let web = Runtime::default().run(node.pod("web"));
        for damage in [
            "route del 10.71.0.0/16",
            "route change 10.71.0.0/16 via 10.244.0.1 proto 98",
        ] {
            web.ip(damage);
            eventually(|| has_route(&web));
        }
        let namespace = fs::metadata(&web.netns).unwrap().ino();
        eventually(|| {
            for descriptor in fs::read_dir(format!("/proc/{}/fd", agent.pid()))? {
                ensure!(fs::metadata(descriptor?.path())?.ino() != namespace);
            }
            // Only the kernel's own sockets have port 0.
            let sockets = web.run("cat /proc/self/net/netlink");
            let mut ports = sockets
                .lines()
                .skip(1)
                .filter_map(|line| line.split_whitespace().nth(2));
            ensure!(ports.all(|port| port == "0"), "{sockets}");
            Ok(())
        });

        agent::configure(&json!({"routes": [{"dst": "10.72.0.0/16"}]}));
        eventually(|| {
            ensure!(web.route_to("10.72.0.1")["dst"] == "10.72.0.0/16");
            ensure!(web.route_to(REMOTE)["dst"] == "default");
            Ok(())
        });
    });
}

#[test]
fn a_routed_pod_is_mended_and_one_without_a_veth_is_named() {
    isolated(|| {
        let node = node_with(Kind::CalicoVxlan);
        let agent = join();
        let web = Runtime::default().run(node.pod("web").ports([tcp(8080)]));
        for damage in [
            format!("link set {} down", web.veth),
            format!("route del {}/32", web.address()),
        ] {
            node.ip(&damage);
            eventually(|| serves(&node, &web, 8080));
        }
        node.ip(&format!("link del {}", web.veth));
        let named = eventually(|| finding(&agent, "pod-veth-gone"));
        assert_eq!(named["object"], "pod default/web");
        agent.answers("/readyz", 200).unwrap();

        web.stop();
        eventually(|| {
            ensure!(agent.status()?["degraded"] == false);
            Ok(())
        });
    });
}

#[test]
fn a_port_passes_to_the_next_newest_live_claim() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let _agent = join();
        let pods = ["first", "second", "third"]
            .map(|name| Runtime::default().run(node.pod(name).ports([tcp(8080)])));
        node.flush_ruleset();
        settles(|| serves(&node, &pods[2], 8080));
        pods[2].stop();
        eventually(|| serves(&node, &pods[1], 8080));
        pods[1].unplug();
        eventually(|| serves(&node, &pods[0], 8080));
    });
}

#[test]
fn a_service_address_that_appears_later_is_spared_until_it_goes() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let _agent = join();
        let web = Runtime::default().run(node.pod("web").ports([tcp(8080)]));
        let service = "10.96.0.1";
        node.ip(&format!(
            "link add kube-ipvs0 type bridge; addr add {service}/32 dev kube-ipvs0"
        ));
        node.serve(service, 8080);
        eventually(|| node.reaches(&node, Proto::Tcp, service, 8080));
        node.ip(&format!("addr add {service}/32 dev eth0"));
        eventually(|| node.reaches(&web, Proto::Tcp, service, 8080));
    });
}

#[test]
fn a_rival_that_keeps_flushing_is_reported_and_not_fought() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let agent = join();
        let web = Runtime::default().run(node.pod("web").ports([tcp(8080)]));
        eventually(|| {
            for _ in 0..10 {
                node.try_run(&["nft", "delete", "table", "inet", "berth"], "");
            }
            finding(&agent, "repair-undone")
        });
        eventually(|| serves(&node, &web, 8080));
    });
}

#[test]
fn lost_and_corrupt_records_cost_no_pod_its_port() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let agent = join();
        let cached = Runtime::default().run(node.pod("cached").ports([tcp(8080)]));
        let uncached = node
            .pod("uncached")
            .network("cbr0")
            .ports([tcp(9000)])
            .start();
        for record in files::tree(format!("{}/attachments", files::STATE_DIR)) {
            files::replace(record, "{\"version\": 1, \"record\": ");
        }
        eventually(|| finding(&agent, "record-unreadable"));
        steadily(|| serves(&node, &uncached, 9000));
        node.flush_ruleset();
        eventually(|| serves(&node, &cached, 8080));
    });
}

#[test]
fn observe_mode_names_the_damage_and_leaves_it() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        agent::run(&["install"]).text();
        let web = Runtime::default().run(node.pod("web").ports([tcp(8080)]));
        agent::configure(&json!({"mode": "observe"}));
        let agent = Agent::start();
        node.nft("delete element inet berth to_port4 { tcp . 8080 }");
        web.ip("route del 10.71.0.0/16");
        settles(|| finding(&agent, "hostport-missing").and(finding(&agent, "pod-routes")));
        assert_eq!(agent.status().unwrap()["ports"][0]["ready"], false);
        assert!(has_route(&web).is_err() && serves(&node, &web, 8080).is_err());
    });
}

#[test]
fn a_route_that_the_kernel_refuses_stops_no_pod_and_no_other_route() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let unreachable = json!({"dst": "10.9.0.0/16", "gw": ROUTER});
        agent::configure(&json!({"routes": [unreachable, {"dst": "10.71.0.0/16", "mtu": 1340}]}));
        let agent = join();
        let web = Runtime::default().create(node.pod("web").ports([tcp(8080)]));
        let routes = web.add().unwrap()["routes"].to_string();
        assert!(routes.contains("10.71.0.0/16") && !routes.contains("10.9.0.0/16"));
        has_route(&web).and(serves(&node, &web, 8080)).unwrap();
        eventually(|| finding(&agent, "pod-unmended"));
    });
}

#[test]
fn a_pod_whose_bridge_is_gone_is_named() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let agent = join();
        let _web = Runtime::default().run(node.pod("web"));
        node.ip("link del cni0");
        eventually(|| finding(&agent, "pod-unplugged"));
    });
}

#[test]
fn a_repair_that_was_cut_short_before_its_flush_of_udp_flows_is_finished() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        node.serve(NODE, 8080);
        let web = node.pod("web").ports([udp(8080)]).start();
        node.nft("delete element inet berth to_port4 { udp . 8080 }");
        let flow = node.client.connect(Proto::Udp, NODE, 8080);
        flow.expect(&node);
        let (owner, address) = (&files::names(files::RECORDS)[0], web.address());
        node.nft(&format!(
            "add element inet berth to_port4 {{ udp . 8080 comment \"{owner}\" : {address} . 80 }}"
        ));
        web.call("CHECK").ok();
        flow.expect(&node);

        let _agent = join();
        flow.expect(&web);
    });
}

#[test]
fn an_agents_start_spares_the_udp_flows_that_are_right() {
    const SERVICE: &str = "10.96.0.10";
    isolated(|| {
        let node = node_with(Kind::Flannel);
        node.ip(&format!(
            "link add kube-ipvs0 type bridge; addr add {SERVICE}/32 dev kube-ipvs0
             addr add {NODE_B}/24 dev eth0"
        ));
        node.serve(SERVICE, 53);
        let to_service = node.connect(Proto::Udp, SERVICE, 53);
        to_service.expect(&node);
        let start = |name, port| node.pod(name).network("cbr0").ports([port]).start();
        let pods = [
            start("wide", udp(53)),
            start("narrow", mapping("udp", NODE_B, 53)),
        ];
        let flows = [NODE, NODE_B].map(|address| node.client.connect(Proto::Udp, address, 53));
        flows
            .iter()
            .zip(&pods)
            .for_each(|(flow, pod)| flow.expect(pod));

        let agent = join();
        eventually(|| attached(&agent, 2));
        let table = node.run("conntrack --dump");
        for flow in flows.iter().chain([&to_service]) {
            assert!(
                table.contains(&format!("sport={} ", flow.source_port())),
                "{table}"
            );
        }
    });
}
