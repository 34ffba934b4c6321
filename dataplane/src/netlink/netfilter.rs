//! The socket that nftables and conntrack share.

use netlink_packet_core::{DefaultNla, NLA_F_NESTED};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};

use super::socket::{Request, Socket};
use super::{Family, Result};

/// The bytes between a netlink header and netfilter's attributes.
const HEADER_BYTES: usize = 4;

/// Closing one after any deletion waits for the kernel to free what was deleted, which takes
/// milliseconds. So open one per process, and drop it outside the node lock.
pub struct NetfilterSocket(pub(super) Socket);

impl NetfilterSocket {
    pub fn open() -> Result<Self> {
        Socket::open(netlink_sys::protocols::NETLINK_NETFILTER).map(Self)
    }

    /// Sends one request, and keeps what `read` makes of each reply's attributes.
    pub(super) fn ask<T>(
        &mut self,
        what: &str,
        request: &Request,
        mut read: impl FnMut(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>> {
        self.0
            .call(what, request, |payload| Ok(read(body(payload))))
    }
}

pub(super) fn body(payload: &[u8]) -> &[u8] {
    payload.get(HEADER_BYTES..).unwrap_or_default()
}

pub(super) fn request(
    family: NetfilterProtoFamily,
    message: impl Into<NetfilterMessageInner>,
    flags: u16,
) -> Request {
    let header = NetfilterHeader::new(family, 0, 0);
    super::request(&NetfilterMessage::new(header, message), flags)
}

pub(super) fn nested(kind: u16, attributes: &[DefaultNla]) -> DefaultNla {
    DefaultNla::new(kind | NLA_F_NESTED, super::emit(attributes))
}

pub(super) fn number(kind: u16, value: u32) -> DefaultNla {
    DefaultNla::new(kind, value.to_be_bytes().into())
}

pub(super) fn read_number(attributes: &[u8], kind: u16) -> Option<u32> {
    let bytes = super::attribute(attributes, kind)?;
    bytes.try_into().ok().map(u32::from_be_bytes)
}

impl From<Family> for NetfilterProtoFamily {
    fn from(family: Family) -> Self {
        match family {
            Family::V4 => Self::IPv4,
            Family::V6 => Self::IPv6,
        }
    }
}
