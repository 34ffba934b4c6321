//! Reads as little of the table as a goal needs, so that a pod's cost does not grow with the node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use super::claims::Wanted;
use super::layout::{self, Loopback};
use super::plan::target_of;
use super::slot::{Port, Role, Slot};
use super::{Held, Reach, TABLE};
use crate::netlink::nft::{Element, Extent, Layout};
use crate::netlink::{Family, Kernel, NetfilterSocket, Result, RouteSocket};

/// Where kube-proxy parks Service addresses in IPVS mode.
pub const IPVS_LINK: &str = "kube-ipvs0";
/// Asking for more ports than this costs what listing a full node's does.
const MOST_QUESTIONS: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Observed {
    pub layout: Option<Layout>,
    pub elements: BTreeMap<Slot, Element>,
    pub services: BTreeSet<IpAddr>,
}

pub(super) fn observe(
    kernel: &mut Kernel,
    wanted: &Wanted<'_>,
    reach: &Reach<'_>,
) -> Result<Observed> {
    let mut observed = Observed::default();
    let is_releasing = wanted.elements.is_empty() && matches!(reach, Reach::Owner { .. });
    if !is_releasing {
        observed.services = service_addresses(&mut kernel.routes)?;
    }
    let socket = kernel.netfilter()?;
    if !is_releasing {
        let table = layout::table(
            Loopback::Hidden,
            wanted.policies.iter().copied(),
            &wanted.subnets,
        );
        let extent = if matches!(reach, Reach::Node { .. }) {
            Extent::Exactly
        } else {
            Extent::AtLeast
        };
        observed.layout = socket.layout(&table, extent)?;
        if observed.layout.is_none() {
            return Ok(observed);
        }
    }
    let held = match reach {
        Reach::Owner {
            held: Held::Nothing,
            ..
        } => Wanted::default(),
        Reach::Owner {
            held: Held::Claim(claim),
            ..
        } => Wanted::of(&[*claim]),
        Reach::Owner {
            held: Held::Unknown,
            ..
        }
        | Reach::Node { .. } => {
            for family in Family::BOTH {
                observed.list(socket, &Role::ALL, family)?;
            }
            return Ok(observed);
        }
    };
    observed.get(socket, wanted.elements.keys().chain(held.elements.keys()))?;
    for family in Family::BOTH {
        let ports = wanted.elements.keys().filter_map(|slot| match slot {
            Slot::Target(port) if port.family == family => Some(*port),
            _ => None,
        });
        observed.find_rivals(socket, family, &Vec::from_iter(ports))?;
        if !observed.services.is_empty() {
            observed.list(socket, &[Role::Spared], family)?;
        }
    }
    Ok(observed)
}

/// Each port that the maps translate, and where to.
pub fn translations(kernel: &mut Kernel) -> Result<Vec<(Port, SocketAddr)>> {
    let mut observed = Observed::default();
    for family in Family::BOTH {
        observed.list(kernel.netfilter()?, &Role::ALL, family)?;
    }
    let target = |(slot, element): (&Slot, &Element)| match slot {
        Slot::Target(port) if observed.elements.contains_key(&Slot::Policy(*port)) => {
            Some((*port, target_of(element)?))
        }
        _ => None,
    };
    Ok(observed.elements.iter().filter_map(target).collect())
}

impl Observed {
    pub fn get<'a>(
        &mut self,
        socket: &mut NetfilterSocket,
        slots: impl IntoIterator<Item = &'a Slot>,
    ) -> Result<()> {
        let mut keys = BTreeMap::<_, Vec<_>>::new();
        for slot in slots {
            keys.entry(slot.place()).or_default().push(slot.key());
        }
        for ((role, family), keys) in keys {
            self.note(
                role,
                family,
                socket.elements_at(TABLE, role.name(family), &keys)?,
            );
        }
        Ok(())
    }

    /// The claims on one address that those of `ports` which are on every address would evict.
    fn find_rivals(
        &mut self,
        socket: &mut NetfilterSocket,
        family: Family,
        ports: &[Port],
    ) -> Result<()> {
        if ports.is_empty() {
            return Ok(());
        }
        self.list(socket, &[Role::HostIps], family)?;
        let named = self.elements.keys().filter_map(|slot| match slot {
            Slot::HostIp(address) if Family::of(*address) == family => Some(*address),
            _ => None,
        });
        let named: Vec<_> = named.filter(|address| !address.is_unspecified()).collect();
        let wide = ports.iter().filter(|port| port.address.is_none());
        let rivals = wide.flat_map(|port| {
            (named.iter()).map(|address| Port {
                address: Some(*address),
                ..*port
            })
        });
        let rivals: Vec<_> = rivals.take(MOST_QUESTIONS + 1).collect();
        if rivals.len() > MOST_QUESTIONS || !self.elements.contains_key(&Slot::all_host_ips(family))
        {
            return self.list(socket, &[Role::ByAddress, Role::ToAddress], family);
        }
        let slots = rivals
            .iter()
            .flat_map(|port| [Slot::Policy(*port), Slot::Target(*port)]);
        self.get(socket, &Vec::from_iter(slots))
    }

    fn note(&mut self, role: Role, family: Family, elements: Vec<(Vec<u8>, Element)>) {
        let placed = |(key, element): (Vec<u8>, _)| Some((role.slot(family, &key)?, element));
        self.elements
            .extend(elements.into_iter().filter_map(placed));
    }

    fn list(&mut self, socket: &mut NetfilterSocket, roles: &[Role], family: Family) -> Result<()> {
        for role in roles {
            self.note(*role, family, socket.elements(TABLE, role.name(family))?);
        }
        Ok(())
    }
}

/// A Service on one of the node's own addresses must not cost that address all its hostPorts.
fn service_addresses(socket: &mut RouteSocket) -> Result<BTreeSet<IpAddr>> {
    let Some(ipvs) = socket.link_by_name(IPVS_LINK)? else {
        return Ok(BTreeSet::new());
    };
    let addresses = socket.addresses()?;
    let on_ipvs = |wanted: bool| -> BTreeSet<_> {
        let addresses = addresses
            .iter()
            .filter(|address| (address.link == ipvs.index) == wanted);
        addresses
            .filter(|address| !address.is_link_local())
            .map(|address| address.ip())
            .collect()
    };
    Ok(&on_ipvs(true) - &on_ipvs(false))
}
