//! What must not pass. Each case goes beside one that does, to show that the packet is well made.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use berth_integration::fabric::PORT;
use berth_tests::poll::PATIENCE;

use super::*;

const SINK_PORT: u16 = 9;
const NODE_PORT: u16 = 30000;

/// Takes note of the datagrams that reach a host.
struct Sink(UdpSocket);

impl Sink {
    fn on(host: &Host, any: &str) -> Self {
        Self(host.enter(|| UdpSocket::bind((any, SINK_PORT))).unwrap())
    }

    fn next(&self, wait: Duration) -> Option<String> {
        let mut buffer = [0; 64];
        self.0.set_read_timeout(Some(wait)).unwrap();
        match self.0.recv(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            size => Some(String::from_utf8_lossy(&buffer[..size.unwrap()]).into_owned()),
        }
    }

    #[track_caller]
    fn expect_only(&self, label: &str) {
        assert_eq!(self.next(PATIENCE).as_deref(), Some(label));
        assert_eq!(self.next(Duration::from_millis(200)), None);
    }
}

/// A VXLAN packet for the tunnel's end on `receiver`, round a datagram that holds `label`.
fn tunnelled(receiver: &Host, [source, destination]: [&str; 2], label: &str) -> Vec<u8> {
    let link = &receiver.show(&format!("-d link show dev {}", tunnel(receiver)))[0];
    let id = link["linkinfo"]["info_data"]["id"].as_u64().unwrap() as u32;
    let mac = link["address"].as_str().unwrap().split(':');
    let mac: Vec<_> = mac
        .map(|byte| u8::from_str_radix(byte, 16).unwrap())
        .collect();
    let [source, destination] =
        [source, destination].map(|ip| ip.parse::<Ipv4Addr>().unwrap().octets());
    let length = label.len() as u8;
    let mut ip = [
        &[0x45, 0, 0, 28 + length, 0, 0, 0, 0, 64, 17, 0, 0][..],
        &source,
        &destination,
    ]
    .concat();
    let sum: u32 = ip
        .chunks(2)
        .map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1]))
        .sum();
    ip[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    let vxlan = [[8, 0, 0, 0], (id << 8).to_be_bytes()].concat();
    let ethernet = [&mac[..], &[2, 0, 0, 0, 0, 1, 8, 0]].concat();
    let udp = vec![0, 9, 0, SINK_PORT as u8, 0, 8 + length, 0, 0];
    [vxlan, ethernet, ip, udp, label.into()].concat()
}

fn send(from: &Host, source: &str, to: (&str, u16), packet: &[u8]) {
    from.enter(|| UdpSocket::bind((source, 0)))
        .unwrap()
        .send_to(packet, to)
        .unwrap();
}

pub fn only_the_two_ends_get_into_the_tunnel(world: &World) {
    let (lab, gateway) = (&world.lab, &world.milan);
    let (node, pod, neighbour) = (&lab.nodes[0], &world.pods[0], &world.pods[1]);
    let (address, [remote, _]) = (&*gateway.pod.addresses[0], MILAN.addresses());
    let source = fabric(node, MILAN).unwrap()["source"]
        .as_str()
        .unwrap()
        .to_owned();
    for host in &lab.nodes[..2] {
        // As kube-proxy would, for a Service that selects the gateway.
        host.nft(&format!(
            "table ip service {{
                chain pre {{ type nat hook prerouting priority -100; udp dport {NODE_PORT} dnat to {address}:{PORT}; }}
                chain post {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}
            }}"
        ));
    }
    let sink = Sink::on(&gateway.behind, "0.0.0.0");
    let outward = |label| tunnelled(&gateway.pod, [&pod.addresses[0], &remote], label);
    send(pod, "0.0.0.0", (address, PORT), &outward("from a pod"));
    send(
        neighbour,
        "0.0.0.0",
        (address, PORT),
        &outward("from a pod beside the gateway"),
    );
    for host in &lab.nodes[..2] {
        send(
            &lab.lan,
            "0.0.0.0",
            (host.address(), NODE_PORT),
            &outward("through a NodePort"),
        );
        send(
            pod,
            "0.0.0.0",
            (host.address(), NODE_PORT),
            &outward("from a pod through a NodePort"),
        );
    }
    send(node, &source, (address, PORT), &outward("from a node"));
    sink.expect_only("from a node");
    lab.nodes[..2]
        .iter()
        .for_each(|host| host.nft("delete table ip service"));

    let sink = Sink::on(pod, "0.0.0.0");
    let inward = |label| tunnelled(node, [&remote, &pod.addresses[0]], label);
    send(
        pod,
        "0.0.0.0",
        (&source, PORT),
        &inward("from the node's own pod"),
    );
    send(
        neighbour,
        "0.0.0.0",
        (&source, PORT),
        &inward("from another node's pod"),
    );
    send(
        &lab.lan,
        "0.0.0.0",
        (node.address(), PORT),
        &inward("from outside"),
    );
    send(
        &gateway.pod,
        address,
        (&source, PORT),
        &inward("from the gateway"),
    );
    sink.expect_only("from the gateway");
}

/// With loose `rp_filter`, and in IPv6, which has none, only berth's table stands in the way.
pub fn inner_sources_are_checked(world: &World) {
    let (node, pod, gateway) = (&world.lab.nodes[0], &world.pods[0], &world.milan.pod);
    let id = tunnel(gateway);
    let table = 0x6200_0000 + u32::from_str_radix(&id[id.len() - 6..], 16).unwrap();
    node.sysctl("ipv4/conf/all/rp_filter", "2");
    for (family, own, any, inside, outside) in [
        (
            "-4",
            &pod.addresses[0],
            "0.0.0.0",
            "10.71.0.254",
            "10.244.3.99",
        ),
        ("-6", &pod.addresses[1], "::", "fd71::fe", "fd00:244:3::99"),
    ] {
        let sink = Sink::on(pod, any);
        gateway.ip(&format!("addr add {outside} dev lo"));
        gateway.run(&format!(
            "ip {family} rule add from {outside} table {table}"
        ));
        assert!(
            gateway
                .run(&format!("ip route get {own} from {outside}"))
                .contains(&id)
        );
        send(
            gateway,
            outside,
            (own, SINK_PORT),
            b"from outside the cidrs",
        );
        send(gateway, inside, (own, SINK_PORT), b"from inside them");
        sink.expect_only("from inside them");
        gateway.run(&format!(
            "ip {family} rule del from {outside} table {table}"
        ));
    }
    node.sysctl("ipv4/conf/all/rp_filter", "1");
}
