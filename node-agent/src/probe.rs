//! One ICMP echo or TCP connection from a chosen source. Nothing here blocks.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use berth_dataplane::gate::since_boot;
use nix::libc::EINPROGRESS;
use nix::poll::{PollFd, PollFlags};
use socket2::{Domain, Protocol, Socket, Type};

use crate::config::Probe;

const ICMP_HEADER_BYTES: usize = 8;
/// Reads per look, so that a flood from the target cannot keep the loop here.
const MAX_READS: usize = 64;

/// A probe that has been sent.
pub struct Attempt {
    socket: Socket,
    echo: Option<Echo>,
}

struct Echo {
    reply_type: u8,
    /// Tells this echo's reply from any other that a raw socket also receives.
    token: [u8; 16],
    has_ip_header: bool,
}

impl Attempt {
    pub fn start(probe: Probe, source: IpAddr, destination: IpAddr) -> io::Result<Self> {
        let domain = Domain::for_address(SocketAddr::new(destination, 0));
        let (socket, port) = match probe {
            Probe::Tcp(port) => (Socket::new(domain, Type::STREAM, None)?, port),
            Probe::Icmp => (icmp_socket(domain)?, 0),
        };
        socket.set_nonblocking(true)?;
        socket.bind(&SocketAddr::new(source, 0).into())?;
        match socket.connect(&SocketAddr::new(destination, port).into()) {
            Err(error) if error.raw_os_error() != Some(EINPROGRESS) => return Err(error),
            _ => {}
        }
        let echo = (probe == Probe::Icmp)
            .then(|| Echo::send(&socket, domain))
            .transpose()?;
        Ok(Self { socket, echo })
    }

    /// Ready when [`Self::is_answered`] may have changed.
    pub fn descriptor(&self) -> PollFd<'_> {
        let wanted = match self.echo {
            Some(_) => PollFlags::POLLIN,
            None => PollFlags::POLLOUT,
        };
        PollFd::new(self.socket.as_fd(), wanted)
    }

    /// An error means that no answer will come. A refused connection is an answer.
    pub fn is_answered(&self) -> io::Result<bool> {
        match (&self.echo, self.socket.take_error()?) {
            (None, Some(error)) if is_refusal(&error) => Ok(true),
            (_, Some(error)) => Err(error),
            (None, None) => Ok(self.socket.peer_addr().is_ok()),
            (Some(echo), None) => echo.receive(&self.socket),
        }
    }
}

/// The target turned the connection away, at the handshake or just after it.
fn is_refusal(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
    )
}

/// A ping socket where `net.ipv4.ping_group_range` allows one, else a raw socket.
fn icmp_socket(domain: Domain) -> io::Result<Socket> {
    let protocol = if domain == Domain::IPV4 {
        Protocol::ICMPV4
    } else {
        Protocol::ICMPV6
    };
    Socket::new(domain, Type::DGRAM, Some(protocol))
        .or_else(|_| Socket::new(domain, Type::RAW, Some(protocol)))
        .map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => io::Error::other("ICMP needs the NET_RAW capability"),
            _ => error,
        })
}

impl Echo {
    fn send(socket: &Socket, domain: Domain) -> io::Result<Self> {
        let is_v4 = domain == Domain::IPV4;
        let (request_type, reply_type) = if is_v4 { (8, 0) } else { (128, 129) };
        let token = since_boot().as_nanos().to_le_bytes();
        // The token's low bytes serve as the id, so each echo is a flow of its own to conntrack.
        let header = [request_type, 0, 0, 0, token[0], token[1], 0, 1];
        let mut packet = [&header[..], &token].concat();
        // Only a raw IPv4 socket needs this; for the others the kernel overwrites it.
        let sum = checksum(&packet);
        packet[2..4].copy_from_slice(&sum.to_be_bytes());
        socket.send(&packet)?;
        Ok(Self {
            reply_type,
            token,
            has_ip_header: is_v4 && socket.r#type()? == Type::RAW,
        })
    }

    fn receive(&self, mut socket: &Socket) -> io::Result<bool> {
        let mut buffer = [0; 128];
        for _ in 0..MAX_READS {
            match socket.read(&mut buffer) {
                Ok(length) if self.is_reply(&buffer[..length]) => return Ok(true),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }

    fn is_reply(&self, packet: &[u8]) -> bool {
        let ip_header = packet.first().filter(|_| self.has_ip_header);
        let start = ip_header.map_or(0, |first| usize::from(first & 0x0f) * 4);
        packet.get(start) == Some(&self.reply_type)
            && packet.get(start + ICMP_HEADER_BYTES..) == Some(&self.token)
    }
}

/// RFC 1071, of an even number of bytes.
fn checksum(bytes: &[u8]) -> u16 {
    let words = bytes
        .as_chunks()
        .0
        .iter()
        .map(|&pair| u16::from_be_bytes(pair));
    !words.fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}
