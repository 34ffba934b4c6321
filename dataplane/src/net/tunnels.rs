//! One owner's tunnels in a namespace, with the routes and rules that lead into them.

use std::collections::{HashMap, HashSet};

use ipnetwork::IpNetwork;
use nix::libc::{RT_TABLE_LOCAL, RTPROT_KERNEL};

use super::Step;
use super::sysctl::Setting;
use crate::netlink::{
    Address, Link, Mac, Neighbour, PolicyRule, Result, Route, RouteFilter, RouteKind, RouteSocket,
    Vxlan,
};

/// How the kernel alone tells whose something is.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    pub link_prefix: &'static str,
    /// Of its routes and rules. Anyone may use the same number, so alone it proves nothing.
    pub protocol: u8,
    /// The first and the last table that its routes are in and its rules name.
    pub tables: (u32, u32),
    pub rule_priority: u32,
}

impl Owner {
    fn owns(self, protocol: u8, table: u32) -> bool {
        let (first, last) = self.tables;
        protocol == self.protocol && (first..=last).contains(&table)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wanted {
    pub tunnels: Vec<Tunnel>,
    /// Those that leave by no link.
    pub routes: Vec<Route>,
    pub rules: Vec<PolicyRule>,
}

/// A link and all that hangs on it. Link indexes in it are ignored.
#[derive(Clone, Debug, PartialEq)]
pub struct Tunnel {
    pub name: String,
    pub mac: Mac,
    pub mtu: u32,
    pub vxlan: Vxlan,
    pub settings: Vec<Setting>,
    pub addresses: Vec<IpNetwork>,
    pub neighbours: Vec<Neighbour>,
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, Default)]
pub struct Observed {
    links: Vec<ObservedLink>,
    /// The owner's, and whatever else leaves by its links.
    routes: Vec<Route>,
    rules: Vec<PolicyRule>,
}

#[derive(Clone, Debug)]
struct ObservedLink {
    link: Link,
    wrong_settings: Vec<Setting>,
    addresses: Vec<Address>,
    neighbours: Vec<Neighbour>,
}

impl Observed {
    /// The calling thread must be in the socket's namespace.
    pub fn read(socket: &mut RouteSocket, owner: Owner, wanted: &Wanted) -> Result<Self> {
        let mut observed = Self {
            links: Vec::new(),
            routes: socket.routes(RouteFilter {
                protocol: Some(owner.protocol),
                ..RouteFilter::default()
            })?,
            rules: socket.policy_rules()?,
        };
        (observed.routes).retain(|route| owner.owns(route.protocol, route.table));
        observed.rules.retain(|rule| {
            owner.owns(rule.protocol, rule.table) && rule.priority == owner.rule_priority
        });
        for route in &mut observed.routes {
            // IPv6 shows a route that refuses packets as leaving by `lo`.
            route.link = route.link.filter(|_| route.kind == RouteKind::Unicast);
        }
        let mut links = socket.links_of_kind("vxlan")?;
        links.retain(|link| link.name.starts_with(owner.link_prefix));
        for link in links {
            let mut strays = socket.routes(RouteFilter {
                link: Some(link.index),
                ..RouteFilter::default()
            })?;
            strays.retain(|route| {
                !owner.owns(route.protocol, route.table)
                    && route.protocol != RTPROT_KERNEL
                    && route.table != u32::from(RT_TABLE_LOCAL)
            });
            observed.routes.extend(strays);
            let mut addresses = socket.addresses_of(link.index)?;
            // The kernel makes these.
            addresses.retain(|address| !(address.ip().is_ipv6() && address.is_link_local()));
            let settings = (wanted.tunnels.iter())
                .filter(|tunnel| tunnel.name == link.name)
                .flat_map(|tunnel| &tunnel.settings);
            observed.links.push(ObservedLink {
                wrong_settings: settings.filter(|each| each.differs()).cloned().collect(),
                addresses,
                neighbours: socket.neighbours_of(link.index)?,
                link,
            });
        }
        Ok(observed)
    }

    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.links.iter().map(|each| &each.link)
    }
}

