//! One look at the node, which `doctor` and `reset` both judge.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use std::path::PathBuf;

use berth_conflist::chain::{Active, Folder, Overview};
use berth_dataplane::netlink::{
    Address, Inventory, Link, PolicyRule, Route, RouteFilter, RouteSocket,
};
use berth_dataplane::primary::footprint::{self, Footprint, fits};
use berth_dataplane::primary::{IPIP, Lease};
use clap::ValueEnum;
use nix::libc::RT_TABLE_LOCAL;

use super::cni::{self, Cni};
use super::lookup::Index;
use super::pods::{self, Pod};
use super::{FLANNEL_NETWORK, backup, leases};
use crate::config::Flags;
use crate::firewall::Ruleset;
use crate::host::cidrs::{CidrFlags, Cidrs};
use crate::host::folders::Folders;
use crate::host::processes::{self, Process};
use crate::host::sockets::{self, Listener};
use crate::host::{containerd, kernel};

/// What a look can fail to see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Configs,
    Files,
    Firewall,
    Ipsets,
    Listeners,
    Pods,
    Processes,
}

#[derive(Clone, Debug)]
pub struct Unread {
    pub source: Source,
    pub cause: String,
}

impl fmt::Display for Unread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

pub struct Observed {
    pub folders: Folders,
    /// Why `folders` are only a guess, if they are.
    pub runtime_config: Option<containerd::Unreadable>,
    pub configs: Vec<Overview>,
    pub active: Option<Active>,
    pub links: BTreeMap<u32, Link>,
    pub addresses: Vec<Address>,
    /// Of every table but the kernel's own `local`.
    pub routes: Vec<Route>,
    pub policy_rules: Vec<PolicyRule>,
    pub ruleset: Ruleset,
    pub ipsets: Vec<String>,
    pub processes: Vec<Process>,
    pub listeners: Vec<Listener>,
    pub pods: Vec<Pod>,
    /// Those of the known CNIs' files and folders that hold something.
    pub files: BTreeSet<PathBuf>,
    pub cidrs: Cidrs,
    /// flannel's, whether or not flannel still runs.
    pub lease: Lease,
    pub subnet_file: PathBuf,
    /// What could not be read. The fields above then lack it.
    pub unread: Vec<Unread>,
    pub(super) index: Index,
}

impl Observed {
    /// `old` is a CNI whose pod range counts beside the live primary's.
    pub fn look(flags: &Flags, cidr_flags: &CidrFlags, old: Option<Cni>) -> anyhow::Result<Self> {
        let mut unread = Vec::new();
        let (folders, runtime_config) = Folders::discover_or_guess(flags)?;
        let folder = match &runtime_config {
            Some(unreadable) => note(&mut unread, Source::Configs, Err(unreadable)),
            None => note(&mut unread, Source::Configs, Folder::read(&folders.conf)),
        };
        let mut socket = RouteSocket::open()?;
        let links = socket
            .links()?
            .into_iter()
            .map(|link| (link.index, link))
            .collect();
        let mut routes = socket.routes(RouteFilter::default())?;
        routes.retain(|route| route.table != u32::from(RT_TABLE_LOCAL));
        let ruleset = Ruleset::read(|table| table.name != berth_dataplane::hostport::TABLE);
        unread.extend(ruleset.unknown.iter().map(|unknown| Unread {
            source: Source::Firewall,
            cause: unknown.to_string(),
        }));
        let ipsets = match kernel::would_load("ip_set") {
            true => Ok(Vec::new()),
            false => Inventory::open().and_then(|mut inventory| inventory.ipsets()),
        };
        let active = folder.active();
        let subnet_file = Lease::file(active.as_ref().and_then(Active::subnet_file)).to_owned();
        let mut node = Self {
            configs: folder.overview(),
            active,
            addresses: socket.addresses()?,
            policy_rules: socket.policy_rules()?,
            ipsets: note(&mut unread, Source::Ipsets, ipsets),
            processes: note(&mut unread, Source::Processes, processes::list()),
            listeners: note(&mut unread, Source::Listeners, sockets::listeners()),
            pods: note(&mut unread, Source::Pods, pods::list(&folders.cache)),
            files: BTreeSet::new(),
            cidrs: Cidrs::default(),
            lease: Lease::read(Some(&subnet_file)),
            subnet_file,
            folders,
            runtime_config,
            links,
            routes,
            ruleset,
            unread,
            index: Index::default(),
        };
        node.index = Index::of(&node);
        node.find_files();
        let primaries = node
            .live(old)
            .and_then(Cni::of)
            .into_iter()
            .chain(old)
            .filter_map(Cni::primary);
        node.cidrs = Cidrs::discover(
            cidr_flags,
            &primaries.collect::<Vec<_>>(),
            &node.subnet_file,
            &node.processes,
        );
        Ok(node)
    }

