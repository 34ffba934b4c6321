//! From Calico to Weave and back with no reboot, with the real `tunl0`, BIRD and Open vSwitch datapath.
//! Stand-ins play Felix and Weave's daemon.

use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::ensure;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

use super::reset::reset;
use super::*;

/// BIRD as Calico runs it: it announces the node's block, and routes the peer's over `tunl0`.
fn start_bird(host: &Host, number: u8, own: &str, peer: &str) -> Running {
    let folder = format!("/run/rig/calico-{}", host.name);
    files::write(
        format!("{folder}/bird.cfg"),
        format!(
            "router id {own};
             protocol device {{ }}
             protocol static {{ ipv4; route 10.244.{number}.0/26 blackhole; }}
             protocol bgp {{ local as 64512; neighbor {peer} as 64512; direct; connect delay time 1; connect retry time 1;
                 error wait time 1, 2; ipv4 {{ import all; export where source = RTS_STATIC; next hop self; }}; }}
             protocol kernel {{ persist; ipv4 {{ export filter {{
                 if source = RTS_BGP then {{ ifname = \"tunl0\"; onlink = true; gw = {peer}; }} accept; }}; }}; }}"
        ),
    );
    let mut bird = Command::new("bird");
    bird.args([
        "-f",
        "-c",
        &format!("{folder}/bird.cfg"),
        "-s",
        &format!("{folder}/bird.ctl"),
    ]);
    host.enter(|| Running::start(&mut bird, ""))
}

/// Makes the datapath as Weave does, through generic netlink: no tool but Open vSwitch's own can.
fn add_datapath() {
    let socket = socket::socket(
        AddressFamily::Netlink,
        SockType::Raw,
        SockFlag::empty(),
        SockProtocol::NetlinkGeneric,
    )
    .unwrap();
    let attribute = |kind: u16, value: &[u8]| {
        let mut bytes = [
            &(value.len() as u16 + 4).to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            value,
        ]
        .concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    };
    let call = |family: u16, flags: u16, body: &[u8]| {
        let header = [
            &(body.len() as u32 + 16).to_ne_bytes()[..],
            &family.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
        ]
        .concat();
        socket::send(
            socket.as_raw_fd(),
            &[&header, body].concat(),
            MsgFlags::empty(),
        )
        .unwrap();
        let mut reply = [0; 4096];
        socket::recv(socket.as_raw_fd(), &mut reply, MsgFlags::empty()).unwrap();
        reply
    };
    // CTRL_CMD_GETFAMILY; the reply repeats the name, and the id follows it.
    let name = attribute(2, b"ovs_datapath\0");
    let reply = call(16, 1, &[&[3, 1, 0, 0], &name[..]].concat());
    let family = u16::from_ne_bytes([reply[24 + name.len()], reply[25 + name.len()]]);
    // OVS_DP_CMD_NEW, with a name and no process for upcalls.
    let reply = call(
        family,
        5,
        &[
            vec![1, 2, 0, 0, 0, 0, 0, 0],
            attribute(1, b"datapath\0"),
            attribute(2, &[0; 4]),
        ]
        .concat(),
    );
    assert_eq!(reply[16..20], [0; 4], "the kernel refused the datapath");
}

/// Brings Calico up on both nodes, and returns its daemons.
fn start_calico(cluster: &Cluster) -> [Running; 3] {
    let (own, peer) = (Site::new(0, NODE), Site::new(1, PEER));
    StandIn::new(Kind::CalicoIpip, &cluster.peer, peer, Vec::new())
        .kernel_only()
        .finish();
    StandIn::new(Kind::CalicoIpip, cluster, own, Vec::new())
        .without(Step::Block)
        .without(Step::Healthy)
        .finish();
    let birds = [
        start_bird(cluster, 0, NODE, PEER),
        start_bird(&cluster.peer, 1, PEER, NODE),
    ];
    eventually_within(Duration::from_secs(90), || {
        for (host, far) in [(&cluster.peer, "10.244.0.9"), (cluster, TARGET)] {
            let route = host.route_to(far);
            ensure!(
                route["dev"] == "tunl0" && route["protocol"] == "bird",
                "{route} {}",
                birds[0].log()
            );
        }
        Ok(())
    });
    let [near, far] = birds;
    [near, far, daemon_of(Kind::CalicoIpip)]
}

#[test]
#[ignore = "needs the VM"]
fn from_calico_to_weave_and_back_in_vm() {
    isolated_for(Duration::from_secs(900), || {
        let cluster = Cluster::boot();
        cluster.ip(&format!("route add 172.30.0.0/16 via {ROUTER} proto bird"));
        // As Calico routes a pod, inside its node's blackholed block.
        cluster
            .peer
            .ip(&format!("route add {TARGET} dev to-target"));
        let calico = start_calico(&cluster);
        let pod = start_pod(&cluster, "first", 8080);
        pod.expect(&cluster.target, TARGET, TARGET_PORT);
        expect_clean();
        cluster.run("iptables -A INPUT ! -i cali+ -p 4 -j DROP");
        expect_only("input-drop", "tunl0's packets").remedy();
        assert!(reset("calico", &["--yes"]).stdout.contains("bird (pid"));

        // Calico goes as `kubectl delete` would take it, and Weave comes with the same range.
        pod.stop();
        drop(calico);
        cluster
            .peer
            .ip("addr flush dev tunl0; link set tunl0 down; route flush proto bird");
        cluster.primary(Kind::Weave).finish();
        add_datapath();
        cluster.ip("link set weave mtu 1376; link add vethwe-bridge master weave type veth peer name vethwe-datapath");
        let weaver = daemon_of(Kind::Weave);
        cluster.expect_nobody(Proto::Tcp, TARGET, TARGET_PORT);
        expect_only("leftover-config-first", "dev tunl0 proto bird").remedy();
        assert!(
            !cluster.link_is_up("tunl0")
                && cluster.show("addr show tunl0")[0]["addr_info"] == serde_json::json!([])
        );
        cluster.expect(&cluster.target, TARGET, TARGET_PORT);

        drop(weaver);
        cluster.peer.ip("link del weave; link del vxlan-6784");
        let _calico = start_calico(&cluster);
        expect_only("leftovers-harmful", "dev weave takes traffic").remedy();
        assert!(cluster.show("link show datapath").is_null());
        start_pod(&cluster, "last", 8080).expect(&cluster.target, TARGET, TARGET_PORT);
        assert_eq!(cluster.route_to("172.30.0.1")["protocol"], "bird");
        expect_clean();
    });
}