/// A link that is missing or wrong is mended by itself, since that can take the rest with it: look
/// again and plan again until there is no step left.
///
/// What refuses packets comes first and goes last.
pub fn plan(wanted: &Wanted, observed: &Observed) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut routes = wanted.routes.clone();
    let mut settled = HashSet::new();
    for stray in observed.links() {
        if wanted.tunnels.iter().all(|each| each.name != stray.name) {
            steps.push(Step::DeleteLink(stray.clone()));
        }
    }
    for tunnel in &wanted.tunnels {
        let found = (observed.links.iter()).find(|each| each.link.name == tunnel.name);
        let mends = link_steps(tunnel, found);
        match found.filter(|_| mends.is_empty()) {
            None => steps.extend(mends),
            Some(found) => {
                let link = Some(found.link.index);
                settled.insert(found.link.index);
                steps.extend(entry_steps(tunnel, found));
                routes.extend(tunnel.routes.iter().map(|route| Route { link, ..*route }));
            }
        }
    }
    let unsettled = |index| !settled.contains(&index) && observed.links().any(|l| l.index == index);
    let judged = (observed.routes.iter()).filter(|route| !route.link.is_some_and(unsettled));
    let (first, last): (Vec<_>, Vec<_>) = (route_steps(&routes, judged).into_iter())
        .partition(|step| matches!(step, Step::ReplaceRoute(route) if route.link.is_none()));

    let lacking =
        |rule: &&PolicyRule, others: &[PolicyRule]| !others.iter().any(|other| other.is_like(rule));
    let missing = (wanted.rules.iter()).filter(|rule| lacking(rule, &observed.rules));
    let extra = (observed.rules.iter()).filter(|rule| lacking(rule, &wanted.rules));
    (first.into_iter())
        .chain(missing.cloned().map(Step::AddRule))
        .chain(steps)
        .chain(extra.cloned().map(Step::DeleteRule))
        .chain(last)
        .collect()
}

fn link_steps(tunnel: &Tunnel, found: Option<&ObservedLink>) -> Vec<Step> {
    let add = || Step::AddVxlan {
        name: tunnel.name.clone(),
        mac: tunnel.mac,
        mtu: tunnel.mtu,
        vxlan: tunnel.vxlan,
    };
    let Some(ObservedLink { link, .. }) = found else {
        return vec![add()];
    };
    if Vxlan::of(link) != Some(tunnel.vxlan) || link.controller.is_some() {
        return vec![Step::DeleteLink(link.clone()), add()];
    }
    let steps = [
        (link.mac != tunnel.mac).then(|| Step::SetMac(link.clone(), tunnel.mac)),
        (link.mtu != tunnel.mtu).then(|| Step::SetMtu(link.clone(), tunnel.mtu)),
        (!link.up).then(|| Step::SetUp(link.clone())),
    ];
    steps.into_iter().flatten().collect()
}

/// Sysctls, addresses and neighbours.
fn entry_steps(tunnel: &Tunnel, found: &ObservedLink) -> Vec<Step> {
    let link = found.link.index;
    let mut steps = Vec::from_iter(found.wrong_settings.iter().cloned().map(Step::Set));
    let strays = (found.addresses.iter()).filter(|held| !tunnel.addresses.contains(&held.network));
    steps.extend(strays.copied().map(Step::DeleteAddress));
    for &network in &tunnel.addresses {
        if found.addresses.iter().all(|held| held.network != network) {
            steps.push(Step::AddAddress(Address {
                link,
                network,
                tentative: false,
            }));
        }
    }
    let mut held: HashMap<_, _> =
        (found.neighbours.iter().map(|held| (held.key(), held))).collect();
    for entry in &tunnel.neighbours {
        let entry = Neighbour { link, ..*entry };
        if held.remove(&entry.key()) != Some(&entry) {
            steps.push(Step::ReplaceNeighbour(entry));
        }
    }
    steps.extend(held.into_values().copied().map(Step::DeleteNeighbour));
    steps
}

fn route_steps<'a>(wanted: &[Route], observed: impl Iterator<Item = &'a Route>) -> Vec<Step> {
    let key = |route: &Route| (route.table, route.destination, route.priority);
    let mut held: HashMap<_, Vec<Route>> = HashMap::new();
    for route in observed {
        held.entry(key(route)).or_default().push(*route);
    }
    let (mut steps, mut strays) = (Vec::new(), Vec::new());
    for route in wanted {
        let rivals = held.remove(&key(route)).unwrap_or_default();
        match rivals.contains(route) {
            true => strays.extend(rivals.into_iter().filter(|rival| rival != route)),
            false => steps.push(Step::ReplaceRoute(*route)),
        }
    }
    strays.extend(held.into_values().flatten());
    steps.extend(strays.into_iter().map(Step::DeleteRoute));
    steps
}
