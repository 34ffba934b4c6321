//! The sockets that listen in the calling thread's network namespace.

use std::net::SocketAddr;
use std::{fs, io};

use berth_dataplane::netlink::from_octets;

/// `TCP_LISTEN`, and `TCP_CLOSE` for a UDP socket that is bound and not connected.
const WAITING: [(&str, &str); 2] = [("tcp", "0A"), ("udp", "07")];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listener {
    pub protocol: &'static str,
    pub address: SocketAddr,
    pub inode: u64,
}

pub fn listeners() -> io::Result<Vec<Listener>> {
    let mut found = Vec::new();
    for (protocol, state) in WAITING {
        for family in ["", "6"] {
            match fs::read_to_string(format!("/proc/thread-self/net/{protocol}{family}")) {
                Ok(table) => found.extend(
                    table
                        .lines()
                        .filter_map(|line| parse(protocol, state, line)),
                ),
                Err(error) if error.kind() == io::ErrorKind::NotFound && family == "6" => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(found)
}

/// One line of a table in `/proc/net`, if its socket is in the state `wanted`.
pub fn parse(protocol: &'static str, wanted: &str, line: &str) -> Option<Listener> {
    let mut fields = line.split_whitespace();
    let (address, port) = fields.nth(1)?.split_once(':')?;
    fields.nth(1).filter(|state| *state == wanted)?;
    // The address is printed as 32-bit words in the machine's byte order.
    let mut bytes = Vec::new();
    for start in (0..address.len()).step_by(8) {
        bytes.extend(
            u32::from_str_radix(address.get(start..start + 8)?, 16)
                .ok()?
                .to_ne_bytes(),
        );
    }
    let ip = from_octets(&bytes)?.to_canonical();
    let address = SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?);
    Some(Listener {
        protocol,
        address,
        inode: fields.nth(5)?.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn reads_listening_sockets_only() {
        let line =
            "0: 0100007F:1388 00000000:0000 0A 00000000:00000000 00:00000000 00000000 0 0 4242 1";
        let listener = Listener {
            protocol: "tcp",
            address: "127.0.0.1:5000".parse().unwrap(),
            inode: 4242,
        };
        assert_eq!(parse("tcp", "0A", line), Some(listener));
        assert_eq!(parse("tcp", "0A", &line.replace(" 0A ", " 01 ")), None);
    }
}
