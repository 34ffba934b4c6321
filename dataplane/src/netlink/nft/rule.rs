//! Rules, built from the same expressions that `nft` would send, so that it can list them.

use std::net::IpAddr;

use berth_conflist::entry::LinkPattern;
use ipnetwork::IpNetwork;
use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{
    self as nft, Bitwise, ChecksumFlags, ChecksumType, Cmp, DataAttribute, Expressions, Immediate,
    Lookup, Meta, MetaKey, Operator, Payload, Register, VerdictAttribute,
};
use nix::libc;

use super::Verdict;
use crate::netlink::netfilter::number;
use crate::netlink::{Family, octets};

/// Something that a rule reads from a packet or its flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Field {
    Source(Family),
    Destination(Family),
    Protocol,
    DestinationPort,
    InputLink,
    OutputLink,
    /// The id in the VXLAN header that follows a UDP header.
    TunnelId,
    /// The caller's IPv4 address before any translation.
    OriginalSource,
    /// The IPv4 address to which replies are sent.
    ReplyDestination,
    /// One byte: 0 for the caller's packets, 1 for replies.
    Direction,
    IpVersion,
    Labels,
    SourceType,
    DestinationType,
    /// One byte: whether an IPsec policy is about to encrypt the packet.
    Ipsec,
    /// The flow's status bits.
    Status,
    /// Whether the route back to the source leaves by the link that the packet came in on.
    ReversePath,
}

