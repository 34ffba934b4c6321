//! Blocking netlink: every kernel call that berth makes is written here, once.

mod address;
pub mod conntrack;
mod inventory;
mod link;
mod neighbour;
mod netfilter;
pub mod nft;
mod openvswitch;
mod policy;
mod route;
mod socket;
mod vxlan;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use netlink_packet_core::{DefaultNla, Emitable, NetlinkSerializable};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
pub use nix::errno::Errno;
use serde::{Deserialize, Serialize};

pub use self::address::Address;
pub use self::inventory::Inventory;
pub use self::link::{Link, Peer};
pub use self::neighbour::{Mac, Neighbour, NeighbourTable};
pub use self::netfilter::NetfilterSocket;
pub use self::policy::{PolicyRule, Selector};
pub use self::route::{Lookup, MAIN_TABLE, Route, RouteFilter, RouteKind};
pub(crate) use self::socket::messages;
pub use self::socket::{Error, Result};
use self::socket::{Request, Socket};
pub use self::vxlan::Vxlan;

/// An IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::V4
        } else {
            Self::V6
        }
    }

    pub fn unspecified(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::UNSPECIFIED.into(),
            Self::V6 => Ipv6Addr::UNSPECIFIED.into(),
        }
    }

    /// The length of an address in bytes.
    pub fn width(self) -> usize {
        match self {
            Self::V4 => 4,
            Self::V6 => 16,
        }
    }
}

impl From<Family> for AddressFamily {
    fn from(family: Family) -> Self {
        match family {
            Family::V4 => Self::Inet,
            Family::V6 => Self::Inet6,
        }
    }
}

/// Links, addresses and routes of the namespace in which it was opened.
pub struct RouteSocket(Socket);

impl RouteSocket {
    pub fn open() -> Result<Self> {
        Socket::open(netlink_sys::protocols::NETLINK_ROUTE).map(Self)
    }

    /// Makes one change; `what` completes "cannot ..." in an error.
    pub fn change(&mut self, what: &str, message: RouteNetlinkMessage, flags: u16) -> Result<()> {
        self.0.order(what, &request(&message, flags))
    }

    /// Sends a get or, with `NLM_F_DUMP`, a dump, and keeps what `parse` makes of each payload.
    pub fn query<T>(
        &mut self,
        what: &str,
        message: RouteNetlinkMessage,
        flags: u16,
        parse: impl FnMut(&[u8]) -> std::result::Result<Option<T>, netlink_packet_core::DecodeError>,
    ) -> Result<Vec<T>> {
        self.0.call(what, &request(&message, flags), parse)
    }
}

/// Both of berth's sockets. The second opens on first use, as most pods have no hostPort.
pub struct Kernel {
    pub routes: RouteSocket,
    netfilter: Option<NetfilterSocket>,
}

impl Kernel {
    pub fn open() -> Result<Self> {
        Ok(Self {
            routes: RouteSocket::open()?,
            netfilter: None,
        })
    }

    pub fn netfilter(&mut self) -> Result<&mut NetfilterSocket> {
        let socket = self
            .netfilter
            .take()
            .map_or_else(NetfilterSocket::open, Ok)?;
        Ok(self.netfilter.insert(socket))
    }
}

fn request(message: &impl NetlinkSerializable, flags: u16) -> Request {
    let mut payload = vec![0; message.buffer_len()];
    message.serialize(&mut payload);
    let kind = message.message_type();
    Request {
        kind,
        flags,
        payload,
    }
}

/// A fixed header followed by flat attributes.
fn encode(header: &[u8], fields: &[(u16, &[u8])]) -> Vec<u8> {
    let field = |(kind, value): &(u16, &[u8])| DefaultNla::new(*kind, value.to_vec());
    let fields: Vec<_> = fields.iter().map(field).collect();
    [header, &emit(&fields)].concat()
}

fn emit(attributes: &[DefaultNla]) -> Vec<u8> {
    let mut bytes = vec![0; attributes.buffer_len()];
    attributes.emit(&mut bytes);
    bytes
}

/// The attributes in `bytes`, as far as they are well formed.
pub fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    netlink_packet_core::NlasIterator::new(bytes).map_while(|attribute| {
        let attribute = attribute.ok()?;
        let (kind, end) = (attribute.kind(), usize::from(attribute.length()));
        let value = (attribute.into_inner()).get(netlink_packet_core::NLA_HEADER_SIZE..end)?;
        Some((kind, value))
    })
}

/// The value of the first attribute of this kind.
pub fn attribute(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find_map(|(kind, value)| (kind == wanted).then_some(value))
}

/// A C string. Link names need not be UTF-8.
pub fn text(bytes: &[u8]) -> String {
    let name = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(name).into_owned()
}

/// An address as packets carry it.
pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// The address in 4 or 16 bytes.
pub fn from_octets(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}
