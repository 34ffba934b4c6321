//! What the fabrics need from Kubernetes: their gateways, the cluster's ranges and, on a gateway's
//! node alone, every node's end. With no fabric nothing is watched.

mod parse;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::future::{join_all, pending};
use kube::runtime::watcher;
use kube::{Api, Client};
use tokio::sync::watch;

use self::parse::{candidate, endpoints, member, peers, ranges};
use crate::config::{Config, Fabric};
use crate::kube::client::{Failure, NOT_FOUND, Retry, server_addresses};
use crate::kube::inputs::{Known, Request};
use crate::kube::objects::{CALICO_POOLS, RangeKind, SERVICE_RANGES};
use crate::kube::watch::follow;
use crate::reconcile::PodTarget;
use crate::reconcile::fabric::{Gateway, Input, Peer, Range};

/// The two ways to learn the API server's addresses, as keys among the remembered ranges.
const SERVER_URL: &str = "URL";
const SERVER_ENDPOINTS: &str = "EndpointSlice";
const MAX_SERVERS: usize = 64;
const RANGE_KINDS: [RangeKind; 2] = [SERVICE_RANGES, CALICO_POOLS];

/// What the watches have said.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Heard {
    gateways: BTreeMap<String, Option<Gateway>>,
    peers: Option<Arc<[Peer]>>,
}

impl Known {
    /// The loop's input, and the targets whose paths lead to the gateways.
    pub(super) fn fabric_input(&self, node: &str, config: &Config) -> (Input, Vec<PodTarget>) {
        let Heard { gateways, peers } = self.fabric.clone();
        let targets = config.fabrics.iter().filter_map(|fabric| {
            Some(PodTarget {
                name: fabric.target(),
                probe: fabric.probe,
                addresses: gateways.get(&fabric.name)?.as_ref()?.addresses(),
            })
        });
        let targets = targets.collect();
        let ranges = RANGE_KINDS
            .iter()
            .map(|each| each.kind)
            .chain([SERVER_URL, SERVER_ENDPOINTS])
            .map(|key| self.memory.ranges.get(key).cloned());
        let input = Input {
            node: node.to_owned(),
            pod_cidrs: self.marks.as_ref().map(|marks| marks.pod_cidrs.clone()),
            ranges: ranges
                .collect::<Option<Vec<_>>>()
                .map(|lists| lists.concat()),
            gateways,
            peers,
        };
        (input, targets)
    }
}

pub struct Watches<'a> {
    pub client: &'a Client,
    pub node: &'a str,
    pub known: &'a watch::Sender<Known>,
}

