use berth_agent::firewall::Backend;

use super::*;
use crate::firewall::map_with_portmap;

fn a_dead_pods_rules_stop_shadowing(backend: Backend) {
    let node = node_with(Kind::Flannel);
    let with_portmap = |name, ports: Vec<Value>| {
        let pod = node.pod(name).ports(ports).wire();
        map_with_portmap(&pod, backend);
        pod
    };
    let dead = with_portmap("dead", tcp_and_udp(8080).into());
    let later = with_portmap("later", vec![tcp(9000)]);
    let flow = node.client.connect(Proto::Udp, NODE, 8080);
    flow.expect(&dead);
    dead.unplug();
    let web = node.pod("web").ports(tcp_and_udp(8080)).start();
    flow.poke();
    assert!(
        serves(&node, &web, 8080).is_err(),
        "the dead pod's rule shadows nothing"
    );

    let _agent = join();
    eventually(|| serves(&node, &web, 8080));
    eventually(|| Ok(flow.ask()?));
    // Nothing names this pod, but it lives.
    steadily(|| serves(&node, &later, 9000));
    node.serve(NODE, 9000);
    later.unplug();
    eventually(|| serves(&node, &node, 9000));
}

#[test]
fn portmaps_rules_in_iptables_nft() {
    isolated(|| a_dead_pods_rules_stop_shadowing(Backend::IptablesNft));
}

#[test]
fn portmaps_rules_in_iptables_legacy() {
    isolated(|| a_dead_pods_rules_stop_shadowing(Backend::IptablesLegacy));
}

#[test]
fn portmaps_rules_in_nftables() {
    isolated(|| a_dead_pods_rules_stop_shadowing(Backend::Nftables));
}

#[test]
fn a_sandbox_that_went_without_a_del_leaves_nothing() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let agent = join();
        let web = Runtime::default().run(node.pod("web").ports([tcp(8080)]));
        eventually(|| attached(&agent, 1));
        web.unplug();
        eventually(|| {
            ensure!(files::names(format!("{}/attachments", files::STATE_DIR)).is_empty());
            ensure!(!node.ruleset().contains("8080"));
            Ok(())
        });
    });
}

#[test]
fn a_pod_that_loses_its_address_loses_its_port() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let _agent = join();
        let web = Runtime::default().run(node.pod("web").ports([tcp(8080)]));
        node.serve(NODE, 8080);
        web.ip("addr flush dev eth0");
        eventually(|| serves(&node, &node, 8080));
    });
}

/// A stand-in for gVisor: it reads the link through a packet socket, and takes its address.
#[test]
fn a_pod_whose_stack_is_in_user_space_keeps_its_port() {
    use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, bind, socket};
    use std::os::fd::AsRawFd;

    isolated(|| {
        let node = node_with(Kind::Flannel);
        let agent = join();
        let web = Runtime::default().run(node.pod("web").ports([tcp(8080)]));
        eventually(|| attached(&agent, 1));
        let _stack = web.enter(|| {
            let stack = socket(
                AddressFamily::Packet,
                SockType::Raw,
                SockFlag::empty(),
                SockProtocol::EthAll,
            )
            .unwrap();
            let links = nix::ifaddrs::getifaddrs()
                .unwrap()
                .filter(|link| link.interface_name == "eth0");
            let link = links
                .filter_map(|link| link.address)
                .find_map(|address| address.as_link_addr().copied());
            bind(stack.as_raw_fd(), &link.unwrap()).unwrap();
            stack
        });
        web.ip("addr flush dev eth0");
        steadily(|| {
            ensure!(node.ruleset().contains("tcp . 8080"));
            attached(&agent, 1)
        });
    });
}

#[test]
fn a_container_that_no_host_veth_leads_to_keeps_portmaps_rules() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let other = node.pod("other").ports([tcp(8080)]).wire();
        map_with_portmap(&other, Backend::IptablesNft);
        node.ip(&format!("link del {}", other.veth));
        other.ip(&format!(
            "link add eth0 type bridge; addr add {}/24 dev eth0",
            other.address()
        ));
        let _agent = join();
        steadily(|| {
            ensure!(node.run("iptables-nft-save").contains(&other.id));
            Ok(())
        });
    });
}

#[test]
fn a_dead_pods_udp_flows_go_although_a_flush_took_its_elements_first() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        node.serve(NODE, 8080);
        let dead = node.pod("dead").ports([udp(8080)]).start();
        let flow = node.client.connect(Proto::Udp, NODE, 8080);
        flow.expect(&dead);
        node.flush_ruleset();
        dead.unplug();
        node.pod("other").ports([tcp(9000)]).start();
        assert!(flow.ask_within(poll::STEADY).is_err());

        let _agent = join();
        flow.expect(&node);
    });
}

#[test]
fn a_pod_that_lost_its_record_and_then_died_loses_its_port() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let agent = join();
        let web = node.pod("web").network("cbr0").ports([tcp(8080)]).start();
        settles(|| attached(&agent, 1));
        for record in files::tree(files::RECORDS) {
            std::fs::remove_file(record).unwrap();
        }
        settles(|| attached(&agent, 0));
        web.unplug();
        eventually(|| web.is_forgotten());
    });
}
