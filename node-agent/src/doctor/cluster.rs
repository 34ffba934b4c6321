//! What the API server adds to a snapshot, where there are credentials for it.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node, Pod};
use kube::api::{DynamicObject, ListParams};
use kube::discovery::{Discovery, verbs};
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::yaml;
use crate::host::cidrs::Cidrs;
use crate::host::processes::flag;
use crate::kube::objects::{self, CALICO_POOLS, SERVICE_RANGES};
use crate::kube::{Failure, ask, each};
use crate::leftovers::Observed;

/// A node with a network fault often cannot reach the API server, and the rest must not wait long for it.
const PATIENCE: Duration = Duration::from_secs(10);
const VIRTUAL: [(&str, &str); 2] = [
    ("liqo.io/type", "virtual-node"),
    ("type", "virtual-kubelet"),
];
const LIQO_GROUPS: [&str; 7] = [
    "networking.liqo.io",
    "ipam.liqo.io",
    "offloading.liqo.io",
    "authentication.liqo.io",
    "core.liqo.io",
    "net.liqo.io",
    "discovery.liqo.io",
];

pub struct Cluster {
    nodes: Vec<Member>,
    /// Pod and service ranges as comma-separated lists, each pair with its source.
    ranges: Vec<[String; 3]>,
    /// The pods on virtual nodes.
    pub virtual_pods: Result<Vec<Pod>, Failure>,
    pub liqo: Result<Liqo, Failure>,
}

struct Member {
    name: String,
    addresses: Vec<IpAddr>,
    is_virtual: bool,
    /// The arguments of a k3s or RKE2 server, with the annotation that has them.
    server: Option<(&'static str, Vec<String>)>,
}

/// Empty where Liqo's kinds are not installed.
#[derive(Default)]
pub struct Liqo {
    pub objects: Vec<LiqoObject>,
    pub namespaces: Vec<Namespace>,
    pub controller_runs: bool,
}

pub struct LiqoObject {
    /// As `kubectl` takes it: `ips.ipam.liqo.io`.
    pub resource: String,
    pub name: String,
    pub namespace: Option<String>,
    pub finalizers: Vec<String>,
    /// How many seconds ago its deletion was asked for.
    pub deleting_for: Option<i64>,
}

impl Cluster {
    /// Call this before entering the host's root: the credentials are the caller's own.
    pub fn read() -> Result<Self, String> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(|error| error.to_string())?;
        let read = async {
            // A parser's message could quote the kubeconfig.
            let client = crate::kube::client()
                .await
                .map_err(|_| "no usable Kubernetes credentials; set KUBECONFIG")?;
            Self::ask(client)
                .await
                .map_err(|failure| failure.to_string())
        };
        let answer = runtime.block_on(async { tokio::time::timeout(PATIENCE, read).await });
        runtime.shutdown_background();
        answer.unwrap_or_else(|_| {
            Err(format!(
                "the API server did not answer in {} s",
                PATIENCE.as_secs()
            ))
        })
    }

    async fn ask(client: Client) -> Result<Self, Failure> {
        let mut nodes = Vec::new();
        each(Api::all(client.clone()), ListParams::default(), |node| {
            nodes.push(Member::of(&node))
        })
        .await?;
        let (ranges, virtual_pods, liqo) = tokio::join!(
            ranges(&client),
            virtual_pods(&client, &nodes),
            Liqo::ask(&client)
        );
        Ok(Self {
            nodes,
            ranges,
            virtual_pods,
            liqo,
        })
    }

    /// A kubeconfig may be another cluster's, whose ranges would mislead.
    pub fn holding(self, node: &Observed) -> Result<Self, String> {
        let is_here = |member: &Member| {
            node.addresses
                .iter()
                .any(|address| member.addresses.contains(&address.ip()))
        };
        match self.nodes.iter().any(is_here) {
            true => Ok(self),
            false => Err(
                "the credentials are for a cluster in which no Node has an address of this host"
                    .to_owned(),
            ),
        }
    }

    pub fn add_ranges(&self, cidrs: &mut Cidrs) {
        for [pods, services, source] in &self.ranges {
            cidrs.pods.add(Some(pods), source);
            cidrs.services.add(Some(services), source);
        }
        for member in &self.nodes {
            if let Some((annotation, words)) = &member.server {
                let source = format!("{annotation} of Node {}", member.name);
                cidrs.add_rancher_server(
                    |name| flag(words.iter().map(String::as_str), name),
                    &source,
                );
            }
        }
    }
}

