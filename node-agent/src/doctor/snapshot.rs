//! Everything that the checks judge, read once.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::{fs, io};

use berth_conflist::entry::{Entry, Gate};
use berth_dataplane::STATE_DIR;
use berth_dataplane::attachment::{self, Record};
use berth_dataplane::hostport::{self, Reach};
use berth_dataplane::netlink::{self, Inventory, Lookup, RouteSocket};
use berth_dataplane::primary::{Pending, Signals};
use berth_dataplane::sandbox;
use ipnetwork::IpNetwork;

use super::cluster::Cluster;
use super::managers::Managers;
use crate::config::Flags;
use crate::host::cidrs::CidrFlags;
use crate::host::kernel::{self, Modules};
use crate::host::processes::Process;
use crate::host::sockets::{self, Listener};
use crate::host::tool;
use crate::leftovers::{Cni, Observed};
use crate::reconcile::paths::SourcesFile;
use crate::status;

const SETTINGS: [&str; 6] = [
    "net/ipv4/ip_forward",
    "net/ipv6/conf/all/forwarding",
    "net/bridge/bridge-nf-call-iptables",
    "net/netfilter/nf_conntrack_count",
    "net/netfilter/nf_conntrack_max",
    "net/ipv4/conf/all/rp_filter",
];
const LINK_SETTINGS: [&str; 2] = ["forwarding", "rp_filter"];
/// The pools whose destinations Calico does not masquerade.
const CALICO_POOLS: &str = "cali40all-ipam-pools";

pub struct Snapshot {
    pub node: Observed,
    /// What the gate would wait for.
    pub pending: Option<Pending>,
    /// The agent's published paths, each with the kernel's answer now.
    pub paths: Vec<(status::Path, Option<Lookup>)>,
    /// The plugins that the runtime would call and not find.
    pub missing_plugins: BTreeSet<String>,
    /// containerd's major and minor version, or why it is not known.
    pub containerd: Result<(u32, u32), String>,
    pub modules: io::Result<Modules>,
    /// By path under `/proc/sys`.
    pub settings: BTreeMap<String, u64>,
    /// What berth's table translates.
    pub translations: Result<Vec<Translation>, String>,
    /// The program behind each listener on a hostPort, by socket inode.
    pub listening: BTreeMap<u64, (String, u32)>,
    /// What listens inside the pods that have the port asked about, by pod.
    pub pod_listeners: BTreeMap<String, io::Result<Vec<Listener>>>,
    pub managers: Managers,
    pub calico: Calico,
    pub cluster: Result<Cluster, String>,
}

/// One hostPort rule.
#[derive(Clone, Debug, PartialEq)]
pub struct Translation {
    pub protocol: String,
    pub host_ip: Option<IpAddr>,
    pub host_port: u16,
    pub target: SocketAddr,
}

/// What calico-node says of itself.
#[derive(Default)]
pub struct Calico {
    /// It has been told how to choose the node's address.
    pub address_is_configured: bool,
    /// The address that it chose, as it told BIRD.
    pub router_id: Option<IpAddr>,
    /// Policy-routed networks that are in none of its pools.
    pub outside_pools: Vec<IpNetwork>,
}

