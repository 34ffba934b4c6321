//! HTTP clients that never finish.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use super::*;

const CLIENTS: usize = 150;
/// The agent's limit on connections, and a few for a pass that is under way.
const MOST_NEW_DESCRIPTORS: usize = 64 + 8;

fn silent(_: &mut TcpStream) {}

fn stalls_in_its_head(stream: &mut TcpStream) {
    stream.write_all(b"GET /status HTTP/1.1\r\nHo").unwrap();
}

fn stalls_in_its_body(stream: &mut TcpStream) {
    let request = b"GET /status HTTP/1.1\r\nContent-Length: 9999\r\n\r\nsome";
    stream.write_all(request).unwrap();
}

fn idles_after_an_answer(stream: &mut TcpStream) {
    stream.write_all(b"GET /healthz HTTP/1.1\r\n\r\n").unwrap();
    stream.read_exact(&mut [0; 8]).unwrap();
}

/// Asks for more than the sockets between them hold.
fn never_reads(stream: &mut TcpStream) {
    let requests = "GET /status HTTP/1.1\r\n\r\n".repeat(40);
    stream.write_all(requests.as_bytes()).unwrap();
}

#[test]
fn clients_that_never_finish_shut_nobody_out() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        for buffer in ["tcp_rmem", "tcp_wmem"] {
            node.sysctl(&format!("ipv4/{buffer}"), "4096 4096 4096");
        }
        let agent = join();
        let descriptors_within = |most| {
            let open = agent.descriptors();
            ensure!(open <= most, "{open} descriptors are open");
            Ok(())
        };
        settles(|| is_well(&agent));
        let idle = agent.descriptors();
        for behave in [
            silent,
            stalls_in_its_head,
            stalls_in_its_body,
            idles_after_an_answer,
            never_reads,
        ] {
            let connect = |_| {
                let mut stream = TcpStream::connect(agent::LISTEN).unwrap();
                behave(&mut stream);
                stream
            };
            let _clients: Vec<_> = (0..CLIENTS).map(connect).collect();
            agent.answers("/healthz", 200).unwrap();
            eventually(|| descriptors_within(idle + MOST_NEW_DESCRIPTORS));
        }
        eventually(|| descriptors_within(idle));
    });
}

#[test]
fn an_endless_head_is_cut_off() {
    isolated(|| {
        let _node = node_with(Kind::Flannel);
        let agent = join();
        let mut stream = TcpStream::connect(agent::LISTEN).unwrap();
        stream.write_all(b"GET /status HTTP/1.1\r\nName: ").unwrap();
        let refusal = (0..10_000).find_map(|_| stream.write_all(&[b'a'; 4096]).err());
        let kind = refusal.expect("it took 40 MB").kind();
        assert!(matches!(
            kind,
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
        ));
        agent.answers("/healthz", 200).unwrap();
    });
}
