//! What a new connection costs as hostPorts grow in number.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use berth_tests::{NODE, Node, POD_PORT, tcp};
use nix::libc::linger;
use nix::sys::socket::{setsockopt, sockopt::Linger};

use crate::contender::Contender;
use crate::lane::{take_turns, unique_name};
use crate::report::Report;
use crate::{Size, forget_records};

const LAST_PORT: u16 = 30_000;
const TURN: Duration = Duration::from_millis(100);

struct Server {
    node: Node,
    listener: TcpListener,
}

pub fn measure(size: &Size, report: &mut Report) {
    // portmap's iptables backends run three programs for each port, which would take an hour.
    for contender in &Contender::ALL[..2] {
        let servers = [1, size.host_ports].map(|ports| Server::start(*contender, ports));
        let rates = take_turns(&servers, 3 * size.rounds, |server| vec![server.rate()]);
        let (many, rates) = (format!("{} ports", size.host_ports), &rates[0]);
        report.growth(
            [&many, "1 port"],
            &format!(
                "New connections a second to the last port: {}",
                contender.name
            ),
            [rates[1], rates[0]],
            contender.backend.is_none().then_some(1.1),
        );
        for server in servers {
            server.node.run("conntrack --flush");
        }
    }
    forget_records();
}

impl Server {
    fn start(contender: Contender, ports: u16) -> Self {
        let node = Node::another(&unique_name());
        let listener = node.enter(|| {
            let spec = node.pod(&unique_name()).network(&node.name);
            let pod = spec
                .ports((LAST_PORT - ports + 1..=LAST_PORT).map(tcp))
                .wire();
            contender.call("ADD", &pod).ok();
            node.client.expect(&pod, NODE, LAST_PORT);
            pod.stop_serving();
            pod.enter(|| TcpListener::bind(("0.0.0.0", POD_PORT)))
        });
        Self {
            node,
            listener: listener.expect("listening"),
        }
    }

    /// One thread plays both ends, and resets each connection, so that none lingers.
    fn rate(&self) -> f64 {
        let address = SocketAddr::new(NODE.parse().expect("an address"), LAST_PORT);
        let reset = linger {
            l_onoff: 1,
            l_linger: 0,
        };
        self.node.client.enter(|| {
            let (started, mut count) = (Instant::now(), 0);
            while started.elapsed() < TURN {
                let stream = TcpStream::connect(address).expect("connecting");
                let _accepted = self.listener.accept().expect("accepting");
                setsockopt(&stream, Linger, &reset).expect("setting SO_LINGER");
                drop(stream);
                count += 1;
            }
            f64::from(count) / started.elapsed().as_secs_f64()
        })
    }
}
