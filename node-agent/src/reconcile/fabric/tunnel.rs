//! What the two ends' tunnels have in common.

use std::net::IpAddr;

use berth_conflist::entry::LinkPattern;
use berth_dataplane::net::sysctl::Setting;
use berth_dataplane::net::tunnels::{Owner, Tunnel};
use berth_dataplane::netlink::nft::{Field, Rule};
use berth_dataplane::netlink::{
    Family, Mac, Neighbour, NeighbourTable, PolicyRule, Route, Selector, Vxlan,
};
use ipnetwork::IpNetwork;

use super::ids::{self, Ids, PORT, RULE_PRIORITY};

/// The inner Ethernet header, and the VXLAN, UDP and IP headers, over IPv4 and over IPv6.
const HEADER_BYTES: [u32; 2] = [14 + 8 + 8 + 20, 14 + 8 + 8 + 40];
/// Below this a link loses IPv6. A narrower path fragments the tunnel's packets instead.
pub const LEAST_MTU: u32 = 1280;
const GREATEST_MTU: u32 = 9000;
const METRIC: u32 = 1;

/// The MTU of a tunnel to `remote` over a path of this MTU.
pub fn mtu(path: u32, remote: IpAddr) -> u32 {
    let headers = HEADER_BYTES[usize::from(remote.is_ipv6())];
    path.saturating_sub(headers).clamp(LEAST_MTU, GREATEST_MTU)
}

/// One end of one fabric, as it is put together.
pub struct Draft {
    pub tunnel: Tunnel,
    ids: Ids,
    owner: Owner,
}

impl Draft {
    pub fn new(ids: Ids, owner: Owner, mac: Mac, local: IpAddr, mtu: u32) -> Self {
        let name = ids.link(owner);
        let setting = |(family, key, value)| Setting {
            family,
            link: name.clone(),
            key,
            value,
        };
        let settings = [
            // Keeps out foreign sources even while the ruleset is flushed.
            (Family::V4, "rp_filter", "1"),
            (Family::V4, "forwarding", "1"),
            (Family::V6, "disable_ipv6", "0"),
        ];
        let tunnel = Tunnel {
            settings: settings.map(setting).into(),
            name,
            mac,
            mtu,
            vxlan: Vxlan {
                id: ids.tunnel(),
                port: PORT,
                local,
            },
            addresses: Vec::new(),
            neighbours: Vec::new(),
            routes: Vec::new(),
        };
        Self { tunnel, ids, owner }
    }

    /// Says where the far end with this MAC is.
    pub fn remote(&mut self, mac: Mac, address: IpAddr) {
        self.neighbour(NeighbourTable::Forwarding, mac, address);
    }

    /// Routes `networks` to the far end with this MAC, which has `address` in their family.
    /// `route` supplies the source and the MTU.
    pub fn lead(
        &mut self,
        (mac, address): (Mac, IpAddr),
        networks: impl IntoIterator<Item = IpNetwork>,
        route: impl Fn(Route) -> Route,
    ) {
        let hop = if address.is_ipv4() {
            address
        } else {
            ids::link_local(mac)
        };
        self.neighbour(NeighbourTable::Resolution, mac, hop);
        for network in networks {
            self.tunnel.routes.push(route(Route {
                gateway: Some(hop),
                onlink: hop.is_ipv4(),
                priority: Some(METRIC),
                ..self::route(self.ids, self.owner, network)
            }));
        }
    }

    fn neighbour(&mut self, table: NeighbourTable, mac: Mac, address: IpAddr) {
        self.tunnel.neighbours.push(Neighbour {
            table,
            link: 0,
            address,
            mac,
            overrides: false,
        });
    }
}

/// The remote networks, and the gateway's own address in each of their families.
pub fn remote_side(ids: Ids, cidrs: &[IpNetwork]) -> Vec<IpNetwork> {
    let carried = |family: &Family| cidrs.iter().any(|cidr| Family::of(cidr.ip()) == *family);
    let echoes = Family::BOTH.into_iter().filter(carried);
    let echoes = echoes.map(|family| IpNetwork::from(ids.echo(family)));
    cidrs.iter().copied().chain(echoes).collect()
}

/// A route in the fabric's own table.
pub fn route(ids: Ids, owner: Owner, network: IpNetwork) -> Route {
    Route {
        table: ids.table(),
        protocol: owner.protocol,
        ..Route::to(network)
    }
}

pub fn rule(ids: Ids, owner: Owner, selector: Selector) -> PolicyRule {
    PolicyRule::lookup(selector, ids.table(), RULE_PRIORITY, owner.protocol)
}

/// Narrows a rule to the tunnels' own packets.
pub fn outer(rule: Rule) -> Rule {
    rule.is(Field::Protocol, &[nix::libc::IPPROTO_UDP as u8])
        .is(Field::DestinationPort, &PORT.to_be_bytes())
}

pub fn named(link: &str) -> LinkPattern {
    LinkPattern {
        name: link.to_owned(),
        prefix: false,
    }
}

pub fn links_of(owner: Owner) -> LinkPattern {
    LinkPattern {
        prefix: true,
        ..named(owner.link_prefix)
    }
}
