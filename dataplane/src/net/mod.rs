//! Links, addresses and routes: what differs from the wanted state, as steps that mend it.

pub mod host_side;
pub mod pod_routes;

use std::fmt;

use crate::netlink::{Address, Link, Result, Route, RouteSocket};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    SetUp(Link),
    AddAddress(Address),
    AddRoute(Route),
    ReplaceRoute(Route),
    DeleteRoute(Route),
}

/// One step that fails does not keep the rest from being tried. Returns the first failure.
pub fn apply(socket: &mut RouteSocket, steps: &[Step]) -> Result<()> {
    let outcomes = steps.iter().map(|step| match step {
        Step::SetUp(link) => socket.set_link_up(link, true),
        Step::AddAddress(address) => socket.add_address(address),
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
            Self::AddRoute(route) | Self::ReplaceRoute(route) => {
                write!(f, "the route {route} is missing or differs")
            }
            Self::DeleteRoute(route) => write!(f, "the route {route} is not wanted"),
        }
    }
}
