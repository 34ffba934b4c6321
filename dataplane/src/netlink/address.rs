//! Addresses.

use std::net::IpAddr;
use std::time::Duration;

use ipnetwork::IpNetwork;
use netlink_packet_core::{DecodeError, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE, Parseable};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use nix::time::{ClockId, clock_gettime};

use super::route::{RouteFilter, RouteKind};
use super::{Errno, Family, Result, RouteSocket};

/// Two routes for each link, of more links than Kubernetes' default of 110 pods makes.
const MOST_LINK_LOCAL: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The index of its link.
    pub link: u32,
    /// The address with its prefix.
    pub network: IpNetwork,
    /// Not usable yet, or ever: IPv6 has not cleared it of duplicates.
    pub tentative: bool,
}

impl Address {
    pub fn ip(&self) -> IpAddr {
        self.network.ip()
    }

    pub fn is_link_local(&self) -> bool {
        match self.ip() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }

    fn message(&self) -> AddressMessage {
        let mut message = of_family(Family::of(self.ip()));
        message.header.prefix_len = self.network.prefix();
        message.header.index = self.link;
        (message.attributes).push(AddressAttribute::Local(self.ip()));
        message
    }

    /// `None` for a family other than IP.
    pub fn parse(payload: &[u8]) -> std::result::Result<Option<Self>, DecodeError> {
        let message = AddressMessage::parse(payload)?;
        let mut ip = None;
        for attribute in &message.attributes {
            match attribute {
                // On a point-to-point link `Address` is the far end.
                AddressAttribute::Local(local) => ip = Some(*local),
                AddressAttribute::Address(address) => ip = ip.or(Some(*address)),
                _ => {}
            }
        }
        let network = ip.and_then(|ip| IpNetwork::new(ip, message.header.prefix_len).ok());
        Ok(network.map(|network| Self {
            link: message.header.index,
            network,
            tentative: (message.header.flags).contains(AddressHeaderFlags::Tentative),
        }))
    }
}

fn of_family(family: Family) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family.into();
    message
}

impl RouteSocket {
    pub fn addresses(&mut self) -> Result<Vec<Address>> {
        self.get_addresses(AddressMessage::default())
    }

    pub fn addresses_of_family(&mut self, family: Family) -> Result<Vec<Address>> {
        self.get_addresses(of_family(family))
    }

    /// The usable IPv6 addresses of the caller's namespace, each as a /128, less `::1` and the
    /// link-local ones.
    ///
    /// Every veth has a link-local address, so a list of addresses grows with the node. Local routes
    /// come in ascending order, and only the obsolete site-local range lies beyond those.
    pub fn routable_ipv6_addresses() -> Result<Vec<Address>> {
        // Filtered by kind, the kernel would walk past every link's anycast route unbidden.
        let local = RouteFilter {
            family: Some(Family::V6),
            table: Some(nix::libc::RT_TABLE_LOCAL.into()),
            ..RouteFilter::default()
        };
        let (mut addresses, mut link_local) = (Vec::new(), 0);
        Self::has_route(local, |route| {
            let address = Address {
                link: route.link.unwrap_or_default(),
                network: route.destination,
                tentative: false,
            };
            let is_own = route.kind == RouteKind::Local && address.network.prefix() == 128;
            if address.is_link_local() {
                link_local += 1;
            } else if is_own && !address.ip().is_loopback() {
                addresses.push(address);
            }
            link_local > MOST_LINK_LOCAL
        })?;
        Ok(addresses)
    }

    /// The addresses of one link; none if it is gone.
    pub fn addresses_of(&mut self, link: u32) -> Result<Vec<Address>> {
        let mut message = AddressMessage::default();
        message.header.index = link;
        (self.get_addresses(message)).or_else(|error| error.or(&[Errno::ENODEV], Vec::new()))
    }

    /// For how long a link has had an address that is not link-local; `None` if it has none.
    pub fn addressed_for(&mut self, link: u32) -> Result<Option<Duration>> {
        let mut message = AddressMessage::default();
        message.header.index = link;
        let request = Message::GetAddress(message);
        let stamps = self.query("read addresses", request, NLM_F_DUMP, |payload| {
            if Address::parse(payload)?.is_none_or(|address| address.is_link_local()) {
                return Ok(None);
            }
            let attributes = AddressMessage::parse(payload)?.attributes;
            Ok(attributes.iter().find_map(|attribute| match attribute {
                AddressAttribute::CacheInfo(info) => Some(info.cstamp),
                _ => None,
            }))
        });
        let stamps = stamps.or_else(|error| error.or(&[Errno::ENODEV], Vec::new()))?;
        // A stamp counts hundredths of a second, wraps, and may be a little ahead of this clock.
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from);
        let age = |stamp| ((now.as_millis() / 10) as u32).wrapping_sub(stamp) as i32;
        let ages = stamps.into_iter().map(|stamp| age(stamp).unsigned_abs());
        Ok(ages.max().map(|age| Duration::from_millis(10) * age))
    }

    /// The addresses in the namespace with this id, without entering it; none if it is gone.
    pub fn addresses_in(&mut self, netns: i32) -> Result<Vec<Address>> {
        let mut message = AddressMessage::default();
        (message.attributes).push(AddressAttribute::TargetNetNsId(netns));
        (self.get_addresses(message)).or_else(|error| error.or(&[Errno::EINVAL], Vec::new()))
    }

    /// The address is usable at once: IPv6 does not look for duplicates.
    pub fn add_address(&mut self, address: &Address) -> Result<()> {
        let mut message = address.message();
        message.header.flags = AddressHeaderFlags::Nodad;
        let what = format!("add the address {}", address.network);
        self.change(
            &what,
            Message::NewAddress(message),
            NLM_F_CREATE | NLM_F_REPLACE,
        )
    }

    /// Succeeds if the address is gone already.
    pub fn delete_address(&mut self, address: &Address) -> Result<()> {
        let message = address.message();
        let what = format!("delete the address {}", address.network);
        (self.change(&what, Message::DelAddress(message), 0))
            .or_else(|error| error.or(&[Errno::EADDRNOTAVAIL, Errno::ENODEV], ()))
    }

    fn get_addresses(&mut self, message: AddressMessage) -> Result<Vec<Address>> {
        self.query(
            "read addresses",
            Message::GetAddress(message),
            NLM_F_DUMP,
            Address::parse,
        )
    }
}