/// One expression. Values travel in the first registers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Step {
    /// Loads the field at this offset, in 4-byte registers.
    Load(Field, u32),
    Constant(Vec<u8>),
    Mask(Vec<u8>),
    Compare(bool, Vec<u8>),
    InSet(&'static str),
    MapToData(&'static str),
    MapToVerdict(&'static str),
    Store(Field),
    Dnat(Family),
    Masquerade,
    Verdict(Verdict),
    Snat(Family),
    Untrack,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rule(Vec<Step>);

impl Rule {
    pub fn any() -> Self {
        Self::default()
    }

    /// Every rule that reads an address starts this way.
    pub fn only(family: Family) -> Self {
        Self::any().is(Field::IpVersion, &[nfproto(family)])
    }

    pub fn is(self, field: Field, value: &[u8]) -> Self {
        self.load(&[field]).step(Step::Compare(true, value.into()))
    }

    pub fn within(self, field: Field, network: IpNetwork) -> Self {
        let loaded = self.load(&[field]);
        let masked = match network == IpNetwork::from(network.ip()) {
            true => loaded,
            false => loaded.step(Step::Mask(octets(network.mask()))),
        };
        masked.step(Step::Compare(true, octets(network.network())))
    }

    pub fn input_link(self, pattern: &LinkPattern) -> Self {
        self.link(Field::InputLink, pattern)
    }

    pub fn output_link(self, pattern: &LinkPattern) -> Self {
        self.link(Field::OutputLink, pattern)
    }

    fn link(self, field: Field, pattern: &LinkPattern) -> Self {
        let mut name = pattern.name.as_bytes().to_vec();
        if !pattern.prefix {
            name.resize(libc::IFNAMSIZ, 0);
        }
        self.is(field, &name)
    }

    /// Inverts the test before it.
    pub fn negated(mut self) -> Self {
        if let Some(Step::Compare(equal, _)) = self.0.last_mut() {
            *equal = !*equal;
        }
        self
    }

    pub fn to_local_address(self) -> Self {
        self.is(
            Field::DestinationType,
            &u32::from(libc::RTN_LOCAL).to_ne_bytes(),
        )
    }

    pub fn sent_from_local_address(self) -> Self {
        self.is(Field::SourceType, &u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    pub fn labelled(self, bit: u8) -> Self {
        let masked = self.load(&[Field::Labels]).step(Step::Mask(label(bit)));
        masked.step(Step::Compare(false, vec![0; size_of::<u128>()]))
    }

    /// The flow's destination was translated.
    pub fn translated(self) -> Self {
        let masked =
            (self.load(&[Field::Status])).step(Step::Mask(STATUS_DNAT.to_ne_bytes().into()));
        masked.step(Step::Compare(false, vec![0; size_of::<u32>()]))
    }

    /// What strict `rp_filter` drops, in either family.
    pub fn off_reverse_path(self) -> Self {
        self.is(Field::ReversePath, &0_u32.to_ne_bytes())
    }

    /// Translates the source to itself, so that no later chain masquerades it.
    pub fn keep_source(self, family: Family) -> Self {
        self.load(&[Field::Source(family)]).step(Step::Snat(family))
    }

    pub fn snat_to(self, address: IpAddr) -> Self {
        self.step(Step::Constant(octets(address)))
            .step(Step::Snat(Family::of(address)))
    }

    /// Hides the packet from conntrack, and so from all translation.
    pub fn untrack(self) -> Self {
        self.step(Step::Untrack)
    }

    pub fn in_set(self, key: &[Field], set: &'static str) -> Self {
        self.load(key).step(Step::InSet(set))
    }

    pub fn label(self, bit: u8) -> Self {
        self.step(Step::Constant(label(bit)))
            .step(Step::Store(Field::Labels))
    }

    /// Rewrites an IPv4 address in the packet, unknown to conntrack.
    pub fn set(self, field: Field, address: IpAddr) -> Self {
        self.step(Step::Constant(octets(address)))
            .step(Step::Store(field))
    }

    pub fn copy(self, from: Field, to: Field) -> Self {
        self.load(&[from]).step(Step::Store(to))
    }

    pub fn verdict_from(self, key: &[Field], map: &'static str) -> Self {
        self.load(key).step(Step::MapToVerdict(map))
    }

    /// Translates to the address and port that `map` holds.
    pub fn dnat_from(self, family: Family, key: &[Field], map: &'static str) -> Self {
        self.load(key)
            .step(Step::MapToData(map))
            .step(Step::Dnat(family))
    }

    pub fn masquerade(self) -> Self {
        self.step(Step::Masquerade)
    }

    pub fn then(self, verdict: Verdict) -> Self {
        self.step(Step::Verdict(verdict))
    }

    pub fn jump(self, chain: &str) -> Self {
        self.then(Verdict::Jump(chain.to_owned()))
    }

    pub fn goto(self, chain: &str) -> Self {
        self.then(Verdict::Goto(chain.to_owned()))
    }

    fn load(mut self, fields: &[Field]) -> Self {
        let mut offset = 0;
        for field in fields {
            self.0.push(Step::Load(*field, offset));
            offset += match field {
                Field::Source(Family::V6) | Field::Destination(Family::V6) => 4,
                _ => 1,
            };
        }
        self
    }

    fn step(mut self, step: Step) -> Self {
        self.0.push(step);
        self
    }

    pub(super) fn expressions(&self) -> impl Iterator<Item = Expressions> {
        self.0.iter().map(Step::expression)
    }
}

// Attributes of the expressions that the crate has no type for, from linux/netfilter/nf_tables.h.
const CT_DREG: u16 = 1;
const CT_KEY: u16 = 2;
const CT_DIRECTION: u16 = 3;
const CT_SREG: u16 = 4;
const CT_KEY_DIRECTION: u32 = 1;
const CT_KEY_STATUS: u32 = 2;
const STATUS_DNAT: u32 = 1 << 5;
const CT_KEY_LABELS: u32 = 13;
const CT_KEY_SOURCE: u32 = 19;
const CT_KEY_DESTINATION: u32 = 20;
const FIB_DREG: u16 = 1;
const FIB_RESULT: u16 = 2;
const FIB_FLAGS: u16 = 3;
const FIB_ADDRESS_TYPE: u32 = 3;
const FIB_OF_DESTINATION: u32 = 2;
const FIB_LINK: u32 = 1;
const FIB_OF_SOURCE: u32 = 1;
const FIB_BY_INPUT_LINK: u32 = 8;
const RT_DREG: u16 = 1;
const RT_KEY: u16 = 2;
const RT_KEY_XFRM: u32 = 4;
const NAT_TYPE: u16 = 1;
const NAT_FAMILY: u16 = 2;
const NAT_ADDRESS: u16 = 3;
const NAT_PORT: u16 = 5;
const NAT_SOURCE: u32 = 0;
const NAT_DESTINATION: u32 = 1;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const IPV4_CHECKSUM_OFFSET: u32 = 10;

const FIRST: Register = Register::Reg1;

impl Step {
    fn expression(&self) -> Expressions {
        let data = |bytes: &[u8]| DataAttribute::Value(bytes.into());
        let lookup = |set: &str, into: Option<Register>| {
            let mut lookup = vec![Lookup::Set(set.into()), Lookup::SourceRegister(FIRST)];
            lookup.extend(into.map(Lookup::DestinationRegister));
            Expressions::Lookup(lookup)
        };
        let immediate = |register, data| {
            Expressions::Immediate(vec![
                Immediate::DestinationRegister(register),
                Immediate::Data(data),
            ])
        };
        match self {
            Self::Load(field, offset) => field.load(register(*offset)),
            Self::Constant(bytes) => immediate(FIRST, data(bytes)),
            Self::Verdict(verdict) => immediate(Register::Verdict, verdict.data()),
            Self::Mask(mask) => Expressions::Bitwise(vec![
                Bitwise::SourceRegister(FIRST),
                Bitwise::DestinationRegister(FIRST),
                Bitwise::Length(mask.len() as u32),
                Bitwise::Mask(data(mask)),
                Bitwise::Xor(data(&vec![0; mask.len()])),
            ]),
            Self::Compare(equal, bytes) => Expressions::Cmp(vec![
                Cmp::SourceRegister(FIRST),
                Cmp::Op(if *equal {
                    Operator::Equal
                } else {
                    Operator::NotEqual
                }),
                Cmp::Data(data(bytes)),
            ]),
            Self::InSet(set) => lookup(set, None),
            Self::MapToData(map) => lookup(map, Some(FIRST)),
            Self::MapToVerdict(map) => lookup(map, Some(Register::Verdict)),
            Self::Store(Field::Labels) => untyped(
                "ct",
                vec![number(CT_KEY, CT_KEY_LABELS), number(CT_SREG, register(0))],
            ),
            Self::Store(field) => field.payload([
                Payload::SourceRegister(FIRST),
                Payload::CsumType(ChecksumType::Inet),
                Payload::CsumOffset(IPV4_CHECKSUM_OFFSET),
                Payload::CsumFlags(ChecksumFlags::L4PseudoHeader),
            ]),
            Self::Dnat(family) => untyped(
                "nat",
                vec![
                    number(NAT_TYPE, NAT_DESTINATION),
                    number(NAT_FAMILY, nfproto(*family).into()),
                    number(NAT_ADDRESS, register(0)),
                    number(NAT_PORT, register(family.width() as u32 / 4)),
                ],
            ),
            Self::Snat(family) => untyped(
                "nat",
                vec![
                    number(NAT_TYPE, NAT_SOURCE),
                    number(NAT_FAMILY, nfproto(*family).into()),
                    number(NAT_ADDRESS, register(0)),
                ],
            ),
            Self::Untrack => untyped("notrack", Vec::new()),
            Self::Masquerade => untyped("masq", Vec::new()),
        }
    }
}

impl Field {
    fn load(self, into: u32) -> Expressions {
        let meta =
            |key| Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(into.into())]);
        let flow = |key, direction: Option<u8>| {
            let mut attributes = vec![number(CT_KEY, key), number(CT_DREG, into)];
            attributes
                .extend(direction.map(|direction| DefaultNla::new(CT_DIRECTION, vec![direction])));
            untyped("ct", attributes)
        };
        let fib = |result, flags| {
            let attributes = [(FIB_DREG, into), (FIB_RESULT, result), (FIB_FLAGS, flags)];
            untyped(
                "fib",
                attributes.map(|(kind, value)| number(kind, value)).into(),
            )
        };
        match self {
            Self::Protocol => meta(MetaKey::L4Proto),
            Self::IpVersion => meta(MetaKey::Nfproto),
            Self::InputLink => meta(MetaKey::Iifname),
            Self::OutputLink => meta(MetaKey::Oifname),
            Self::Labels => flow(CT_KEY_LABELS, None),
            Self::Direction => flow(CT_KEY_DIRECTION, None),
            Self::OriginalSource => flow(CT_KEY_SOURCE, Some(0)),
            Self::ReplyDestination => flow(CT_KEY_DESTINATION, Some(1)),
            Self::Status => flow(CT_KEY_STATUS, None),
            Self::Ipsec => untyped(
                "rt",
                vec![number(RT_KEY, RT_KEY_XFRM), number(RT_DREG, into)],
            ),
            Self::SourceType => fib(FIB_ADDRESS_TYPE, FIB_OF_SOURCE),
            Self::DestinationType => fib(FIB_ADDRESS_TYPE, FIB_OF_DESTINATION),
            Self::ReversePath => fib(FIB_LINK, FIB_OF_SOURCE | FIB_BY_INPUT_LINK),
            Self::Source(_) | Self::Destination(_) | Self::DestinationPort | Self::TunnelId => {
                self.payload([Payload::DestinationRegister(into.into())])
            }
        }
    }

    fn payload(self, access: impl IntoIterator<Item = Payload>) -> Expressions {
        let (header, offset, length) = match self {
            Self::Source(Family::V4) => (NETWORK_HEADER, 12, 4),
            Self::Destination(Family::V4) => (NETWORK_HEADER, 16, 4),
            Self::Source(Family::V6) => (NETWORK_HEADER, 8, 16),
            Self::Destination(Family::V6) => (NETWORK_HEADER, 24, 16),
            Self::TunnelId => (TRANSPORT_HEADER, 12, 3),
            _ => (TRANSPORT_HEADER, 2, 2),
        };
        let place = [
            Payload::Base(header),
            Payload::Offset(offset),
            Payload::Len(length),
        ];
        Expressions::Payload(place.into_iter().chain(access).collect())
    }
}

impl Verdict {
    pub(super) fn data(&self) -> DataAttribute {
        let (code, chain) = match self {
            Self::Accept => (nft::Verdict::Other(libc::NF_ACCEPT as u32), None),
            Self::Drop => (nft::Verdict::Other(libc::NF_DROP as u32), None),
            Self::Return => (nft::Verdict::Return, None),
            Self::Jump(chain) => (nft::Verdict::Jump, Some(chain)),
            Self::Goto(chain) => (nft::Verdict::Goto, Some(chain)),
        };
        let mut verdict = vec![VerdictAttribute::Code(code)];
        verdict.extend(chain.cloned().map(VerdictAttribute::Chain));
        DataAttribute::Verdict(verdict)
    }
}

fn untyped(name: &str, attributes: Vec<DefaultNla>) -> Expressions {
    Expressions::Other {
        expression_type: name.to_owned(),
        attributes,
    }
}

fn register(offset: u32) -> u32 {
    libc::NFT_REG32_00 as u32 + offset
}

fn nfproto(family: Family) -> u8 {
    match family {
        Family::V4 => libc::NFPROTO_IPV4 as u8,
        Family::V6 => libc::NFPROTO_IPV6 as u8,
    }
}

fn label(bit: u8) -> Vec<u8> {
    (1u128 << bit).to_ne_bytes().into()
}
