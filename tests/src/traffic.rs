//! Real packets: servers that say who they are and whom they see, and clients that ask them.

use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use socket2::{Domain, Protocol, Socket, Type};

use crate::host::Host;
use crate::poll::eventually;

/// For an answer that should come.
const ANSWER: Duration = Duration::from_secs(10);
/// For one that should not, and for each of a series of tries.
const SILENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Proto {
    Tcp,
    Udp,
    Sctp,
}

impl Proto {
    pub const BOTH: [Proto; 2] = [Proto::Tcp, Proto::Udp];

    pub fn name(self) -> &'static str {
        match self {
            Proto::Tcp => "tcp",
            Proto::Udp => "udp",
            Proto::Sctp => "sctp",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The name of the host that answered.
    pub who: String,
    /// The caller's address, as that host saw it.
    pub source: String,
}

pub(crate) struct Listener {
    socket: Arc<Socket>,
    thread: JoinHandle<()>,
}

fn endpoint(address: &str, port: u16) -> SocketAddr {
    SocketAddr::new(address.parse().expect("an IP address"), port)
}

impl Host {
    fn socket(&self, proto: Proto, address: SocketAddr) -> Socket {
        let (kind, protocol) = match proto {
            Proto::Tcp => (Type::STREAM, Protocol::TCP),
            Proto::Udp => (Type::DGRAM, Protocol::UDP),
            Proto::Sctp => (Type::STREAM, Protocol::SCTP),
        };
        let socket = self.enter(|| Socket::new(Domain::for_address(address), kind, Some(protocol)));
        let socket = socket.unwrap_or_else(|error| panic!("making a {proto:?} socket: {error}"));
        if address.is_ipv6() {
            socket.set_only_v6(true).expect("setting IPV6_V6ONLY");
            // Even without duplicate detection, a new address is tentative for a moment.
            socket.set_freebind_v6(true).expect("setting IPV6_FREEBIND");
        }
        socket
    }

    /// Answers over TCP and UDP.
    pub fn serve(&self, address: &str, port: u16) {
        for proto in Proto::BOTH {
            self.serve_over(proto, address, port);
        }
    }

    pub fn serve_over(&self, proto: Proto, address: &str, port: u16) {
        let name = self.name.clone();
        self.listen(proto, address, port, move |socket| match proto {
            Proto::Udp => answer_datagram(&name, socket),
            Proto::Tcp | Proto::Sctp => {
                let (stream, caller) = socket.accept()?;
                let reply = reply(&name, caller.as_socket().expect("an IP caller"));
                thread::spawn(move || answer_stream(&stream, &reply));
                Ok(())
            }
        });
    }

    /// Answers every HTTP request with 200, as a daemon's health endpoint does.
    pub fn serve_health(&self, address: &str, port: u16) {
        self.serve_readiness(address, port, || true);
    }

