//! The elements of berth's sets: where each lives and how it is spelt.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use berth_conflist::entry::{Mapping, Protocol};
use serde::Serialize;

use crate::netlink::nft::{Holds, Set, Type, concatenate};
use crate::netlink::{Family, from_octets, octets};

/// A port of the node's, in one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Port {
    pub family: Family,
    pub protocol: Protocol,
    pub number: u16,
    /// `None` is every address that has no claim of its own.
    pub address: Option<IpAddr>,
}

/// The place of one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Slot {
    /// Holds the verdict that applies the claim's policy.
    Policy(Port),
    /// Holds the pod's address and port.
    Target(Port),
    /// A pod with no subnet, whose calls to itself are masqueraded.
    Hairpin(IpAddr),
    /// A Service's address, which IPVS makes look like the node's.
    Spared(IpAddr),
    /// An address that some claim names. No rule reads it: it tells a claim on every address where
    /// to look for those that it evicts. The unspecified address says that none is left out.
    HostIp(IpAddr),
}

/// What a set is for. There is one of each per family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    ByAddress,
    ByPort,
    ToAddress,
    ToPort,
    Hairpin,
    Spared,
    HostIps,
}

impl Port {
    /// `None` if the mapping does not apply to this family.
    pub fn of(mapping: &Mapping, family: Family) -> Option<Self> {
        let applies = mapping
            .host_ip
            .is_none_or(|address| Family::of(address) == family);
        applies.then(|| Self {
            family,
            protocol: mapping.protocol,
            number: mapping.host_port,
            address: mapping.host_ip.filter(|address| !address.is_unspecified()),
        })
    }

    pub fn on_every_address(self) -> Self {
        Self {
            address: None,
            ..self
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            protocol, number, ..
        } = self;
        match (self.address, self.family) {
            (Some(address), _) => write!(f, "{}/{protocol}", SocketAddr::new(address, *number)),
            (None, Family::V4) => write!(f, "0.0.0.0:{number}/{protocol}"),
            (None, Family::V6) => write!(f, "[::]:{number}/{protocol}"),
        }
    }
}

impl Role {
    pub const ALL: [Self; 7] = [
        Self::ByAddress,
        Self::ByPort,
        Self::ToAddress,
        Self::ToPort,
        Self::Hairpin,
        Self::Spared,
        Self::HostIps,
    ];

    pub fn name(self, family: Family) -> &'static str {
        let [v4, v6] = match self {
            Self::ByAddress => ["by_addr4", "by_addr6"],
            Self::ByPort => ["by_port4", "by_port6"],
            Self::ToAddress => ["to_addr4", "to_addr6"],
            Self::ToPort => ["to_port4", "to_port6"],
            Self::Hairpin => ["hairpin4", "hairpin6"],
            Self::Spared => ["spared4", "spared6"],
            Self::HostIps => ["host_ips4", "host_ips6"],
        };
        if family == Family::V4 { v4 } else { v6 }
    }

    pub fn set(self, family: Family) -> Set {
        let address = Type::address(family);
        Set {
            name: self.name(family),
            timed: !matches!(self, Self::Spared | Self::HostIps),
            key: match self {
                Self::ByAddress | Self::ToAddress => vec![address, Type::Protocol, Type::Port],
                Self::ByPort | Self::ToPort => vec![Type::Protocol, Type::Port],
                Self::Hairpin => vec![address, address],
                Self::Spared | Self::HostIps => vec![address],
            },
            holds: match self {
                Self::ByAddress | Self::ByPort => Holds::Verdict,
                Self::ToAddress | Self::ToPort => Holds::Data(vec![address, Type::Port]),
                Self::Hairpin | Self::Spared | Self::HostIps => Holds::Nothing,
            },
        }
    }

    /// `None` for a key that berth would not have written.
    pub fn slot(self, family: Family, key: &[u8]) -> Option<Slot> {
        let address = || from_octets(key.get(..family.width())?);
        let port = |address| {
            let [protocol, _, _, _, high, low, _, _] = *key.last_chunk()?;
            let protocol = Protocol::from_number(protocol)?;
            Some(Port {
                family,
                protocol,
                number: u16::from_be_bytes([high, low]),
                address,
            })
        };
        let slot = match self {
            Self::ByAddress => Slot::Policy(port(Some(address()?))?),
            Self::ByPort => Slot::Policy(port(None)?),
            Self::ToAddress => Slot::Target(port(Some(address()?))?),
            Self::ToPort => Slot::Target(port(None)?),
            Self::Hairpin => Slot::Hairpin(address()?),
            Self::Spared => Slot::Spared(address()?),
            Self::HostIps => Slot::HostIp(address()?),
        };
        (slot.key() == key).then_some(slot)
    }
}

impl Slot {
    /// Present once every address that a claim of this family names is.
    pub fn all_host_ips(family: Family) -> Self {
        Self::HostIp(family.unspecified())
    }

    pub fn port(self) -> Option<Port> {
        match self {
            Self::Policy(port) | Self::Target(port) => Some(port),
            Self::Hairpin(_) | Self::Spared(_) | Self::HostIp(_) => None,
        }
    }

    pub fn set(self) -> &'static str {
        let (role, family) = self.place();
        role.name(family)
    }

    pub fn place(self) -> (Role, Family) {
        match self {
            Self::Policy(Port {
                family,
                address: Some(_),
                ..
            }) => (Role::ByAddress, family),
            Self::Policy(port) => (Role::ByPort, port.family),
            Self::Target(Port {
                family,
                address: Some(_),
                ..
            }) => (Role::ToAddress, family),
            Self::Target(port) => (Role::ToPort, port.family),
            Self::Hairpin(address) => (Role::Hairpin, Family::of(address)),
            Self::Spared(address) => (Role::Spared, Family::of(address)),
            Self::HostIp(address) => (Role::HostIps, Family::of(address)),
        }
    }

    pub fn key(self) -> Vec<u8> {
        match self {
            Self::Policy(port) | Self::Target(port) => {
                let address = port.address.map(octets).unwrap_or_default();
                concatenate(&[&address, &[port.protocol as u8], &port.number.to_be_bytes()])
            }
            Self::Hairpin(address) => octets(address).repeat(2),
            Self::Spared(address) | Self::HostIp(address) => octets(address),
        }
    }
}

pub(super) fn encode_target(target: SocketAddr) -> Vec<u8> {
    concatenate(&[&octets(target.ip()), &target.port().to_be_bytes()])
}

pub(super) fn decode_target(bytes: &[u8]) -> Option<SocketAddr> {
    let (address, [high, low, _, _]) = bytes.split_last_chunk()?;
    Some(SocketAddr::new(
        from_octets(address)?,
        u16::from_be_bytes([*high, *low]),
    ))
}
