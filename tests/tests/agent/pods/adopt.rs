use std::fs;

use super::*;

fn runtime(caches_netns: bool) -> Runtime {
    Runtime {
        caches_netns,
        ..Runtime::default()
    }
}

fn is_adopted_under_a_talking_client(kind: Kind, runtime: &Runtime) {
    let node = node_with(kind);
    let web = runtime.run(node.pod("web").ports(tcp_and_udp(8080)));
    let open = Proto::BOTH.map(|proto| node.client.connect(proto, NODE, 8080));
    let talk = || open.iter().for_each(|connection| connection.expect(&web));
    talk();
    assert!(has_route(&web).is_err());

    let _agent = Agent::start();
    eventually(|| {
        talk();
        ensure!(!node.run("iptables-nft-save").contains("CNI-DN-"));
        has_route(&web)
    });
    talk();
    node.client.expect_both(&web, NODE, 8080);
    web.stop();
    node.serve(NODE, 8080);
    node.client.expect(&node, NODE, 8080);
}

#[test]
fn a_bridged_pod_of_containerd_2() {
    isolated(|| is_adopted_under_a_talking_client(Kind::Flannel, &runtime(true)));
}

#[test]
fn a_calico_pod_of_containerd_1_whose_cache_names_no_namespace() {
    isolated(|| is_adopted_under_a_talking_client(Kind::CalicoVxlan, &runtime(false)));
}

#[test]
fn a_weave_pod_whose_result_names_no_link() {
    isolated(|| is_adopted_under_a_talking_client(Kind::Weave, &runtime(false)));
}

#[test]
fn a_pod_of_cri_dockerd_whose_process_is_out_of_sight() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let web = runtime(true).run(node.pod("web").ports([tcp(8080)]));
        let record = files::read(web.cache_file()).replace(&web.netns, "/proc/4194000/ns/net");
        let name = web.cache_file().file_name().unwrap().to_owned();
        files::write(
            std::path::Path::new("/var/lib/cni/cache/results").join(name),
            record,
        );
        fs::remove_file(web.cache_file()).unwrap();
        let _agent = join();
        eventually(|| has_route(&web));
        node.flush_ruleset();
        eventually(|| serves(&node, &web, 8080));
    });
}

#[test]
fn an_early_calico_pod_that_is_cut_off_is_adopted_and_mended() {
    isolated(|| {
        let node = node_with(Kind::CalicoVxlan);
        let web = runtime(false).run(node.pod("web").ports([tcp(8080)]));
        node.ip(&format!("link set {} down", web.veth));
        assert!(serves(&node, &web, 8080).is_err());
        let _agent = join();
        eventually(|| serves(&node, &web, 8080));
    });
}

#[test]
fn a_file_from_an_earlier_boot_adopts_nothing_although_its_address_is_in_use() {
    isolated(|| {
        let node = node_with(Kind::CalicoVxlan);
        for (name, caches_netns) in [("with-netns", true), ("without", false)] {
            let now = runtime(caches_netns).run(node.pod(name));
            let mut record: Value = serde_json::from_str(&files::read(now.cache_file())).unwrap();
            record["containerId"] = format!("earlier-{name}").into();
            record["capabilityArgs"]["portMappings"] = json!([tcp(9000)]);
            if caches_netns {
                record["netns"] = "/run/netns/earlier".into();
            }
            let path = format!("{}/k8s-pod-network-earlier-{name}-eth0", files::CACHE_DIR);
            files::write(&path, record.to_string());
            fs::File::open(&path)
                .unwrap()
                .set_modified(std::time::UNIX_EPOCH)
                .unwrap();
            // The new sandbox is still in its ADD.
            fs::remove_file(now.cache_file()).unwrap();
        }
        node.serve(NODE, 9000);
        let agent = join();
        steadily(|| attached(&agent, 0));
        node.client.expect(&node, NODE, 9000);
        assert_eq!(agent.status().unwrap()["degraded"], false);
    });
}

#[test]
fn a_del_in_progress_is_not_undone() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let web = runtime(true).run(node.pod("web").ports([tcp(8080)]));
        node.serve(NODE, 8080);
        let agent = join();
        eventually(|| attached(&agent, 1));
        // berth's DEL has run, and the primary's has not: the pod lives and is in the cache.
        web.calls("DEL", &runtime(true).chain().unwrap())
            .iter()
            .for_each(|call| drop(call.ok()));
        agent.stop();
        let agent = join();
        steadily(|| attached(&agent, 0));
        node.client.expect(&node, NODE, 8080);
    });
}

#[test]
fn an_adopted_pod_takes_no_port_from_a_newer_one() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let old = runtime(true).run(node.pod("old").ports([tcp(8080)]));
        let new = node.pod("new").network("cbr0").ports([tcp(8080)]).start();
        node.client.expect(&old, NODE, 8080);
        let _agent = join();
        settles(|| serves(&node, &new, 8080));
    });
}

#[test]
fn a_pod_of_another_network_stays_with_portmap() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let other = runtime(true).run(node.pod("other").ports([tcp(8080)]));
        let record = files::read(other.cache_file()).replace("\"cbr0\"", "\"nerdctl\"");
        files::write(other.cache_file(), record);
        let agent = join();
        steadily(|| attached(&agent, 0));
        node.client.expect(&other, NODE, 8080);
    });
}

#[test]
fn a_port_that_such_a_pod_shadows_is_not_ready() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let other = node.pod("other").network("cbr0").ports([tcp(8080)]).wire();
        crate::firewall::map_with_portmap(&other, berth_agent::firewall::Backend::IptablesNft);
        let agent = join();
        let _web = runtime(true).run(node.pod("web").ports([tcp(8080)]));
        eventually(|| finding(&agent, "hostport-shadowed"));
        assert_eq!(agent.status().unwrap()["ports"][0]["ready"], false);
    });
}

#[test]
fn running_pods_get_their_ports_when_berth_takes_host_ports_later() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let source = format!("{}/10-flannel.conflist", files::CONF_DIR);
        let mut chain: Value = serde_json::from_str(&files::read(&source)).unwrap();
        chain["plugins"].as_array_mut().unwrap().truncate(1);
        files::replace(source, chain.to_string());
        let _agent = join();
        let web = runtime(true).run(node.pod("web").ports([tcp(8080)]));
        assert!(serves(&node, &web, 8080).is_err());
        agent::configure(&json!({"hostPorts": true}));
        eventually(|| serves(&node, &web, 8080));
    });
}

#[test]
fn uninstall_hands_back_a_pod_whose_record_is_lost_or_names_the_table() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        agent::run(&["install"]).text();
        let web = runtime(true).run(node.pod("web").ports([tcp(8080)]));
        let unknown = node
            .pod("unknown")
            .network("cbr0")
            .ports([tcp(9000)])
            .start();
        fs::remove_dir_all(files::STATE_DIR).unwrap();
        assert!(!agent::run(&["uninstall"]).success());
        node.client.expect(&unknown, NODE, 9000);

        unknown.unplug();
        agent::run(&["uninstall"]).text();
        node.client.expect(&web, NODE, 8080);
        assert!(has_route(&web).is_err());
    });
}
