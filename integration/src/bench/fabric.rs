//! A fabric's throughput beside a hand-made tunnel's, and how soon it follows a change.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::ensure;
use berth_integration::fabric::{Gateway, Lab, MILAN, TURIN};
use berth_integration::{Machine, SLOW};
use berth_tests::{Host, Kind, POD_PORT, Proto, eventually, in_parallel};

use crate::Size;
use crate::report::{Report, median, milliseconds};

const TRANSFER: Duration = Duration::from_millis(500);
const TRY: Duration = Duration::from_millis(5);

pub fn measure(size: &Size, report: &mut Report) {
    let lab = Lab::start(Kind::Flannel, 2);
    let (near, far) = (&lab.nodes[0], &lab.nodes[1]);
    let pod = lab.pod(near, "client", 10);
    let first = lab.gateway(far, "first", 20, MILAN);
    lab.start_agents(&lab.config(&[MILAN]));
    lab.expect_ready(&first);

    let by_hand = by_hand(&lab, near, far);
    let shares = (0..size.rounds).map(|_| {
        // Each goes first once.
        let [fabric, plain, plain_again, fabric_again] =
            [&first, &by_hand, &by_hand, &first].map(|gateway| throughput(&pod, gateway));
        100.0 * (1.0 - (fabric + fabric_again) / (plain + plain_again))
    });
    report.limit(
        "Fabric: throughput below a hand-made tunnel's",
        median(shares.collect()),
        "%",
        Some(5.0),
    );

    let second = lab.unannounced_gateway(near, "second", 20, MILAN);
    let mut ends = [(&first, far), (&second, near)];
    let moves = (0..size.rounds).map(|_| {
        let [(old, _), (new, node)] = ends;
        ends.reverse();
        // Lets the agents' pause between writes to the API server run out.
        sleep(Duration::from_secs(1));
        let started = Instant::now();
        lab.withdraw(&old.pod.name);
        lab.announce(node, &new.pod.name, MILAN, &new.pod.addresses, false);
        until(started, || {
            let answer = pod.ask_within(TRY, Proto::Udp, &MILAN.addresses()[0], POD_PORT);
            answer.is_ok_and(|answer| answer.who == new.behind.name)
        })
    });
    report.latency(
        "Fabric: from a gateway's move to traffic",
        moves.collect(),
        1000.0,
    );

    let [(gateway, _), _] = ends;
    in_parallel(0..4, |part| {
        (part..size.peers)
            .step_by(4)
            .for_each(|number| lab.publish_peer("POST", number, 0, MILAN));
    });
    let routes = || {
        gateway
            .pod
            .run("ip route show table all proto 96")
            .lines()
            .count()
    };
    let all = eventually(|| {
        ensure!(
            routes() >= 2 * (size.peers + lab.nodes.len()),
            "{} routes",
            routes()
        );
        Ok(routes())
    });
    let link = gateway.pod.show("link show type vxlan");
    let link = link
        .as_array()
        .into_iter()
        .flatten()
        .find_map(|link| link["ifname"].as_str());
    let builds = (0..size.slow_rounds).map(|_| {
        let started = Instant::now();
        gateway
            .pod
            .ip(&format!("link del {}", link.expect("the gateway's end")));
        until(started, || routes() >= all)
    });
    let label = format!("Fabric: building a gateway's end with {} peers", size.peers);
    report.latency(&label, builds.collect(), 1000.0);
}

fn until(started: Instant, done: impl Fn() -> bool) -> f64 {
    while !done() {
        assert!(started.elapsed() < SLOW, "the fabric does not converge");
        sleep(TRY);
    }
    milliseconds(started.elapsed())
}

/// The same tunnel between the same nodes, with no filter. It too must escape flannel's masquerade.
fn by_hand(lab: &Lab, near: &Machine, far: &Machine) -> Gateway {
    let gateway = lab.unannounced_gateway(far, "by-hand", 21, TURIN);
    let (source, address) = ("10.244.1.0", &gateway.pod.addresses[0]);
    let link = "link add plain mtu 1400 up type vxlan id 72 dstport 4790 nolearning";
    near.ip(&format!(
        "{link} local {source} remote {address}; addr add 172.31.0.1/30 dev plain
         route add 10.72.0.0/16 via 172.31.0.2"
    ));
    near.run("iptables -t nat -I POSTROUTING -o plain -j ACCEPT");
    gateway.pod.ip(&format!(
        "{link} local {address} remote {source}; addr add 172.31.0.2/30 dev plain
         route add 10.244.1.0/24 via 172.31.0.1 table 72; rule add from 10.72.0.0/16 table 72"
    ));
    gateway
}

/// Bytes a second over one TCP connection to the host behind `gateway`.
fn throughput(client: &Host, gateway: &Gateway) -> f64 {
    let [address, _] = gateway.remote.addresses();
    let listener = gateway
        .behind
        .enter(|| TcpListener::bind((address, 0)))
        .expect("listening");
    let to = listener.local_addr().expect("the listener's address");
    let mut stream = client
        .enter(|| TcpStream::connect_timeout(&to, SLOW))
        .expect("connecting");
    let reader = thread::spawn(move || io::copy(&mut listener.accept()?.0, &mut io::sink()));
    let (started, block) = (Instant::now(), vec![0; 1 << 17]);
    while started.elapsed() < TRANSFER {
        stream.write_all(&block).expect("sending");
    }
    drop(stream);
    let bytes = reader.join().expect("the reader").expect("receiving");
    bytes as f64 / started.elapsed().as_secs_f64()
}