impl Snapshot {
    pub fn take(
        flags: &Flags,
        cidr_flags: &CidrFlags,
        port: Option<u16>,
        cluster: Result<Cluster, String>,
    ) -> anyhow::Result<Self> {
        let mut node = Observed::look(flags, cidr_flags, None)?;
        let cluster = cluster.and_then(|cluster| cluster.holding(&node));
        if let Ok(cluster) = &cluster {
            cluster.add_ranges(&mut node.cidrs);
        }
        let mut socket = RouteSocket::open()?;
        let gate = gate(&node);
        let mut paths = Vec::new();
        for path in SourcesFile::new().read() {
            let lookup = path
                .destination
                .map(|destination| socket.lookup(destination))
                .transpose()?;
            paths.push((path, lookup.flatten()));
        }
        let per_link = node
            .links
            .values()
            .flat_map(|link| LINK_SETTINGS.map(|name| link_setting(&link.name, name)));
        let settings = SETTINGS.map(str::to_owned).into_iter().chain(per_link);
        Ok(Self {
            pending: Signals::observe(&gate, &mut socket)?.pending(&gate),
            paths,
            missing_plugins: missing_plugins(&node),
            containerd: containerd_version(&node.processes),
            modules: Modules::read(),
            settings: settings
                .filter_map(|path| Some((path.clone(), kernel::setting(&path)?)))
                .collect(),
            translations: translations().map_err(|error| error.to_string()),
            listening: listening(&node),
            pod_listeners: pod_listeners(&node, port),
            managers: Managers::read(&node),
            calico: Calico::read(&node),
            cluster,
            node,
        })
    }

    pub fn setting(&self, path: &str) -> Option<u64> {
        self.settings.get(path).copied()
    }

    pub fn link_setting(&self, link: &str, name: &str) -> Option<u64> {
        self.setting(&link_setting(link, name))
    }
}

pub fn link_setting(link: &str, name: &str) -> String {
    format!("net/ipv4/conf/{link}/{name}")
}

/// The live primary's gate, with the links that berth's entry waits for if that is in its chain.
fn gate(node: &Observed) -> Gate {
    let live = node.live(None);
    let active = node
        .active
        .as_ref()
        .filter(|active| live.is_some_and(|live| live.file == active.source));
    let entry = active.and_then(|active| Entry::parse(active.berth()?).ok());
    let own = entry.map(|entry| entry.gate).unwrap_or_default();
    Gate {
        primary: live.and_then(Cni::of).and_then(Cni::primary),
        wait_for: own.wait_for,
        // Where the entry names a primary, the plugin waits for the entry's file and no other.
        subnet_file: match own.primary {
            Some(_) => own.subnet_file,
            None => Some(node.subnet_file.clone()),
        },
        ..Gate::default()
    }
}

fn missing_plugins(node: &Observed) -> BTreeSet<String> {
    let first = node
        .configs
        .first()
        .into_iter()
        .flat_map(|config| &config.plugins);
    let entries = first.chain(node.active.iter().flat_map(|active| &active.plugins));
    let mut names = BTreeSet::new();
    for entry in entries {
        names.extend(
            [&entry["type"], &entry["ipam"]["type"]]
                .into_iter()
                .filter_map(|name| name.as_str()),
        );
        if entry["type"] == "flannel" {
            names.insert(entry["delegate"]["type"].as_str().unwrap_or("bridge"));
            names.insert(entry["ipam"]["type"].as_str().unwrap_or("host-local"));
        }
    }
    names
        .into_iter()
        .filter(|name| !name.is_empty() && node.folders.plugin(name).is_none())
        .map(str::to_owned)
        .collect()
}

/// Asks the installed program, never a running process's own: any pod can name a process containerd.
fn containerd_version(processes: &[Process]) -> Result<(u32, u32), String> {
    if let Some(other) = processes
        .iter()
        .find(|process| ["crio", "cri-dockerd"].contains(&process.name.as_str()))
    {
        return Err(format!("the CNI versions of {} are not known", other.name));
    }
    let programs = [
        "/var/lib/rancher/rke2/bin/containerd",
        "/var/lib/rancher/k3s/data/current/bin/containerd",
        "/snap/microk8s/current/bin/containerd",
        "containerd",
    ];
    let said = tool::run(&programs, &["--version"], "").map_err(|error| match error {
        tool::Error::Absent(_) => "containerd is not installed".to_owned(),
        other => other.to_string(),
    })?;
    let version = said.split_whitespace().find_map(|word| {
        let mut numbers = word.trim_start_matches('v').split('.').map(str::parse);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    });
    version.ok_or_else(|| "containerd did not say its version".to_owned())
}