    fn find_files(&mut self) {
        let named = Cni::value_variants()
            .iter()
            .flat_map(|cni| cni.parts())
            .flat_map(|part| part.files);
        let networks = self
            .configs
            .iter()
            .map(|config| config.network.as_str())
            .chain([FLANNEL_NETWORK]);
        let paths: BTreeSet<_> = named
            .map(|path| self.folders.conf.join(path))
            .chain(networks.filter_map(leases))
            .collect();
        for path in paths {
            let contents = backup::contents(&path)
                .map_err(|error| format!("cannot read {}: {error}", path.display()));
            if !note(&mut self.unread, Source::Files, contents).0.is_empty() {
                self.files.insert(path);
            }
        }
    }

    /// The configs that could each be the node's primary, in the runtime's order.
    pub fn candidates(&self) -> impl Iterator<Item = &Overview> {
        self.configs.iter().filter(|config| {
            config.defect.is_none() && !config.auxiliary && !cni::is_standalone(config)
        })
    }

    /// The config of the primary that is meant to serve this node, other than `except`: the first
    /// whose daemon runs, or else the first with links of its own, or else the first.
    pub fn live(&self, except: Option<Cni>) -> Option<&Overview> {
        let candidates = || {
            self.candidates()
                .filter(|config| except.is_none() || Cni::of(config) != except)
        };
        let parts = |config| Cni::of(config).map(Cni::parts).unwrap_or_default();
        let daemons = |config| BTreeSet::from_iter(self.daemons(&parts(config)));
        // Canal's daemons are also Calico's and flannel's.
        let runs = |own: BTreeSet<String>| {
            !own.is_empty()
                && candidates()
                    .map(daemons)
                    .all(|other| other == own || !other.is_superset(&own))
        };
        let first_if = |cni| candidates().next().filter(|config| Cni::of(config) == cni);
        // An unknown primary's daemon cannot be recognised, and a plain bridge has none.
        first_if(None)
            .or_else(|| candidates().find(|config| runs(daemons(config))))
            .or_else(|| first_if(Some(Cni::Bridge)))
            .or_else(|| candidates().find(|config| self.has_links(&parts(config))))
            .or_else(|| candidates().next())
    }

    fn has_links(&self, parts: &[&Footprint]) -> bool {
        let calico = parts.contains(&&footprint::CALICO);
        self.links.values().any(|link| {
            parts.iter().any(|part| part.has(link)) || (calico && link.name == IPIP && link.up)
        })
    }

    pub fn runs(&self, program: &str) -> bool {
        self.processes.iter().any(|process| process.name == program)
    }

    /// Whether a BIRD that is not Calico's runs. It removes BIRD routes that are not its own.
    pub fn has_own_bird(&self) -> bool {
        self.processes
            .iter()
            .any(|process| is_bird(process) && !is_calicos(process))
    }

    /// The running programs that keep `parts` going, as `name (pid N)`.
    pub fn daemons(&self, parts: &[&Footprint]) -> Vec<String> {
        let keeps = |process: &Process, part: &Footprint| {
            let calicos_bird = is_bird(process) && is_calicos(process);
            let k3s = fits("k3s*", &process.name)
                && process.has_argument(|word| word == "server" || word == "agent");
            part.daemons.iter().any(|name| fits(name, &process.name))
                || (calicos_bird && *part == footprint::CALICO)
                // k3s has flannel built in, and uses its own config folder while that is on.
                || (k3s && *part == footprint::FLANNEL && self.folders.host_conf.starts_with("/var/lib/rancher/k3s"))
        };
        let running = self
            .processes
            .iter()
            .filter(|process| parts.iter().any(|part| keeps(process, part)));
        running
            .map(|process| format!("{} (pid {})", process.name, process.pid))
            .collect()
    }
}

fn is_bird(process: &Process) -> bool {
    ["bird", "bird6"].contains(&process.name.as_str())
}

fn is_calicos(process: &Process) -> bool {
    process.has_argument(|word| word.contains("calico"))
}

/// The value, or nothing and a note of why.
fn note<T: Default>(
    unread: &mut Vec<Unread>,
    source: Source,
    read: Result<T, impl fmt::Display>,
) -> T {
    read.unwrap_or_else(|error| {
        unread.push(Unread {
            source,
            cause: error.to_string(),
        });
        T::default()
    })
}
