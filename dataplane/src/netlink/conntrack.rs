//! Tracked UDP flows.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use netlink_packet_core::{DefaultNla, NLA_F_NESTED, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};
use netlink_packet_netfilter::NetfilterProtoFamily;
use netlink_packet_netfilter::conntrack::ConntrackMessage;

use super::netfilter::{self, nested, number, read_number};
use super::socket::Request;
use super::{Errno, Family, NetfilterSocket, Result, attribute, attributes, from_octets, octets};

// From linux/netfilter/nfnetlink_conntrack.h. The crate has no typed form of a filter.
const NEW: u8 = 0;
const GET: u8 = 1;
const DELETE: u8 = 2;
const GET_STATS: u8 = 5;
const STATS_ENTRIES: u16 = 1;
const TUPLE_ORIG: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const TIMEOUT: u16 = 7;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTO: u16 = 2;
/// For IPv4, and for IPv6.
const SOURCE: [u16; 2] = [1, 3];
const DESTINATION: [u16; 2] = [2, 4];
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

/// The address by which the kernel picks the flows to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Called(IpAddr),
    Answering(IpAddr),
}

/// Which UDP flows the kernel is to send; the default is all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Filter {
    pub port: Option<u16>,
    pub end: Option<End>,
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

    /// The UDP flows that `wanted` keeps. For IPv6, filter by port alone.
    pub fn udp_flows(
        &mut self,
        family: Family,
        Filter { port, end }: Filter,
        wanted: impl Fn(&Flow) -> bool,
    ) -> Result<Vec<Flow>> {
        let request = request(family.into(), GET, filter(port, end), NLM_F_DUMP);
        self.ask("list tracked flows", &request, |flow| {
            let found = Flow::parse(flow).filter(&wanted)?;
            Some(Flow {
                identity: identity(flow),
                ..found
            })
        })
    }

    pub fn delete_flow(&mut self, flow: Flow) -> Result<()> {
        let request = request(
            Family::of(flow.called.ip()).into(),
            DELETE,
            flow.identity,
            0,
        );
        (self.0.order("delete a tracked flow", &request))
            .or_else(|error| error.or(&[Errno::ENOENT], ()))
    }

    /// Deletes in one walk of the table. False if this kernel is too old to.
    ///
    /// For IPv6, ask [`Self::filters_ipv6`] first.
    pub fn delete_udp_flows(&mut self, port: u16, end: End) -> Result<bool> {
        let (End::Called(address) | End::Answering(address)) = end;
        // A kernel that knows no filter refuses the partial tuple; it never deletes more.
        let filter = filter(Some(port), Some(end));
        let request = request(Family::of(address).into(), DELETE, filter, 0);
        match self.0.order("delete tracked flows", &request) {
            Ok(()) => Ok(true),
            Err(error) => error.or(&[Errno::EINVAL, Errno::EOPNOTSUPP], false),
        }
    }

    /// Whether a filter on an IPv6 address picks the flows that have it. Many kernels pick all the
    /// others, and vendors' version numbers do not tell which.
    ///
    /// A decoy flow, to port 0 of a discard-only address, must outlive a delete that is aimed beside
    /// it. Whatever else may take the decoy makes the answer no.
    pub fn filters_ipv6(&mut self) -> bool {
        let discard = |host| IpAddr::from(Ipv6Addr::from_bits(0x100 << 112 | host));
        // The clock keeps apart the decoys of calls that overlap.
        let caller = SocketAddr::new(discard(crate::gate::since_boot().as_nanos()), 0);
        let called = SocketAddr::new(discard(1), 0);
        let original = tuple(TUPLE_ORIG, caller, called);
        let decoy = vec![
            original.clone(),
            tuple(TUPLE_REPLY, called, caller),
            number(TIMEOUT, 1),
        ];
        let is_done = |socket: &mut Self, kind, attributes, flags| {
            let request = request(NetfilterProtoFamily::IPv6, kind, attributes, flags);
            socket.0.order("try conntrack's filter", &request).is_ok()
        };
        if !is_done(self, NEW, decoy, NLM_F_CREATE | NLM_F_EXCL) {
            return false;
        }
        let filtered = self.delete_udp_flows(0, End::Called(discard(0)));
        is_done(self, DELETE, vec![original], 0) && matches!(filtered, Ok(true))
    }
}

impl Flow {
    pub fn parse(flow: &[u8]) -> Option<Self> {
        Some(Self {
            called: udp_end(attribute(flow, TUPLE_ORIG)?, DESTINATION, DST_PORT)?,
            answering: udp_end(attribute(flow, TUPLE_REPLY)?, SOURCE, SRC_PORT)?,
            identity: Vec::new(),
        })
    }
}

/// What names a flow in a delete.
fn identity(flow: &[u8]) -> Vec<DefaultNla> {
    let kept = attributes(flow).filter_map(|(kind, value)| match kind {
        TUPLE_ORIG => Some(DefaultNla::new(kind | NLA_F_NESTED, value.into())),
        ID | ZONE => Some(DefaultNla::new(kind, value.into())),
        _ => None,
    });
    kept.collect()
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

fn address(kinds: [u16; 2], address: IpAddr) -> DefaultNla {
    DefaultNla::new(kinds[usize::from(address.is_ipv6())], octets(address))
}

fn tuple(kind: u16, from: SocketAddr, to: SocketAddr) -> DefaultNla {
    let port = |kind, end: SocketAddr| DefaultNla::new(kind, end.port().to_be_bytes().into());
    let addresses = [address(SOURCE, from.ip()), address(DESTINATION, to.ip())];
    let protocol = [
        DefaultNla::new(PROTO_NUM, vec![UDP]),
        port(SRC_PORT, from),
        port(DST_PORT, to),
    ];
    nested(
        kind,
        &[nested(TUPLE_IP, &addresses), nested(TUPLE_PROTO, &protocol)],
    )
}

fn filter(port: Option<u16>, end: Option<End>) -> Vec<DefaultNla> {
    let address = |kinds, ip| nested(TUPLE_IP, &[address(kinds, ip)]);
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
            original.push(address(DESTINATION, called));
            original_flags |= MATCH_DST;
        }
        Some(End::Answering(answering)) => {
            filter.push(nested(TUPLE_REPLY, &[address(SOURCE, answering)]));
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