impl Member {
    fn of(node: &Node) -> Self {
        let addresses = node
            .status
            .iter()
            .flat_map(|status| &status.addresses)
            .flatten();
        let server = ["k3s.io/node-args", "rke2.io/node-args"]
            .into_iter()
            .find_map(|key| {
                let words: Vec<String> = serde_json::from_str(node.annotations().get(key)?).ok()?;
                (words.first()? == "server").then_some((key, words))
            });
        Self {
            name: node.name_any(),
            addresses: addresses
                .filter_map(|each| each.address.parse().ok())
                .collect(),
            is_virtual: VIRTUAL
                .iter()
                .any(|(key, value)| node.labels().get(*key).is_some_and(|found| found == value)),
            server,
        }
    }
}

async fn list<K: Clone + DeserializeOwned + Debug>(
    api: Api<K>,
    params: ListParams,
) -> Result<Vec<K>, Failure> {
    let mut found = Vec::new();
    each(api, params, |object| found.push(object)).await?;
    Ok(found)
}

/// A source that is absent or forbidden adds nothing; a range that stays unknown is reported as that.
async fn ranges(client: &Client) -> Vec<[String; 3]> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let mut found = Vec::new();
    for (holder, column) in [(CALICO_POOLS, 0), (SERVICE_RANGES, 1)] {
        let listed = list(holder.api(client), ListParams::default()).await;
        for object in listed.unwrap_or_default() {
            for cidr in objects::ranges(&object) {
                let source = format!("{} {}", holder.kind, object.name_any());
                let mut row = [String::new(), String::new(), source];
                row[column] = cidr.to_string();
                found.push(row);
            }
        }
    }
    let kubeadm =
        ask(Api::<ConfigMap>::namespaced(client.clone(), "kube-system").get("kubeadm-config"))
            .await;
    let config = kubeadm
        .ok()
        .and_then(|map| yaml::foreign::<Value>(map.data?.get("ClusterConfiguration")?));
    found.extend(config.map(|config| {
        let networking = &config["networking"];
        [
            text(&networking["podSubnet"]),
            text(&networking["serviceSubnet"]),
            "ConfigMap kubeadm-config".to_owned(),
        ]
    }));
    found
}

async fn virtual_pods(client: &Client, nodes: &[Member]) -> Result<Vec<Pod>, Failure> {
    let mut pods = Vec::new();
    for node in nodes.iter().filter(|node| node.is_virtual) {
        let on_it = ListParams::default().fields(&format!("spec.nodeName={}", node.name));
        pods.extend(list(Api::<Pod>::all(client.clone()), on_it).await?);
    }
    Ok(pods)
}

impl Liqo {
    async fn ask(client: &Client) -> Result<Self, Failure> {
        let discovery = ask(Discovery::new(client.clone()).filter(&LIQO_GROUPS).run()).await?;
        let (mut liqo, mut seen) = (Self::default(), BTreeSet::new());
        let now = k8s_openapi::jiff::Timestamp::now().as_second();
        for (kind, capabilities) in discovery
            .groups_alphabetical()
            .iter()
            .flat_map(|group| group.resources_by_stability())
        {
            let resource = format!("{}.{}", kind.plural, kind.group);
            if !capabilities.supports_operation(verbs::LIST) || !seen.insert(resource.clone()) {
                continue;
            }
            let note = |object: DynamicObject| {
                liqo.objects.push(LiqoObject {
                    resource: resource.clone(),
                    name: object.name_any(),
                    namespace: object.namespace(),
                    finalizers: object.finalizers().to_vec(),
                    deleting_for: object
                        .metadata
                        .deletion_timestamp
                        .map(|asked| now - asked.0.as_second()),
                });
            };
            each(
                Api::all_with(client.clone(), &kind),
                ListParams::default(),
                note,
            )
            .await?;
        }
        if !seen.is_empty() {
            liqo.namespaces = list(Api::all(client.clone()), ListParams::default()).await?;
            let labels = "app.kubernetes.io/part-of=liqo,app.kubernetes.io/name=controller-manager";
            let controllers = list(
                Api::<Deployment>::all(client.clone()),
                ListParams::default().labels(labels),
            )
            .await?;
            liqo.controller_runs = controllers
                .into_iter()
                .any(|each| each.status.and_then(|status| status.ready_replicas) > Some(0));
        }
        Ok(liqo)
    }
}
