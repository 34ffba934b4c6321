//! Questions to Calico's BIRD, over its control socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

use super::calico::PATIENCE;

const CONTROL: &str = "/run/calico/bird.ctl";
const LONGEST_REPLY: u64 = 4096;
const COUNT_IPIP_ROUTES: &str = "show route export kernel1 \
    where source = RTS_BGP && defined(krt_tunnel) && krt_tunnel = \"tunl0\" count\n";

/// False also for an agent in a pod, which does not mount the socket.
pub fn is_in_sight() -> bool {
    Path::new(CONTROL).exists()
}

/// BIRD makes its socket before it reads its configuration, and leaves it when it ends for want of
/// one. Once it runs, it keeps its routes from the kernel until it has heard from its peers.
pub fn is_starting() -> bool {
    match ask("show status\n") {
        Ok(reply) => reply
            .iter()
            .any(|line| line.contains("recovery in progress")),
        Err(error) => is_mute(&error),
    }
}

fn is_mute(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::ConnectionRefused
            | ErrorKind::ConnectionReset
            | ErrorKind::BrokenPipe
            | ErrorKind::UnexpectedEof
            | ErrorKind::WouldBlock
    )
}

/// Whether it says that it means to route to a peer over `tunl0`; `None` if it has a socket and
/// does not answer.
pub fn wants_ipip() -> Option<bool> {
    match ask(COUNT_IPIP_ROUTES) {
        Ok(reply) => Some(counts_some(&reply)),
        Err(error) => (!is_mute(&error)).then_some(false),
    }
}

/// A count reads `0014 2 of 6 routes for 6 networks`.
fn counts_some(reply: &[String]) -> bool {
    let count = || {
        reply
            .last()?
            .strip_prefix("0014 ")?
            .split(' ')
            .next()?
            .parse::<u64>()
            .ok()
    };
    count().is_some_and(|count| count > 0)
}

fn ask(question: &str) -> io::Result<Vec<String>> {
    // Without blocking, since the queue of a BIRD that is stuck fills up.
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    connect(socket.as_raw_fd(), &UnixAddr::new(CONTROL)?)?;
    let mut stream = UnixStream::from(socket);
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(question.as_bytes())?;
    read_reply(stream)
}

/// The lines after the greeting. The last one begins with a code and a space.
fn read_reply(stream: impl Read) -> io::Result<Vec<String>> {
    let mut reply = Vec::new();
    let mut lines = BufReader::new(stream.take(LONGEST_REPLY)).lines();
    lines.next().transpose()?;
    for line in lines {
        let line = line?;
        let is_last = matches!(line.as_bytes(), [b'0'..=b'9', _, _, _, b' ', ..]);
        reply.push(line);
        if is_last {
            return Ok(reply);
        }
    }
    Err(ErrorKind::UnexpectedEof.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_count_above_zero_asks_for_the_tunnel() {
        for (text, wanted) in [
            ("0014 1 of 6 routes for 6 networks\nunread", true),
            ("0014 0 of 6 routes for 6 networks\n", false),
            ("9001 kernel1 is not a protocol\n", false),
            ("0014 \n", false),
        ] {
            let stream = format!("0001 BIRD v0.3.3+birdv1.6.8 ready.\n{text}");
            let reply = read_reply(stream.as_bytes()).unwrap();
            assert_eq!(counts_some(&reply), wanted, "{text}");
        }
    }

    #[test]
    fn a_reply_that_is_cut_short_is_no_answer() {
        for text in ["", "0001 ready.\n", "0001 ready.\n1000-BIRD 1.6.8\n"] {
            assert!(is_mute(&read_reply(text.as_bytes()).unwrap_err()), "{text}");
        }
    }
}
