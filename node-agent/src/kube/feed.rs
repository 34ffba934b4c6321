//! The watches of the agent's own Node and its targets' pods, and the way from them to the loop.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::future::{join_all, pending};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::watcher;
use kube::{Api, Client};
use tokio::sync::watch;

use super::client::{Failure, NOT_FOUND};
use super::fabric;
use super::inputs::{Known, Request, Wanted, wanted};
use super::marks::Marks;
use super::memory::{Label, Memory};
use super::objects::{self, alive};
use super::watch::follow;
use crate::config::Config;
use crate::runner::{Channels, ClusterInput};

/// The most pods of one target that a node probes.
const MAX_PODS: usize = 8;

#[derive(Clone)]
pub struct Feed {
    client: Client,
    node: String,
    config: watch::Receiver<Arc<Config>>,
    input: ClusterInput,
    known: watch::Sender<Known>,
}

impl Feed {
    pub fn new(
        client: Client,
        node: &str,
        channels: &Channels,
        known: watch::Sender<Known>,
    ) -> Self {
        Self {
            client,
            node: node.to_owned(),
            config: channels.config.clone(),
            input: channels.cluster.clone(),
            known,
        }
    }

    pub async fn run(self) {
        let fabrics = fabric::Watches {
            client: &self.client,
            node: &self.node,
            known: &self.known,
        };
        tokio::join!(
            self.follow_node(),
            self.follow_targets(),
            fabrics.run(self.config.clone()),
            self.pass_on()
        );
    }

    pub fn tell_loop(&self) {
        self.input.set(
            self.known
                .borrow()
                .cluster(&self.node, &self.config.borrow()),
        );
    }

    async fn pass_on(&self) {
        let mut known = self.known.subscribe();
        let mut saved = Memory::default();
        loop {
            let memory = known.borrow_and_update().memory.clone();
            if memory != saved {
                saved = memory;
                if let Err(error) = saved.save() {
                    tracing::warn!(%error, "cannot keep the mode label for the next start");
                }
            }
            self.tell_loop();
            if known.changed().await.is_err() {
                return;
            }
        }
    }

    async fn follow_node(&self) {
        let filter = watcher::Config::default().fields(&format!("metadata.name={}", self.node));
        let summarise = |node: &Node| Some(Marks::of(node));
        follow(Api::all(self.client.clone()), filter, summarise, |news| {
            self.known.send_modify(|known| {
                let failure = news.and_then(|nodes| {
                    known.marks = nodes.get(&self.node).cloned();
                    let marks = known.marks.as_ref().ok_or_else(|| Failure::Refused {
                        code: NOT_FOUND,
                        message: format!("there is no Node {}", self.node),
                    })?;
                    known.memory.label = marks.label.clone().map_or(Label::Absent, Label::Set);
                    Ok(())
                });
                known.note(Request::ReadNode, failure.err());
            });
        })
        .await;
    }

    async fn follow_targets(&self) {
        let mut config = self.config.clone();
        loop {
            let targets = wanted(&config.borrow_and_update());
            self.known.send_modify(|known| {
                known
                    .memory
                    .addresses
                    .retain(|name, _| targets.iter().any(|target| target.name == *name));
                known.forget(|request| matches!(request, Request::Target(_)));
            });
            let watches = async {
                join_all(targets.iter().map(|target| self.follow_target(target))).await;
                pending::<()>().await;
            };
            let changed = async {
                config
                    .wait_for(|config| wanted(config) != targets)
                    .await
                    .is_ok()
            };
            tokio::select! {
                () = watches => {}
                open = changed => if !open { return },
            }
        }
    }

    async fn follow_target(&self, target: &Wanted) {
        let api = Api::namespaced(self.client.clone(), &target.pods.namespace);
        let filter = watcher::Config::default()
            .labels(&target.pods.selector)
            .fields("status.phase=Running");
        follow(api, filter, addresses, |news| {
            self.known.send_modify(|known| {
                let failure = news.map(|pods| {
                    known
                        .memory
                        .addresses
                        .insert(target.name.clone(), choose(&self.node, pods));
                });
                known.note(Request::Target(target.name.clone()), failure.err());
            });
        })
        .await;
    }
}

/// A pod need not be ready: a gateway may wait for the very path that is being proven.
fn addresses(pod: &Pod) -> Option<Vec<IpAddr>> {
    Some(objects::addresses(alive(pod)?).collect())
}

/// The addresses of at most [`MAX_PODS`] pods. Each node ranks them differently, to spread the probes.
fn choose(node: &str, pods: &BTreeMap<String, Vec<IpAddr>>) -> Vec<IpAddr> {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    let mut ranked: Vec<_> = pods.iter().collect();
    ranked.sort_by_cached_key(|(name, _)| hasher.hash_one((node, name)));
    let mut chosen: Vec<IpAddr> = ranked
        .into_iter()
        .take(MAX_PODS)
        .flat_map(|(_, ips)| ips)
        .copied()
        .collect();
    chosen.sort();
    chosen.dedup();
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_pod_displaces_at_most_one_that_was_chosen() {
        let mut random = fastrand::Rng::with_seed(4);
        let mut pods = BTreeMap::new();
        let mut before = Vec::new();
        for count in 1..=200 {
            pods.insert(
                format!("dns-{}", random.u64(..)),
                vec![IpAddr::from([10, 0, 0, count])],
            );
            let after = choose("n1", &pods);
            assert_eq!(after.len(), MAX_PODS.min(count.into()));
            assert!(
                before
                    .iter()
                    .filter(|address| !after.contains(address))
                    .count()
                    <= 1
            );
            before = after;
        }
        assert_ne!(before, choose("n2", &pods));
    }
}