/// An element of a map translates nothing while the chains that look it up are damaged.
fn translations() -> netlink::Result<Vec<Translation>> {
    let mut node = attachment::Node::open(Path::new(STATE_DIR))?;
    let records = node.records();
    let claims: Vec<_> = records.iter().map(Record::claim).collect();
    if hostport::plan(
        &mut node.kernel,
        &claims,
        &Reach::Node {
            is_stranger: &|_, _| true,
        },
    )?
    .rebuilds
    {
        return Ok(Vec::new());
    }
    let translation = |(port, target): (hostport::Port, _)| Translation {
        protocol: port.protocol.to_string(),
        host_ip: port.address,
        host_port: port.number,
        target,
    };
    Ok(hostport::translations(&mut node.kernel)?
        .into_iter()
        .map(translation)
        .collect())
}

fn pod_listeners(
    node: &Observed,
    port: Option<u16>,
) -> BTreeMap<String, io::Result<Vec<Listener>>> {
    let inside =
        |path: &Path| sandbox::within(path, sockets::listeners).map_err(io::Error::other)?;
    let pods = node.pods.iter().filter(|pod| {
        pod.mappings
            .iter()
            .any(|mapping| Some(mapping.host_port) == port)
    });
    pods.filter_map(|pod| Some((pod.name.clone(), inside(pod.netns.as_ref()?))))
        .collect()
}

fn listening(node: &Observed) -> BTreeMap<u64, (String, u32)> {
    let ports: BTreeSet<_> = node
        .pods
        .iter()
        .flat_map(|pod| &pod.mappings)
        .map(|mapping| mapping.host_port)
        .collect();
    let on_host_port = |listener: &&Listener| ports.contains(&listener.address.port());
    let sockets: BTreeMap<_, _> = node
        .listeners
        .iter()
        .filter(on_host_port)
        .map(|listener| (format!("socket:[{}]", listener.inode), listener.inode))
        .collect();
    let mut owners = BTreeMap::new();
    for process in node.processes.iter().filter(|_| !sockets.is_empty()) {
        let files = fs::read_dir(process.file("fd"))
            .into_iter()
            .flatten()
            .flatten();
        for target in files.filter_map(|file| fs::read_link(file.path()).ok()) {
            if let Some(&inode) = target.to_str().and_then(|target| sockets.get(target)) {
                owners.insert(inode, (process.name.clone(), process.pid));
            }
        }
    }
    owners
}

impl Calico {
    fn read(node: &Observed) -> Self {
        let mut calico = Self::default();
        if let Some(process) = node
            .processes
            .iter()
            .find(|process| process.name == "calico-node" && process.is_root())
        {
            let set = |name, default| {
                process
                    .variable(name)
                    .is_some_and(|value| !value.is_empty() && value != default)
            };
            calico.address_is_configured =
                set("IP", "autodetect") || set("IP_AUTODETECTION_METHOD", "first-found");
            calico.router_id = router_id(&process.file("root/etc/calico/confd/config/bird.cfg"));
        }
        if node.ipsets.iter().any(|name| name == CALICO_POOLS) {
            let networks = node.policy_rules.iter().filter_map(|rule| rule.destination);
            let is_outside = |network: &IpNetwork| match network.ip() {
                IpAddr::V4(ip) => Inventory::open()
                    .and_then(|mut sets| sets.ipset_holds(CALICO_POOLS, ip))
                    .is_ok_and(|holds| !holds),
                IpAddr::V6(_) => false,
            };
            calico.outside_pools = networks.filter(is_outside).collect();
        }
        calico
    }
}

/// The file also holds BGP passwords.
fn router_id(bird_config: &Path) -> Option<IpAddr> {
    let text = berth_conflist::file::read_lossy(bird_config);
    text.lines().find_map(|line| {
        line.strip_prefix("router id ")?
            .trim_end_matches(';')
            .parse()
            .ok()
    })
}
