//! The planner against a table in memory. Packets test the real one.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use berth_conflist::entry::{Mapping, Policy, Protocol};
use ipnetwork::IpNetwork;

use super::slot::{Role, Slot, decode_target};
use super::*;
use crate::netlink::Family;
use crate::netlink::nft::{Element, Value};

const NODE: [&str; 2] = ["192.0.2.1", "192.0.2.2"];

struct Pod {
    owner: String,
    addresses: Vec<IpNetwork>,
    mappings: Vec<Mapping>,
    policy: Policy,
}

impl Pod {
    fn random(number: usize, random: &mut fastrand::Rng) -> Self {
        let mappings = (0..random.usize(1..4)).map(|_| Mapping {
            host_port: random.u16(1..3),
            container_port: 80,
            protocol: Protocol::Udp,
            host_ip: random
                .choice([NODE[0], NODE[1], "0.0.0.0", ""])
                .unwrap()
                .parse()
                .ok(),
        });
        Self {
            owner: format!("pod{number}"),
            addresses: vec![
                format!("10.0.{}.{}/32", number / 250, number % 250)
                    .parse()
                    .unwrap(),
            ],
            mappings: mappings.collect(),
            policy: Policy::default(),
        }
    }

    fn claim(&self) -> Claim<'_> {
        Claim {
            owner: &self.owner,
            addresses: &self.addresses,
            mappings: &self.mappings,
            policy: &self.policy,
        }
    }

    fn asks_for(&self, address: IpAddr, port: u16) -> bool {
        let covers = |given: IpAddr| given == address || given.is_unspecified();
        (self.mappings.iter())
            .any(|mapping| mapping.host_port == port && mapping.host_ip.is_none_or(covers))
    }
}

#[derive(Default)]
struct Table(BTreeMap<Slot, Element>);

impl Table {
    fn converge(&mut self, claims: &[Claim<'_>], reach: &Reach<'_>) -> Plan {
        let observed = Observed {
            elements: self.0.clone(),
            ..Observed::default()
        };
        let plan = plan::plan(&Wanted::of(claims), reach, &observed, Loopback::Hidden);
        let slot = |set: &str, key: &[u8]| {
            let role = Role::ALL
                .into_iter()
                .find(|role| role.name(Family::V4) == set);
            role.unwrap().slot(Family::V4, key).unwrap()
        };
        for change in &plan.changes {
            match change {
                Change::DeleteElements(set, keys) => {
                    assert!(
                        keys.iter()
                            .all(|key| self.0.remove(&slot(set, key)).is_some())
                    );
                }
                Change::AddElements(set, added) => {
                    assert!(
                        added
                            .iter()
                            .all(|(key, new)| self.0.insert(slot(set, key), new.clone()).is_none())
                    );
                }
                _ => {}
            }
        }
        plan
    }

    fn target(&self, address: IpAddr, number: u16) -> Option<SocketAddr> {
        let port = Port {
            family: Family::V4,
            protocol: Protocol::Udp,
            number,
            address: Some(address),
        };
        let found = [port, port.on_every_address()]
            .into_iter()
            .find_map(|port| self.0.get(&Slot::Target(port)));
        let Value::Data(bytes) = &found?.value else {
            panic!()
        };
        decode_target(bytes)
    }

    fn assert_newest_wins(&self, pods: &[Pod]) {
        for address in NODE.map(|address| address.parse().unwrap()) {
            for port in 1..3 {
                let newest = pods.iter().rfind(|pod| pod.asks_for(address, port));
                let target = self.target(address, port).map(|target| target.ip());
                assert_eq!(target, newest.map(|pod| pod.addresses[0].ip()));
            }
        }
    }
}

#[test]
fn every_address_and_port_leads_to_its_newest_claim() {
    let node = Reach::Node {
        is_stranger: &|_, _| false,
    };
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut table, mut pods) = (Table::default(), Vec::new());
        for number in 0..50 {
            if pods.is_empty() || random.bool() {
                let pod = Pod::random(number, &mut random);
                table.converge(
                    &[pod.claim()],
                    &Reach::Owner {
                        owner: &pod.owner,
                        held: Held::Nothing,
                    },
                );
                pods.push(pod);
                table.assert_newest_wins(&pods);
            } else {
                let pod = pods.remove(random.usize(..pods.len()));
                let mut others = table.0.clone();
                others.retain(|_, element| element.comment.as_ref() != Some(&pod.owner));
                table.converge(
                    &[],
                    &Reach::Owner {
                        owner: &pod.owner,
                        held: Held::Unknown,
                    },
                );
                assert_eq!(table.0, others);
            }
            table.0.retain(|_, _| random.u8(..10) > 0);
            let claims: Vec<_> = pods.iter().map(Pod::claim).collect();
            table.converge(&claims, &node);
            table.assert_newest_wins(&pods);
            assert_eq!(table.converge(&claims, &node).wrong, BTreeMap::new());
        }
    }
}

#[test]
fn a_strangers_elements_are_neither_taken_nor_removed() {
    let mut random = fastrand::Rng::with_seed(3);
    let stranger = Pod::random(1, &mut random);
    let known = Pod {
        mappings: stranger.mappings.clone(),
        ..Pod::random(2, &mut random)
    };
    let mut table = Table::default();
    table.converge(
        &[stranger.claim()],
        &Reach::Owner {
            owner: "pod1",
            held: Held::Nothing,
        },
    );
    table.converge(
        &[known.claim()],
        &Reach::Node {
            is_stranger: &|owner, _| owner == "pod1",
        },
    );
    table.assert_newest_wins(&[known, stranger]);
}
