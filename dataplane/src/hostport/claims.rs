//! Who wins each port, and the elements that say so.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use berth_conflist::entry::{Mapping, Masquerade, Policy};
use ipnetwork::IpNetwork;

use super::layout;
use super::slot::{Port, Slot, encode_target};
use crate::netlink::Family;
use crate::netlink::nft::{Element, Value};

/// The hostPorts that one attachment asks for.
#[derive(Clone, Copy, Debug)]
pub struct Claim<'a> {
    /// Goes in the comment of each element, so that the kernel alone says whose it is.
    pub owner: &'a str,
    /// The first of each family is the target.
    pub addresses: &'a [IpNetwork],
    pub mappings: &'a [Mapping],
    pub policy: &'a Policy,
}

/// The claim that has a port, by its index, and where the port leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Winner {
    pub claim: usize,
    pub target: SocketAddr,
}

impl Claim<'_> {
    /// Each port that the claim names, in the order of its mappings.
    pub fn ports(&self) -> impl DoubleEndedIterator<Item = (Port, SocketAddr)> {
        let pods = Family::BOTH
            .into_iter()
            .filter_map(|family| Some((family, self.address(family)?)));
        pods.flat_map(|(family, pod)| {
            self.mappings.iter().filter_map(move |mapping| {
                Some((
                    Port::of(mapping, family)?,
                    SocketAddr::new(pod.ip(), mapping.container_port),
                ))
            })
        })
    }

    fn address(&self, family: Family) -> Option<IpNetwork> {
        self.addresses
            .iter()
            .copied()
            .find(|address| Family::of(address.ip()) == family)
    }
}

/// On each address the newest claim wins; `claims` are oldest first. Within a claim, a mapping
/// for one address beats one for all, and the first of two alike beats the second.
pub fn winners(claims: &[Claim<'_>]) -> BTreeMap<Port, Winner> {
    let mut winners = BTreeMap::new();
    for (index, claim) in claims.iter().enumerate() {
        for (port, target) in claim.ports().rev() {
            winners.insert(
                port,
                Winner {
                    claim: index,
                    target,
                },
            );
        }
    }
    // A port on every address sorts just before the same port on single addresses.
    let mut widest = None;
    winners.retain(|port, winner| {
        if port.address.is_none() {
            widest = Some((*port, winner.claim));
        }
        widest.is_none_or(|(wide, claim)| wide != port.on_every_address() || claim <= winner.claim)
    });
    winners
}

/// What the table must hold for some claims.
#[derive(Debug, Default)]
pub(super) struct Wanted<'a> {
    pub elements: BTreeMap<Slot, Element>,
    pub policies: Vec<&'a Policy>,
    pub subnets: BTreeSet<IpNetwork>,
}

impl<'a> Wanted<'a> {
    pub fn of(claims: &[Claim<'a>]) -> Self {
        let mut wanted = Self::default();
        let verdicts: Vec<_> = claims
            .iter()
            .map(|claim| layout::verdict(claim.policy))
            .collect();
        let element = |claim: usize, value| Element {
            value,
            comment: Some(claims[claim].owner.to_owned()),
            expiring: false,
        };
        let mut served = BTreeSet::new();
        for (port, Winner { claim, target }) in winners(claims) {
            wanted.elements.extend([
                (
                    Slot::Policy(port),
                    element(claim, Value::Verdict(verdicts[claim].clone())),
                ),
                (
                    Slot::Target(port),
                    element(claim, Value::Data(encode_target(target))),
                ),
            ]);
            served.insert((claim, port.family));
        }
        for (index, family) in served {
            let claim = &claims[index];
            wanted.policies.push(claim.policy);
            let Some(pod) = claim
                .address(family)
                .filter(|_| claim.policy.masquerade == Masquerade::Near)
            else {
                continue;
            };
            if pod == IpNetwork::from(pod.ip()) {
                wanted
                    .elements
                    .insert(Slot::Hairpin(pod.ip()), element(index, Value::Nothing));
            } else {
                wanted
                    .subnets
                    .extend(IpNetwork::new(pod.network(), pod.prefix()));
            }
        }
        wanted
    }
}