    /// The same, but with 503 while the daemon is not ready.
    pub fn serve_readiness(
        &self,
        address: &str,
        port: u16,
        is_ready: impl Fn() -> bool + Send + 'static,
    ) {
        self.listen(Proto::Tcp, address, port, move |socket| {
            let (stream, _) = socket.accept()?;
            let status = if is_ready() {
                "200 OK"
            } else {
                "503 Service Unavailable"
            };
            let response =
                format!("HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
            thread::spawn(move || {
                stream.send(response.as_bytes())?;
                stream.shutdown(Shutdown::Write)?;
                // Closing with the request unread would reset the connection.
                io::copy(&mut &stream, &mut io::sink())
            });
            Ok(())
        });
    }

    fn listen(
        &self,
        proto: Proto,
        address: &str,
        port: u16,
        answer: impl Fn(&Socket) -> io::Result<()> + Send + 'static,
    ) {
        let address = endpoint(address, port);
        let socket = Arc::new(self.socket(proto, address));
        socket
            .set_reuse_address(true)
            .expect("setting SO_REUSEADDR");
        let bound = socket.bind(&address.into());
        bound.unwrap_or_else(|error| panic!("binding {address} on {}: {error}", self.name));
        if proto != Proto::Udp {
            socket.listen(128).expect("listening");
        }
        let shared = Arc::clone(&socket);
        let thread = thread::spawn(move || while answer(&shared).is_ok() {});
        let mut listeners = self.listeners.lock().expect("the list of listeners");
        listeners.push(Listener { socket, thread });
    }

    /// Closes every listener. Connections that are open stay so.
    pub fn stop_serving(&self) {
        let mut listeners = self.listeners.lock().expect("the list of listeners");
        for Listener { socket, thread } in listeners.drain(..) {
            // For UDP this reports ENOTCONN, and still wakes the reader.
            let _ = socket.shutdown(Shutdown::Both);
            thread.join().expect("a listener's thread");
        }
    }

    /// Opens a connection, or a UDP flow that keeps its source port and so its conntrack entry.
    #[track_caller]
    pub fn connect(&self, proto: Proto, address: &str, port: u16) -> Connection {
        let opened = self.try_connect(proto, endpoint(address, port), ANSWER);
        opened.expect("connecting")
    }

    fn try_connect(&self, proto: Proto, to: SocketAddr, wait: Duration) -> io::Result<Connection> {
        let socket = self.socket(proto, to);
        socket.connect_timeout(&to.into(), wait)?;
        Ok(Connection { socket, proto })
    }

    /// Asks once over a new flow. Silence is [`ErrorKind::TimedOut`].
    pub fn ask(&self, proto: Proto, address: &str, port: u16) -> io::Result<Answer> {
        self.ask_within(SILENCE, proto, address, port)
    }

    pub fn ask_within(
        &self,
        wait: Duration,
        proto: Proto,
        address: &str,
        port: u16,
    ) -> io::Result<Answer> {
        self.try_connect(proto, endpoint(address, port), wait)?
            .ask_within(wait)
    }

    /// One short try, for `eventually`: does `owner` answer? Returns the source that it saw.
    pub fn reaches(&self, owner: &Host, proto: Proto, address: &str, port: u16) -> Result<String> {
        answered_by(owner, self.ask(proto, address, port))
            .with_context(|| self.describe(proto, address, port))
    }

    /// Requires that `owner` answers a new flow, and returns the source that it saw.
    #[track_caller]
    pub fn expect_over(&self, owner: &Host, proto: Proto, address: &str, port: u16) -> String {
        match answered_by(owner, self.ask_within(ANSWER, proto, address, port)) {
            Ok(source) => source,
            Err(error) => panic!("{}: {error:#}", self.describe(proto, address, port)),
        }
    }

    /// [`Host::expect_over`] TCP.
    #[track_caller]
    pub fn expect(&self, owner: &Host, address: &str, port: u16) -> String {
        self.expect_over(owner, Proto::Tcp, address, port)
    }

    /// [`Host::expect_over`] TCP and UDP, with one source for both.
    #[track_caller]
    pub fn expect_both(&self, owner: &Host, address: &str, port: u16) -> String {
        let source = self.expect(owner, address, port);
        assert_eq!(self.expect_over(owner, Proto::Udp, address, port), source);
        source
    }

    #[track_caller]
    pub fn expect_nobody(&self, proto: Proto, address: &str, port: u16) {
        if let Ok(Answer { who, .. }) = self.ask(proto, address, port) {
            panic!("{}: {who} answered", self.describe(proto, address, port));
        }
    }

    fn describe(&self, proto: Proto, address: &str, port: u16) -> String {
        let to = endpoint(address, port);
        format!("{} from {} to {to}", proto.name(), self.name)
    }
}

fn answered_by(owner: &Host, answer: io::Result<Answer>) -> Result<String> {
    let Answer { who, source } = answer.with_context(|| format!("wanted {}", owner.name))?;
    ensure!(who == owner.name, "wanted {}, got {who}", owner.name);
    Ok(source)
}

fn reply(name: &str, caller: SocketAddr) -> String {
    format!("{} {name}", caller.ip())
}

fn answer_datagram(name: &str, socket: &Socket) -> io::Result<()> {
    let caller = socket.peek_sender()?.as_socket();
    let caller = caller.ok_or(ErrorKind::NotConnected)?;
    let socket = UdpSocket::from(socket.try_clone()?);
    socket.recv(&mut [0; 16])?;
    // A reply that has no route is the caller's problem.
    let _ = socket.send_to(reply(name, caller).as_bytes(), caller);
    Ok(())
}

fn answer_stream(mut stream: &Socket, reply: &str) -> io::Result<()> {
    while stream.read(&mut [0; 1024])? > 0 {
        stream.send(reply.as_bytes())?;
    }
    Ok(())
}

/// A long-lived connection or UDP flow.
pub struct Connection {
    socket: Socket,
    proto: Proto,
}

impl Connection {
    /// The caller's own port, by which conntrack lists the flow.
    pub fn source_port(&self) -> u16 {
        let local = self
            .socket
            .local_addr()
            .ok()
            .and_then(|own| own.as_socket());
        local.expect("a connected socket's address").port()
    }

    /// Asks again over the same flow, waiting as long as an answer may take.
    pub fn ask(&self) -> io::Result<Answer> {
        self.ask_within(ANSWER)
    }

    pub fn ask_within(&self, wait: Duration) -> io::Result<Answer> {
        let deadline = Instant::now() + wait;
        let mut buffer = [0; 256];
        // Answers to earlier tries, and the errors that those drew, are not answers to this one.
        self.socket.set_nonblocking(true)?;
        while (&self.socket).read(&mut buffer).is_ok_and(|size| size > 0) {}
        self.socket.set_nonblocking(false)?;
        let resend = self.proto == Proto::Udp;
        let each = if resend { wait.min(SILENCE) } else { wait };
        self.socket.set_read_timeout(Some(each))?;
        let size = loop {
            self.socket.send(b"?")?;
            match (&self.socket).read(&mut buffer) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if resend && Instant::now() < deadline => {}
                Err(_) => return Err(ErrorKind::TimedOut.into()),
                Ok(size) => break size,
            }
        };
        let text = String::from_utf8_lossy(&buffer[..size]);
        let (source, who) = text.split_once(' ').ok_or(ErrorKind::UnexpectedEof)?;
        Ok(Answer {
            who: who.to_owned(),
            source: source.to_owned(),
        })
    }

    /// Sends one packet, and does not wait for what becomes of it.
    pub fn send(&self) {
        let _ = self.socket.send(b"?");
    }

    /// Sends one packet, so that conntrack knows the flow; nobody need answer.
    pub fn poke(&self) {
        let _ = self.ask_within(Duration::from_millis(50));
    }

    /// Requires that `owner` answers on this flow.
    #[track_caller]
    pub fn expect(&self, owner: &Host) {
        if self.proto == Proto::Udp {
            eventually(|| answered_by(owner, self.ask_within(SILENCE)));
        } else {
            answered_by(owner, self.ask()).expect("on an open connection");
        }
    }
}
