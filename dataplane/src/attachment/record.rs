//! What berth wants for one link of one sandbox.

use std::fmt;
use std::hash::Hasher;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use berth_conflist::cache::{Cached, Pod};
use berth_conflist::entry::{Entry, Mapping, Policy, Route};
use berth_conflist::result::CniResult;
use serde::{Deserialize, Serialize};

use crate::hostport::Claim;
use crate::net::host_side::HostSide;
use crate::sandbox::Sandbox;

/// As much of a container's id as `crictl` shows.
const SHOWN_ID_CHARS: usize = 13;

/// Names an attachment in files and rules, whatever text its container and link have for names.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner(String);

impl Owner {
    pub fn of(container: &str, ifname: &str) -> Self {
        let mut digest = fnv::FnvHasher::default();
        digest.write([container, ifname].join("\0").as_bytes());
        let shown = container
            .chars()
            .filter(char::is_ascii_alphanumeric)
            .take(SHOWN_ID_CHARS);
        Self(format!(
            "{}-{:016x}",
            shown.collect::<String>(),
            digest.finish()
        ))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The part that tells owners apart.
    pub fn digest(&self) -> &str {
        self.0.rsplit('-').next().unwrap_or_default()
    }
}

/// One ADD, as the runtime gave it to the plugin or as its cache remembers it.
pub struct Request<'a> {
    pub container: &'a str,
    pub ifname: &'a str,
    pub netns: Option<PathBuf>,
    pub network: &'a str,
    pub pod: Option<Pod>,
    pub result: &'a CniResult,
    pub mappings: Vec<Mapping>,
}

impl<'a> From<&'a Cached> for Request<'a> {
    fn from(cached: &'a Cached) -> Self {
        Self {
            container: &cached.container_id,
            ifname: &cached.ifname,
            netns: cached.netns.as_ref().map(PathBuf::from),
            network: &cached.network,
            pod: cached.pod.clone(),
            result: &cached.result,
            mappings: cached.mappings.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub owner: Owner,
    pub container: String,
    pub network: String,
    pub pod: Option<Pod>,
    pub sandbox: Sandbox,
    pub gateways: Vec<IpAddr>,
    pub host_side: Option<HostSide>,
    pub routes: Vec<Route>,
    pub mappings: Vec<Mapping>,
    pub policy: Policy,
    /// When the ports were claimed, on the boot clock.
    pub claimed: Duration,
    /// Whether portmap has been run for the pod, so that its DEL is portmap's business too.
    pub portmap_ran: bool,
}

impl Record {
    pub fn new(request: Request<'_>, entry: &Entry) -> Self {
        let Request {
            container,
            ifname,
            result,
            ..
        } = request;
        let mut record = Self {
            owner: Owner::of(container, ifname),
            container: container.to_owned(),
            network: request.network.to_owned(),
            pod: request.pod,
            sandbox: Sandbox {
                netns: request.netns,
                ifname: ifname.to_owned(),
                addresses: result.pod_ips(ifname).map(|ip| ip.address).collect(),
                host_links: result.host_links().map(str::to_owned).collect(),
            },
            gateways: result.pod_ips(ifname).filter_map(|ip| ip.gateway).collect(),
            host_side: HostSide::of(result, ifname, entry.gate.primary),
            routes: Vec::new(),
            mappings: request.mappings,
            policy: entry.policy.clone(),
            claimed: Duration::ZERO,
            portmap_ran: false,
        };
        record.routes = record.applicable(&entry.routes);
        record
    }

    /// The routes in families that the pod has.
    pub fn applicable(&self, routes: &[Route]) -> Vec<Route> {
        let applies = |route: &Route| {
            self.sandbox
                .ips()
                .any(|ip| ip.is_ipv4() == route.dst.is_ipv4())
        };
        routes.iter().copied().filter(applies).collect()
    }

    pub fn claim(&self) -> Claim<'_> {
        Claim {
            owner: self.owner.as_str(),
            addresses: &self.sandbox.addresses,
            mappings: &self.mappings,
            policy: &self.policy,
        }
    }
}

/// The object of a finding.
impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pod {
            Some(pod) => write!(f, "pod {}/{}", pod.namespace, pod.name),
            None => write!(f, "container {:.SHOWN_ID_CHARS$}", self.container),
        }
    }
}
