//! Finding things in one look at the node. Checks ask for every pod and route, so nothing here scans.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::net::IpAddr;

use berth_dataplane::netlink::{Address, Link, MAIN_TABLE, Route};
use berth_dataplane::primary::footprint::fits;
use berth_dataplane::primary::{BIRD_ROUTE, IPIP};
use clap::ValueEnum;
use ipnetwork::IpNetwork;
use nix::libc::{RTPROT_BOOT, RTPROT_KERNEL, RTPROT_STATIC};

use super::{Cni, Observed, Pod};
use crate::firewall::portmap;

/// Links by their index, and the rest by their positions in [`Observed`]'s lists.
#[derive(Default)]
pub(super) struct Index {
    link_by_name: HashMap<String, u32>,
    ports_by_bridge: HashMap<u32, Vec<u32>>,
    addresses_by_link: HashMap<u32, Vec<usize>>,
    routes_by_link: HashMap<u32, Vec<usize>>,
    /// Of the main table.
    routes_by_destination: HashMap<IpNetwork, Vec<usize>>,
    pods_by_address: HashMap<IpAddr, Vec<usize>>,
    pod_by_id: BTreeMap<String, usize>,
}

impl Index {
    pub(super) fn of(node: &Observed) -> Self {
        let links = || node.links.values();
        let routes = || node.routes.iter().zip(0..);
        let pods = || node.pods.iter().zip(0..);
        let main = routes().filter(|(route, _)| route.table == MAIN_TABLE);
        Self {
            link_by_name: links()
                .map(|link| (link.name.clone(), link.index))
                .collect(),
            ports_by_bridge: group(links().filter_map(|link| Some((link.controller?, link.index)))),
            addresses_by_link: group(node.addresses.iter().map(|address| address.link).zip(0..)),
            routes_by_link: group(routes().filter_map(|(route, at)| Some((route.link?, at)))),
            routes_by_destination: group(main.map(|(route, at)| (route.destination, at))),
            pods_by_address: group(
                pods()
                    .flat_map(|(pod, at)| pod.addresses.iter().map(move |address| (*address, at))),
            ),
            pod_by_id: pods()
                .filter_map(|(pod, at)| Some((pod.id.clone()?, at)))
                .collect(),
        }
    }
}

fn group<K: Eq + Hash, V>(pairs: impl Iterator<Item = (K, V)>) -> HashMap<K, Vec<V>> {
    let mut groups = HashMap::<K, Vec<V>>::new();
    for (key, value) in pairs {
        groups.entry(key).or_default().push(value);
    }
    groups
}

fn pick<'a, T>(all: &'a [T], positions: Option<&'a Vec<usize>>) -> impl Iterator<Item = &'a T> {
    positions
        .into_iter()
        .flatten()
        .filter_map(|&at| all.get(at))
}

impl Observed {
    pub fn link_named(&self, name: &str) -> Option<&Link> {
        self.links.get(self.index.link_by_name.get(name)?)
    }

    pub fn ports_of(&self, bridge: u32) -> impl Iterator<Item = &Link> {
        let ports = self
            .index
            .ports_by_bridge
            .get(&bridge)
            .into_iter()
            .flatten();
        ports.filter_map(|port| self.links.get(port))
    }

    /// A link's addresses, but for link-local ones.
    pub fn addresses_of(&self, link: u32) -> impl Iterator<Item = &Address> {
        pick(&self.addresses, self.index.addresses_by_link.get(&link))
            .filter(|address| !address.is_link_local())
    }

    pub fn routes_over(&self, link: u32) -> impl Iterator<Item = &Route> {
        pick(&self.routes, self.index.routes_by_link.get(&link))
    }

    fn main_routes_for(&self, destination: IpNetwork) -> impl Iterator<Item = &Route> {
        pick(
            &self.routes,
            self.index.routes_by_destination.get(&destination),
        )
    }

    /// The one that the kernel takes of the main table's routes for exactly this network.
    pub fn preferred_route(&self, destination: IpNetwork) -> Option<&Route> {
        self.main_routes_for(destination)
            .min_by_key(|route| route.priority)
    }