impl Watches<'_> {
    pub async fn run(&self, mut config: watch::Receiver<Arc<Config>>) {
        let mut earlier = Vec::new();
        loop {
            let fabrics = config.borrow_and_update().fabrics.clone();
            self.known.send_modify(|known| {
                let is_kept = |name: &String| {
                    fabrics
                        .iter()
                        .any(|fabric| fabric.name == *name && earlier.contains(fabric))
                };
                known.fabric.gateways.retain(|name, _| is_kept(name));
                known.fabric.peers = None;
                known.forget(|request| matches!(request, Request::Fabric(_)));
            });
            let watches = async {
                if !fabrics.is_empty() {
                    tokio::join!(
                        join_all(fabrics.iter().map(|fabric| self.follow_gateway(fabric))),
                        join_all(RANGE_KINDS.iter().map(|kind| self.follow_ranges(kind))),
                        self.resolve_server(),
                        self.follow_servers(),
                        self.follow_peers_when_hosting(),
                    );
                }
                pending::<()>().await;
            };
            let changed = async {
                config
                    .wait_for(|config| config.fabrics != fabrics)
                    .await
                    .is_ok()
            };
            tokio::select! {
                () = watches => {}
                open = changed => if !open { return },
            }
            earlier = fabrics;
        }
    }

    async fn follow_gateway(&self, fabric: &Fabric) {
        let api = Api::namespaced(self.client.clone(), &fabric.gateway.namespace);
        let filter = (watcher::Config::default().labels(&fabric.gateway.selector))
            .fields("status.phase=Running");
        follow(
            api,
            filter,
            |pod| candidate(pod, fabric),
            |news| {
                self.known.send_modify(|known| {
                    let failure = news.map(|pods| {
                        // Of equals the first, by name, so that every node picks the same.
                        let oldest = pods.values().min_by_key(|(created, _)| created);
                        let oldest = oldest.map(|(_, gateway)| gateway.clone());
                        known.fabric.gateways.insert(fabric.name.clone(), oldest);
                    });
                    known.note(
                        Request::Fabric(format!("fabric {}", fabric.name)),
                        failure.err(),
                    );
                });
            },
        )
        .await;
    }

    async fn follow_ranges(&self, holder @ RangeKind { kind, what, .. }: &RangeKind) {
        follow(
            holder.api(self.client),
            watcher::Config::default(),
            |object| Some(ranges(object, what)),
            |news| {
                let news = match news {
                    Ok(objects) => Ok(objects.values().flatten().cloned().collect()),
                    Err(failure) if failure.code() == Some(NOT_FOUND) => Ok(Vec::new()),
                    Err(failure) => Err(failure),
                };
                self.known.send_modify(|known| {
                    let failure =
                        news.map(|ranges| known.memory.ranges.insert((*kind).to_owned(), ranges));
                    known.note(Request::Fabric(format!("{kind} objects")), failure.err());
                });
            },
        )
        .await;
    }

    async fn resolve_server(&self) {
        let mut retry = Retry::default();
        loop {
            let news = server_addresses().await;
            let is_resolved = news.is_ok();
            self.note_servers(SERVER_URL, news);
            if is_resolved {
                return;
            }
            retry.pause().await;
        }
    }

    /// What the `kubernetes` Service's address is translated to.
    async fn follow_servers(&self) {
        let api = Api::namespaced(self.client.clone(), "default");
        let filter = watcher::Config::default().fields("metadata.name=kubernetes");
        follow(api, filter, endpoints, |news| {
            let news = news.map(|slices| slices.values().flatten().copied().collect());
            self.note_servers(SERVER_ENDPOINTS, news);
        })
        .await;
    }

    fn note_servers(&self, key: &str, news: Result<Vec<IpAddr>, Failure>) {
        self.known.send_modify(|known| {
            let failure = news.map(|addresses| {
                remember(
                    known.memory.ranges.entry(key.to_owned()).or_default(),
                    &addresses,
                );
            });
            known.note(
                Request::Fabric(format!("the API server's {key}")),
                failure.err(),
            );
        });
    }

    async fn follow_peers_when_hosting(&self) {
        let request = || Request::Fabric("Node objects".to_owned());
        let mut known = self.known.subscribe();
        let hosts = |known: &Known| {
            known
                .fabric
                .gateways
                .values()
                .flatten()
                .any(|gateway| gateway.node == self.node)
        };
        while known.wait_for(hosts).await.is_ok() {
            let nodes = Api::all(self.client.clone());
            let watch = follow(nodes, watcher::Config::default(), member, |news| {
                self.known.send_modify(|known| {
                    let failure = news.map(|nodes| known.fabric.peers = Some(peers(nodes)));
                    known.note(request(), failure.err());
                });
            });
            let left = async { known.wait_for(|known| !hosts(known)).await.is_ok() };
            tokio::select! {
                () = watch => {}
                _ = left => {}
            }
            self.known.send_modify(|known| {
                known.fabric.peers = None;
                known.note(request(), None);
            });
        }
    }
}

/// Earlier addresses stay: a server takes its own off the list while it restarts.
fn remember(servers: &mut Vec<Range>, addresses: &[IpAddr]) {
    servers.retain(|server| !addresses.contains(&server.cidr.ip()));
    let present = addresses.iter().map(|&address| Range {
        cidr: address.into(),
        what: "the API server's address".to_owned(),
    });
    servers.splice(..0, present);
    servers.truncate(MAX_SERVERS);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_restarts_keeps_its_address_and_the_oldest_are_forgotten() {
        let address = |last| IpAddr::from([172, 20, 0, last]);
        let mut servers = Vec::new();
        for listed in [&[address(1)][..], &[], &[address(1)], &[]] {
            remember(&mut servers, listed);
            assert_eq!(servers.len(), 1);
        }
        (2..=200).for_each(|last| remember(&mut servers, &[address(last)]));
        assert_eq!(servers.len(), MAX_SERVERS);
        assert_eq!(servers[0].cidr.ip(), address(200));
    }
}
