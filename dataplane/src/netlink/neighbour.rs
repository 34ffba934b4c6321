//! Neighbours, and a tunnel's forwarding entries.

use std::fmt;
use std::net::IpAddr;

use netlink_packet_core::{DecodeError, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourHeader, NeighbourMessage,
    NeighbourState,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use nix::libc::{NDA_DST, NDA_IFINDEX, NDA_LLADDR, NDA_PORT, NDA_VNI, NUD_PERMANENT};

use super::{Errno, Family, Result, RouteSocket, attribute, from_octets};

const HEADER_BYTES: usize = 12;

pub type Mac = [u8; 6];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Neighbour {
    pub table: NeighbourTable,
    pub link: u32,
    pub address: IpAddr,
    pub mac: Mac,
    /// A forwarding entry with a port, id or device of its own.
    pub overrides: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NeighbourTable {
    /// The MAC of a next hop's address.
    Resolution,
    /// The remote to which a tunnel sends a MAC's frames.
    Forwarding,
}

impl Neighbour {
    /// What an entry shares with the one that it would replace.
    pub fn key(&self) -> (Option<IpAddr>, Option<Mac>) {
        match self.table {
            NeighbourTable::Resolution => (Some(self.address), None),
            NeighbourTable::Forwarding => (None, Some(self.mac)),
        }
    }

    /// `None` for an entry that is not permanent.
    fn parse(payload: &[u8]) -> std::result::Result<Option<Self>, DecodeError> {
        let header = NeighbourHeader::parse(payload)?;
        let field = |kind| attribute(payload.get(HEADER_BYTES..)?, kind);
        let permanent = u16::from(header.state) & NUD_PERMANENT != 0;
        let address = field(NDA_DST).and_then(from_octets);
        let mac = field(NDA_LLADDR).and_then(|mac| mac.try_into().ok());
        let entry = address.zip(mac).map(|(address, mac)| Self {
            table: match header.family {
                AddressFamily::Bridge => NeighbourTable::Forwarding,
                _ => NeighbourTable::Resolution,
            },
            link: header.ifindex,
            address,
            mac,
            overrides: ([NDA_PORT, NDA_VNI, NDA_IFINDEX].into_iter())
                .any(|kind| field(kind).is_some()),
        });
        Ok(entry.filter(|_| permanent))
    }

    fn message(&self) -> NeighbourMessage {
        let mut message = NeighbourMessage::default();
        message.header.ifindex = self.link;
        message.header.state = NeighbourState::Permanent;
        message.header.family = Family::of(self.address).into();
        if self.table == NeighbourTable::Forwarding {
            message.header.family = AddressFamily::Bridge;
            message.header.flags = NeighbourFlags::Own;
        }
        message.attributes = vec![
            NeighbourAttribute::LinkLayerAddress(self.mac.into()),
            NeighbourAttribute::Destination(match self.address {
                IpAddr::V4(address) => NeighbourAddress::Inet(address),
                IpAddr::V6(address) => NeighbourAddress::Inet6(address),
            }),
        ];
        message
    }
}

impl fmt::Display for Neighbour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mac = self.mac.map(|byte| format!("{byte:02x}")).join(":");
        match self.table {
            NeighbourTable::Resolution => write!(f, "the neighbour {} at {mac}", self.address),
            NeighbourTable::Forwarding => write!(f, "the remote {} for {mac}", self.address),
        }
    }
}

impl RouteSocket {
    /// The permanent entries of one link, from both tables; none if it is gone.
    pub fn neighbours_of(&mut self, link: u32) -> Result<Vec<Neighbour>> {
        let mut resolution = NeighbourMessage::default();
        resolution.attributes = vec![NeighbourAttribute::IfIndex(link)];
        let mut forwarding = NeighbourMessage::default();
        forwarding.header.family = AddressFamily::Bridge;
        forwarding.header.ifindex = link;
        let mut entries = Vec::new();
        for message in [resolution, forwarding].map(Message::GetNeighbour) {
            let found = self.query("read neighbours", message, NLM_F_DUMP, Neighbour::parse);
            entries.extend(found.or_else(|error| error.or(&[Errno::ENODEV], Vec::new()))?);
        }
        Ok(entries)
    }

    /// Adds a permanent entry, in place of one with the same key.
    pub fn replace_neighbour(&mut self, entry: &Neighbour) -> Result<()> {
        let message = Message::NewNeighbour(entry.message());
        self.change(
            &format!("add {entry}"),
            message,
            NLM_F_CREATE | NLM_F_REPLACE,
        )
    }

    /// Succeeds if the entry is gone already.
    pub fn delete_neighbour(&mut self, entry: &Neighbour) -> Result<()> {
        let mut message = entry.message();
        if entry.table == NeighbourTable::Forwarding {
            // By its MAC alone, whatever it overrides.
            message.attributes.truncate(1);
        }
        (self.change(
            &format!("delete {entry}"),
            Message::DelNeighbour(message),
            0,
        ))
        .or_else(|error| error.or(&[Errno::ENOENT, Errno::ENODEV], ()))
    }
}
