//! Links, addresses and routes: what differs from the wanted state, as steps that mend it.

pub mod host_side;
pub mod pod_routes;
pub mod sysctl;
pub mod tunnels;

use std::fmt;

use self::sysctl::Setting;
use crate::netlink::{
    Address, Link, Mac, Neighbour, PolicyRule, Result, Route, RouteSocket, Vxlan,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    AddVxlan {
        name: String,
        mac: Mac,
        mtu: u32,
        vxlan: Vxlan,
    },
    DeleteLink(Link),
    SetUp(Link),
    SetMac(Link, Mac),
    SetMtu(Link, u32),
    /// In the calling thread's namespace.
    Set(Setting),
    AddAddress(Address),
    DeleteAddress(Address),
    ReplaceNeighbour(Neighbour),
    DeleteNeighbour(Neighbour),
    AddRule(PolicyRule),
    DeleteRule(PolicyRule),
    AddRoute(Route),
    ReplaceRoute(Route),
    DeleteRoute(Route),
}

/// One step that fails does not keep the rest from being tried. Returns the first failure.
pub fn apply(socket: &mut RouteSocket, steps: &[Step]) -> Result<()> {
    let outcomes = steps.iter().map(|step| match step {
        Step::SetUp(link) => socket.set_link_up(link, true),
        Step::AddAddress(address) => socket.add_address(address),
        Step::DeleteAddress(address) => socket.delete_address(address),
        Step::AddVxlan {
            name,
            mac,
            mtu,
            vxlan,
        } => socket.add_vxlan(name, mac, *mtu, *vxlan),
        Step::DeleteLink(link) => socket.delete_link(link),
        Step::SetMac(link, mac) => socket.set_link_mac(link, mac),
        Step::SetMtu(link, mtu) => socket.set_link_mtu(link, *mtu),
        Step::Set(setting) => setting.write(),
        Step::ReplaceNeighbour(entry) => socket.replace_neighbour(entry),
        Step::DeleteNeighbour(entry) => socket.delete_neighbour(entry),
        Step::AddRule(rule) => socket.add_policy_rule(rule),
        Step::DeleteRule(rule) => socket.delete_policy_rule(rule),
        Step::AddRoute(route) => socket.add_route(route),
        Step::ReplaceRoute(route) => socket.replace_route(route),
        Step::DeleteRoute(route) => socket.delete_route(route),
    });
    outcomes.fold(Ok(()), Result::and)
}

/// The fault that the step mends.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SetUp(link) => write!(f, "{} is down", link.name),
            Self::AddAddress(address) => write!(f, "the address {} is missing", address.network),
            Self::DeleteAddress(address) => {
                write!(f, "the address {} is not wanted", address.network)
            }
            Self::AddVxlan { name, vxlan, .. } => write!(f, "there is no {name} with {vxlan}"),
            Self::DeleteLink(link) => write!(f, "{} is not wanted as it is", link.name),
            Self::SetMac(link, _) => write!(f, "{} has the wrong MAC", link.name),
            Self::SetMtu(link, mtu) => write!(f, "{} has MTU {}, not {mtu}", link.name, link.mtu),
            Self::Set(setting) => write!(f, "{setting} does not hold"),
            Self::ReplaceNeighbour(entry) => write!(f, "{entry} is missing or differs"),
            Self::DeleteNeighbour(entry) => write!(f, "{entry} is not wanted"),
            Self::AddRule(rule) => write!(f, "the rule {rule} is missing"),
            Self::DeleteRule(rule) => write!(f, "the rule {rule} is not wanted"),
            Self::AddRoute(route) | Self::ReplaceRoute(route) => {
                write!(f, "the route {route} is missing or differs")
            }
            Self::DeleteRoute(route) => write!(f, "the route {route} is not wanted"),
        }
    }
}
