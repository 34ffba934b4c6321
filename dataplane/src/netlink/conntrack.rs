//! Tracked UDP flows.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use netlink_packet_core::{DefaultNla, NLA_F_NESTED, NLM_F_DUMP};
use netlink_packet_netfilter::NetfilterProtoFamily;
use netlink_packet_netfilter::conntrack::ConntrackMessage;

use super::netfilter::{self, nested, read_number};
use super::socket::Request;
use super::{Errno, Family, NetfilterSocket, Result, attribute, attributes, from_octets};

// From linux/netfilter/nfnetlink_conntrack.h. The crate has no typed form of a filter.
const GET: u8 = 1;
const DELETE: u8 = 2;
const GET_STATS: u8 = 5;
const STATS_ENTRIES: u16 = 1;
const TUPLE_ORIG: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTO: u16 = 2;
const V4_SRC: u16 = 1;
const V4_DST: u16 = 2;
const V6_SRC: u16 = 3;
const V6_DST: u16 = 4;
const PROTO_NUM: u16 = 1;
const SRC_PORT: u16 = 2;
const DST_PORT: u16 = 3;
const FILTER_ORIG: u16 = 1;
const FILTER_REPLY: u16 = 2;
// From net/netfilter/nf_internals.h.
const MATCH_SRC: u32 = 1 << 0;
const MATCH_DST: u32 = 1 << 1;
const MATCH_PROTO: u32 = 1 << 3;
const MATCH_DST_PORT: u32 = 1 << 5;

const UDP: u8 = nix::libc::IPPROTO_UDP as u8;

pub struct Flow {
    /// Where the caller sent it.
    pub called: SocketAddr,
    /// Where it goes after translation.
    pub answering: SocketAddr,
    identity: Vec<DefaultNla>,
}

/// The address by which the kernel picks the flows to a port. Many kernels invert this test for
/// IPv6, and so would delete every flow but the ones meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Called(Ipv4Addr),
    Answering(Ipv4Addr),
}

impl NetfilterSocket {
    /// The number of flows of any protocol in this namespace.
    pub fn flow_count(&mut self) -> Result<u32> {
        let request = request(NetfilterProtoFamily::Unspec, GET_STATS, Vec::new(), 0);
        let counts = self.ask("count tracked flows", &request, |stats| {
            read_number(stats, STATS_ENTRIES)
        })?;
        Ok(counts.into_iter().sum())
    }

    /// The UDP flows that `wanted` keeps. Giving their `port` spares the kernel sending the rest.
    pub fn udp_flows(
        &mut self,
        family: Family,
        port: Option<u16>,
        wanted: impl Fn(&Flow) -> bool,
    ) -> Result<Vec<Flow>> {
        let request = request(family.into(), GET, filter(port, None), NLM_F_DUMP);
        self.ask("list tracked flows", &request, |flow| {
            Flow::parse(flow).filter(&wanted)
        })
    }

    pub fn delete_flow(&mut self, flow: Flow) -> Result<()> {
        let request = request(
            Family::of(flow.called.ip()).into(),
            DELETE,
            flow.identity,
            0,
        );
        match self.ask("delete a tracked flow", &request, |_| Some(())) {
            Ok(_) => Ok(()),
            Err(error) => error.or(&[Errno::ENOENT], ()),
        }
    }

    /// Deletes in one walk of the table. False if this kernel is too old to.
    pub fn delete_udp_flows(&mut self, port: u16, end: End) -> Result<bool> {
        // A kernel that knows no filter refuses the partial tuple; it never deletes more.
        let request = request(
            NetfilterProtoFamily::IPv4,
            DELETE,
            filter(Some(port), Some(end)),
            0,
        );
        match self.ask("delete tracked flows", &request, |_| Some(())) {
            Ok(_) => Ok(true),
            Err(error) => error.or(&[Errno::EINVAL, Errno::EOPNOTSUPP], false),
        }
    }
}

impl Flow {
    pub fn parse(flow: &[u8]) -> Option<Self> {
        let identity = attributes(flow).filter_map(|(kind, value)| match kind {
            TUPLE_ORIG => Some(DefaultNla::new(kind | NLA_F_NESTED, value.into())),
            ID | ZONE => Some(DefaultNla::new(kind, value.into())),
            _ => None,
        });
        Some(Self {
            called: udp_end(attribute(flow, TUPLE_ORIG)?, [V4_DST, V6_DST], DST_PORT)?,
            answering: udp_end(attribute(flow, TUPLE_REPLY)?, [V4_SRC, V6_SRC], SRC_PORT)?,
            identity: identity.collect(),
        })
    }
}

fn udp_end(tuple: &[u8], address_kinds: [u16; 2], port_kind: u16) -> Option<SocketAddr> {
    let (addresses, ports) = (attribute(tuple, TUPLE_IP)?, attribute(tuple, TUPLE_PROTO)?);
    let address = address_kinds
        .iter()
        .find_map(|kind| attribute(addresses, *kind))?;
    let address: IpAddr = from_octets(address)?;
    let port = u16::from_be_bytes(attribute(ports, port_kind)?.try_into().ok()?);
    (attribute(ports, PROTO_NUM)? == [UDP]).then_some(SocketAddr::new(address, port))
}

fn filter(port: Option<u16>, end: Option<End>) -> Vec<DefaultNla> {
    let address = |kind, address: Ipv4Addr| {
        nested(TUPLE_IP, &[DefaultNla::new(kind, address.octets().into())])
    };
    let mut protocol = vec![DefaultNla::new(PROTO_NUM, vec![UDP])];
    let (mut original_flags, mut reply_flags) = (MATCH_PROTO, 0);
    if let Some(port) = port {
        protocol.push(DefaultNla::new(DST_PORT, port.to_be_bytes().into()));
        original_flags |= MATCH_DST_PORT;
    }
    let mut original = vec![nested(TUPLE_PROTO, &protocol)];
    let mut filter = Vec::new();
    match end {
        Some(End::Called(called)) => {
            original.push(address(V4_DST, called));
            original_flags |= MATCH_DST;
        }
        Some(End::Answering(answering)) => {
            filter.push(nested(TUPLE_REPLY, &[address(V4_SRC, answering)]));
            reply_flags |= MATCH_SRC;
        }
        None => {}
    }
    let flags = [(FILTER_ORIG, original_flags), (FILTER_REPLY, reply_flags)];
    let flags = flags.map(|(kind, flags)| DefaultNla::new(kind, flags.to_ne_bytes().into()));
    filter.extend([nested(TUPLE_ORIG, &original), nested(FILTER, &flags)]);
    filter
}

fn request(
    family: NetfilterProtoFamily,
    message_type: u8,
    attributes: Vec<DefaultNla>,
    flags: u16,
) -> Request {
    netfilter::request(
        family,
        ConntrackMessage::Other {
            message_type,
            attributes,
        },
        flags,
    )
}
