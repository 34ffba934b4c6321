//! One end of a tunnel: what Liqo's objects ask for, what the kernel has, and the difference.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use berth_dataplane::netlink::{self, Family, RouteSocket, attribute, from_octets};

use super::objects::{Gateway, InternalFabric, InternalNode, Member};

const IFLA_GENEVE_ID: u16 = 1;
const IFLA_GENEVE_REMOTE: u16 = 2;

#[derive(Clone, Debug, PartialEq)]
pub struct Wanted<'a> {
    pub link: &'a str,
    pub id: u32,
    pub remote: Ipv4Addr,
    pub address: Ipv4Addr,
    pub mtu: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Observed {
    pub id: Option<u32>,
    pub remote: Option<IpAddr>,
    pub addresses: Vec<IpAddr>,
    pub mtu: u32,
    pub up: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Missing,
    Down,
    Id,
    Remote,
    Address,
    Mtu,
}

/// The Geneve links of a namespace, by name.
pub fn observe(socket: &mut RouteSocket) -> netlink::Result<HashMap<String, Observed>> {
    let links = socket.links_of_kind("geneve")?;
    let mut addresses = HashMap::<_, Vec<_>>::new();
    for address in socket.addresses_of_family(Family::V4)? {
        addresses
            .entry(address.link)
            .or_default()
            .push(address.ip());
    }
    let ends = links.into_iter().map(|link| {
        let id = attribute(&link.details, IFLA_GENEVE_ID).and_then(|id| id.try_into().ok());
        let end = Observed {
            id: id.map(u32::from_ne_bytes),
            remote: attribute(&link.details, IFLA_GENEVE_REMOTE).and_then(from_octets),
            addresses: addresses.remove(&link.index).unwrap_or_default(),
            mtu: link.mtu,
            up: link.up,
        };
        (link.name, end)
    });
    Ok(ends.collect())
}

impl<'a> Wanted<'a> {
    pub fn on_node(fabric: &'a InternalFabric, node: &InternalNode, id: u32) -> Self {
        Self {
            link: &fabric.link,
            id,
            remote: fabric.gateway_ip,
            address: node.inner,
            mtu: fabric.mtu,
        }
    }

    /// `None` while the member has published no source, since Liqo then makes no link.
    pub fn in_gateway(
        fabric: &InternalFabric,
        gateway: &Gateway,
        member: &'a Member,
    ) -> Option<Self> {
        Some(Self {
            link: &member.node.link,
            id: member.id,
            remote: *member.node.sources.get(&gateway.side(&member.name))?,
            address: fabric.inner,
            mtu: fabric.mtu,
        })
    }

    /// Each difference, with its evidence.
    pub fn compare(&self, ends: &HashMap<String, Observed>) -> Vec<(Fault, String)> {
        let Self {
            link,
            id,
            remote,
            address,
            ..
        } = *self;
        let Some(end) = ends.get(link) else {
            return vec![(Fault::Missing, format!("there is no Geneve link {link}"))];
        };
        let mut faults = Vec::new();
        if !end.up {
            faults.push((Fault::Down, format!("{link} is down")));
        }
        if end.id != Some(id) {
            let found = or_none(end.id);
            faults.push((Fault::Id, format!("{link} has id {found}, not {id}")));
        }
        if end.remote != Some(remote.into()) {
            let found = or_none(end.remote);
            faults.push((
                Fault::Remote,
                format!("{link} has remote {found}, not {remote}"),
            ));
        }
        if !end.addresses.contains(&address.into()) {
            faults.push((
                Fault::Address,
                format!("{link} lacks its address {address}"),
            ));
        }
        if let Some(mtu) = self.mtu.filter(|mtu| *mtu != end.mtu) {
            faults.push((Fault::Mtu, format!("{link} has MTU {}, not {mtu}", end.mtu)));
        }
        faults
    }
}

pub fn or_none(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "none".to_owned(), |value| value.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_attributes_that_differ_are_named() {
        let wanted = Wanted {
            link: "liqo.abcdefghij",
            id: 3,
            remote: Ipv4Addr::new(10, 244, 1, 7),
            address: Ipv4Addr::new(10, 80, 0, 2),
            mtu: Some(1340),
        };
        let faults =
            |ends| Vec::from_iter(wanted.compare(&ends).into_iter().map(|(fault, _)| fault));
        assert_eq!(faults(HashMap::new()), [Fault::Missing]);
        let kinds = [
            Fault::Down,
            Fault::Id,
            Fault::Remote,
            Fault::Address,
            Fault::Mtu,
        ];
        for mask in 0..1 << kinds.len() {
            let chosen = kinds
                .iter()
                .enumerate()
                .filter(|(bit, _)| mask >> bit & 1 == 1);
            let chosen: Vec<Fault> = chosen.map(|(_, kind)| *kind).collect();
            let ip = |fault, right: Ipv4Addr| match chosen.contains(&fault) {
                true => IpAddr::from([192, 0, 2, 1]),
                false => right.into(),
            };
            let end = Observed {
                id: Some(3 + u32::from(chosen.contains(&Fault::Id))),
                remote: Some(ip(Fault::Remote, wanted.remote)),
                addresses: vec![ip(Fault::Address, wanted.address)],
                mtu: 1340 + u32::from(chosen.contains(&Fault::Mtu)),
                up: !chosen.contains(&Fault::Down),
            };
            assert_eq!(
                faults(HashMap::from([(wanted.link.to_owned(), end)])),
                chosen
            );
        }
    }
}
