//! Following Liqo's objects, and writing the corrections that the loop asks for.

mod lists;
pub mod parse;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::Arc;

use futures_util::future::{join_all, pending};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::runtime::watcher;
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use serde_json::{Map, json};
use tokio::sync::watch;

use self::lists::{Listed, Lists};
use super::client::{CONFLICT, Failure, Retry, ask};
use super::inputs::{Known, Request};
use super::watch::follow;
use crate::reconcile::liqo::Correction;
use crate::runner::Channels;

const ACTIVE_GATEWAYS: &str = "networking.liqo.io/component=gateway,networking.liqo.io/active=true";
const NODE_LABEL: &str = "networking.liqo.io/internal-node-name";

/// Asks nothing of the API server while `liqo.enabled` is off.
pub async fn run(client: Client, node: String, channels: Channels, known: watch::Sender<Known>) {
    let mut config = channels.config.clone();
    while config.wait_for(|config| config.liqo.enabled).await.is_ok() {
        let follower = Follower {
            client: &client,
            node: &node,
            known: &known,
            lists: watch::Sender::default(),
        };
        let disabled = async { drop(config.wait_for(|config| !config.liqo.enabled).await) };
        tokio::select! {
            () = follower.follow_own() => {}
            () = follower.follow_hosted() => {}
            () = follower.pass_on() => {}
            () = follower.write_corrections(&channels) => return,
            () = disabled => {}
        }
        known.send_modify(|known| {
            known.liqo = None;
            known.forget(|request| matches!(request, Request::Liqo(_) | Request::LiqoMembers(_)));
        });
    }
}

struct Follower<'a> {
    client: &'a Client,
    node: &'a str,
    known: &'a watch::Sender<Known>,
    lists: watch::Sender<Lists>,
}

impl Follower<'_> {
    /// What every node follows. It grows with the peerings, not with the cluster.
    async fn follow_own(&self) {
        let (all, request) = (watcher::Config::default, Request::Liqo);
        tokio::join!(
            self.keep(
                request("InternalNode"),
                self.api("InternalNode", None),
                all().fields(&format!("metadata.name={}", self.node)),
                parse::internal_node,
                |lists| &mut lists.own,
            ),
            self.keep(
                request("GeneveTunnel"),
                self.api("GeneveTunnel", None),
                all().labels(&format!("{NODE_LABEL}={}", self.node)),
                parse::geneve_tunnel,
                |lists| &mut lists.own_tunnels,
            ),
            self.keep(
                request("InternalFabric"),
                self.api("InternalFabric", None),
                all(),
                parse::internal_fabric,
                |lists| &mut lists.fabrics,
            ),
            self.keep(
                request("Pod"),
                Api::all(self.client.clone()),
                all().labels(ACTIVE_GATEWAYS).fields("status.phase=Running"),
                parse::gateway,
                |lists| &mut lists.gateways,
            ),
        );
    }

    /// Follows every node's objects for as long as a gateway runs here.
    async fn follow_hosted(&self) {
        let hosted = |known: &Known| known.liqo.as_deref().map(lists::hosted).unwrap_or_default();
        let mut known = self.known.subscribe();
        loop {
            let namespaces = hosted(&known.borrow());
            let moved = async { drop(known.wait_for(|known| hosted(known) != namespaces).await) };
            tokio::select! {
                () = self.follow_members(&namespaces) => {}
                () = moved => {}
            }
            self.lists
                .send_modify(|lists| (lists.nodes, lists.tunnels) = Default::default());
            self.known.send_modify(|known| {
                known.forget(|request| matches!(request, Request::LiqoMembers(_)));
            });
        }
    }

    async fn follow_members(&self, namespaces: &BTreeSet<String>) {
        if namespaces.is_empty() {
            return pending().await;
        }
        let tunnels = namespaces.iter().map(|namespace| {
            self.keep(
                Request::LiqoMembers(Some(namespace.clone())),
                self.api("GeneveTunnel", Some(namespace)),
                watcher::Config::default(),
                parse::geneve_tunnel,
                |lists| lists.tunnels.entry(namespace.clone()).or_default(),
            )
        });
        let nodes = self.keep(
            Request::LiqoMembers(None),
            self.api("InternalNode", None),
            watcher::Config::default(),
            parse::internal_node,
            |lists| &mut lists.nodes,
        );
        tokio::join!(nodes, join_all(tunnels));
    }

    /// Keeps one list up to date. Through an outage it stays as last seen.
    async fn keep<K, T>(
        &self,
        request: Request,
        api: Api<K>,
        filter: watcher::Config,
        summarise: fn(&K) -> Option<T>,
        place: impl Fn(&mut Lists) -> &mut Listed<T>,
    ) where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
        T: Clone + PartialEq,
    {
        follow(api, filter, summarise, |news| {
            let kept = news.map(|all| {
                self.lists
                    .send_modify(|lists| *place(lists) = Some(all.clone()))
            });
            self.note(request.clone(), kept.err());
        })
        .await;
    }

    async fn pass_on(&self) {
        let mut lists = self.lists.subscribe();
        while lists.changed().await.is_ok() {
            let objects = lists.borrow_and_update().join(self.node).map(Arc::new);
            self.known.send_modify(|known| known.liqo = objects);
        }
    }

    /// Returns when the loop has ended.
    async fn write_corrections(&self, channels: &Channels) {
        let (mut status, mut retry) = (channels.status.clone(), Retry::default());
        loop {
            let asked = status.borrow_and_update().facts.liqo.correction.clone();
            let failure = match &asked {
                Some(correction) => self.write(correction).await.err(),
                None => None,
            };
            // After a conflict the watch brings the newer object, and the loop decides afresh.
            let failure = failure.filter(|failure| failure.code() != Some(CONFLICT));
            self.note(Request::Liqo("status"), failure.clone());
            if failure.is_some() {
                retry.pause().await;
                continue;
            }
            retry = Retry::default();
            let changed = status.wait_for(|status| status.facts.liqo.correction != asked);
            if changed.await.is_err() {
                return;
            }
        }
    }

    async fn write(&self, correction: &Correction) -> Result<(), Failure> {
        let sources = correction.sources.iter();
        let sources: Map<_, _> = sources
            .map(|(side, ip)| (side.to_string(), json!(ip)))
            .collect();
        let patch = Patch::Merge(json!({
            "metadata": {"resourceVersion": correction.version},
            "status": {"nodeIP": sources},
        }));
        let (api, params) = (self.api("InternalNode", None), PatchParams::default());
        ask(api.patch_status(self.node, &params, &patch))
            .await
            .map(drop)
    }

    fn note(&self, request: Request, failure: Option<Failure>) {
        self.known
            .send_if_modified(|known| known.note(request, failure));
    }

    fn api(&self, kind: &str, namespace: Option<&str>) -> Api<DynamicObject> {
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(
            "networking.liqo.io",
            "v1beta1",
            kind,
        ));
        match namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &kind),
            None => Api::all_with(self.client.clone(), &kind),
        }
    }
}