    /// The main table's route to `address`.
    pub fn route_to(&self, address: IpAddr) -> Option<&Route> {
        (0..=IpNetwork::from(address).prefix())
            .rev()
            .find_map(|prefix| {
                let base = IpNetwork::new(address, prefix).ok()?.network();
                self.preferred_route(IpNetwork::new(base, prefix).ok()?)
            })
    }

    pub fn defaults(&self) -> impl Iterator<Item = &Route> {
        let unspecified = [IpAddr::from([0_u8; 4]), IpAddr::from([0_u8; 16])];
        let everything = unspecified
            .into_iter()
            .flat_map(|base| IpNetwork::new(base, 0));
        everything.flat_map(|all| self.main_routes_for(all))
    }

    /// The link of the node's first own address.
    pub fn uplink(&self) -> Option<&Link> {
        self.links.get(&self.uplinks().next()?.link)
    }

    pub fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        pick(&self.pods, self.index.pods_by_address.get(&address)).next()
    }

    /// The live pod that these rules of portmap's were written for. Its address may be another's by now.
    pub fn pod_of(&self, container: &portmap::Container) -> Option<&Pod> {
        let Index {
            pod_by_id,
            pods_by_address,
            ..
        } = &self.index;
        match pod_by_id.range(container.id.clone()..).next() {
            Some((id, &at)) if id.starts_with(&container.id) => self.pods.get(at),
            _ => (container.targets.iter())
                .flat_map(|target| pick(&self.pods, pods_by_address.get(target)))
                .find(|pod| pod.id.is_none()),
        }
    }

    pub fn link_name(&self, index: u32) -> String {
        self.links
            .get(&index)
            .map_or_else(|| format!("if{index}"), |link| link.name.clone())
    }

    pub fn link_of(&self, route: &Route) -> Option<&Link> {
        self.links.get(&route.link?)
    }

    pub fn is_on(&self, route: &Route, link: &str) -> bool {
        self.link_of(route).is_some_and(|found| found.name == link)
    }

    /// The node's own address in each family: on the link of its default route, or else its first on a network.
    pub fn uplinks(&self) -> impl Iterator<Item = &Address> {
        [true, false].into_iter().filter_map(|v4| {
            let of_family = |address: &&Address| address.ip().is_ipv4() == v4;
            let defaults = self
                .defaults()
                .filter(|route| route.destination.is_ipv4() == v4);
            match defaults.min_by_key(|route| route.priority) {
                Some(route) => self.addresses_of(route.link?).find(of_family),
                None => self
                    .own_addresses()
                    .filter(|address| address.network != address.ip().into())
                    .find(of_family),
            }
        })
    }

    /// The addresses at which other machines can call the node: none of a CNI's, Docker's or a Service's.
    pub fn own_addresses(&self) -> impl Iterator<Item = &Address> {
        let parts: Vec<_> = Cni::value_variants()
            .iter()
            .flat_map(|cni| cni.parts())
            .collect();
        let is_inner = move |link: &Link| {
            parts.iter().any(|part| part.has(link))
                || ["lo", IPIP, "veth*", "docker*", "kube-*", "nodelocaldns"]
                    .iter()
                    .any(|name| fits(name, &link.name))
        };
        self.addresses.iter().filter(move |address| {
            !address.is_link_local()
                && self
                    .links
                    .get(&address.link)
                    .is_some_and(|link| link.up && !is_inner(link))
        })
    }

    /// As `ip route` shows it.
    pub fn describe_route(&self, route: &Route) -> String {
        let device = route
            .link
            .map(|link| format!(" dev {}", self.link_name(link)));
        let protocol = match route.protocol {
            RTPROT_BOOT => String::new(),
            RTPROT_KERNEL => " proto kernel".to_owned(),
            RTPROT_STATIC => " proto static".to_owned(),
            BIRD_ROUTE => " proto bird".to_owned(),
            number => format!(" proto {number}"),
        };
        format!("{route}{}{protocol}", device.unwrap_or_default())
    }

    pub fn describe_address(&self, address: &Address) -> String {
        format!("{} dev {}", address.network, self.link_name(address.link))
    }
}
