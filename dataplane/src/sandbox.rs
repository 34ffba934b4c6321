//! A pod's network namespace: finding it, entering it, and telling whether it lives.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

use crate::netlink::{self, Address, Link, RouteSocket};

/// Where containerd and CRI-O, and Docker, keep their sandboxes' namespaces.
const NETNS_FOLDERS: [&str; 2] = ["/var/run/netns", "/var/run/docker/netns"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot enter the namespace {}: {cause}", path.display())]
    Unreachable {
        path: PathBuf,
        cause: netns_rs::Error,
    },
    #[error("{} is the node's own namespace, not a pod's", .0.display())]
    Host(PathBuf),
    #[error("the pod has no link named {0:?}")]
    NoLink(String),
    #[error("a network stack in user space has taken over the pod's link {0:?}")]
    TakenOver(String),
    #[error("no namespace holds the pod's link {0:?}")]
    NotFound(String),
    #[error(transparent)]
    Kernel(#[from] netlink::Error),
}

/// What a primary's result says of a pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    pub netns: Option<PathBuf>,
    pub ifname: String,
    /// The pod's addresses, each with the prefix of its subnet.
    pub addresses: Vec<IpNetwork>,
    pub host_links: Vec<String>,
}

/// A socket in a pod. It keeps the namespace alive, so drop it soon.
pub struct Inside {
    pub socket: RouteSocket,
    pub link: Link,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    Alive,
    Dead,
    Unknown,
}

/// Does `work` with the calling thread in a pod's namespace.
pub fn within<T>(path: &Path, work: impl FnOnce() -> T) -> Result<T, Error> {
    let unreachable = |cause| Error::Unreachable {
        path: path.to_owned(),
        cause,
    };
    let netns = netns_rs::get_from_path(path).map_err(unreachable)?;
    if netns == netns_rs::get_from_current_thread().map_err(unreachable)? {
        return Err(Error::Host(path.to_owned()));
    }
    netns.run(|_| work()).map_err(unreachable)
}

impl Inside {
    pub fn open(path: &Path, ifname: &str) -> Result<Self, Error> {
        let mut socket = within(path, RouteSocket::open)??;
        let link = socket.link_by_name(ifname)?;
        Ok(Self {
            socket,
            link: link.ok_or_else(|| Error::NoLink(ifname.to_owned()))?,
        })
    }
}

impl Sandbox {
    /// A pod of which only the address is known. Runtimes give every pod's first link one name.
    pub fn at(address: IpAddr) -> Self {
        Self {
            netns: None,
            ifname: "eth0".to_owned(),
            addresses: vec![address.into()],
            host_links: Vec::new(),
        }
    }

    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().map(IpNetwork::ip)
    }

    /// Enters by `path`, if that is still this pod's: a process id in a path is soon reused.
    pub fn enter_by(&self, path: &Path) -> Result<Inside, Error> {
        let mut inside = Inside::open(path, &self.ifname)?;
        let held = inside.socket.addresses_of(inside.link.index)?;
        if held.iter().any(|held| self.ips().any(|ip| ip == held.ip())) {
            return Ok(inside);
        }
        let is_bare = held.iter().all(Address::is_link_local);
        match is_bare && has_packet_socket(path, inside.link.index) {
            true => Err(Error::TakenOver(self.ifname.clone())),
            false => Err(Error::NotFound(self.ifname.clone())),
        }
    }

    /// Whether the runtime still has the namespace, but the pod's link or address is not in it.
    /// A process's path says nothing of that: it may be another process's by now.
    pub fn is_cut_off(&self) -> bool {
        let held = self
            .netns
            .as_deref()
            .filter(|path| !path.starts_with("/proc"));
        let entered = held.map(|path| self.enter_by(path));
        matches!(entered, Some(Err(Error::NoLink(_) | Error::NotFound(_))))
    }

    /// Whether the runtime has removed the namespace's file from a folder that is in sight.
    pub fn is_unmounted(&self) -> bool {
        self.netns.as_deref().is_some_and(|path| {
            let gone =
                fs::symlink_metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound);
            gone && path.parent().is_some_and(Path::is_dir)
        })
    }
}

fn netns_files() -> impl Iterator<Item = PathBuf> {
    let entries = NETNS_FOLDERS
        .iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten();
    entries.map(|entry| entry.path())
}

/// gVisor moves a pod's addresses into its own stack, and reads the link through such a socket.
fn has_packet_socket(netns: &Path, link: u32) -> bool {
    const LINK_COLUMN: usize = 4;
    let list = |_: &_| fs::read_to_string("/proc/thread-self/net/packet").unwrap_or_default();
    let sockets = netns_rs::get_from_path(netns).and_then(|netns| netns.run(list));
    let is_on_link =
        |socket: &str| socket.split_whitespace().nth(LINK_COLUMN) == Some(&link.to_string());
    sockets.is_ok_and(|sockets| sockets.lines().any(is_on_link))
}

/// The node's links and the addresses at their far ends, read without entering any pod.
#[derive(Debug, Default)]
pub struct Census {
    links: HashMap<String, Link>,
    /// The host links whose peers hold each address.
    holders: HashMap<IpAddr, Vec<String>>,
    /// Namespace files by id, found on first need.
    files: OnceCell<HashMap<i32, PathBuf>>,
    /// The addresses in those namespaces, likewise.
    mounted: OnceCell<HashSet<IpAddr>>,
}

impl Census {
    pub fn take(socket: &mut RouteSocket) -> netlink::Result<Self> {
        let mut census = Self::default();
        for link in socket.links()? {
            census.add(socket, link)?;
        }
        Ok(census)
    }

    /// Reads again only these links, and those that lead to these namespaces.
    pub fn renew(
        &mut self,
        socket: &mut RouteSocket,
        links: &BTreeSet<u32>,
        namespaces: &BTreeSet<i32>,
    ) -> netlink::Result<()> {
        let (mut indexes, mut names) = (links.clone(), HashSet::new());
        let is_stale = |link: &Link| {
            let netns = link.peer.and_then(|peer| peer.netns);
            links.contains(&link.index) || netns.is_some_and(|id| namespaces.contains(&id))
        };
        for (name, link) in self.links.extract_if(|_, link| is_stale(link)) {
            indexes.insert(link.index);
            names.insert(name);
        }
        let mut fresh = Vec::new();
        for index in indexes {
            fresh.extend(socket.link(index)?);
        }
        names.extend(fresh.iter().map(|link| link.name.clone()));
        self.holders.retain(|_, holders| {
            holders.retain(|name| !names.contains(name));
            !holders.is_empty()
        });
        (self.files, self.mounted) = Default::default();
        fresh
            .into_iter()
            .try_for_each(|link| self.add(socket, link))
    }

    fn add(&mut self, socket: &mut RouteSocket, link: Link) -> netlink::Result<()> {
        if let Some((peer, netns)) = link.peer.and_then(|peer| Some((peer.index, peer.netns?))) {
            for address in socket.addresses_in(netns)? {
                if address.link == peer && !address.is_link_local() {
                    self.holders
                        .entry(address.ip())
                        .or_default()
                        .push(link.name.clone());
                }
            }
        }
        self.links.insert(link.name.clone(), link);
        Ok(())
    }

    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links.get(name)
    }

    /// The address of every pod behind a host link.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.holders.keys().copied()
    }

    /// Each address in another namespace, with the host link that leads to it.
    pub fn held(&self) -> impl Iterator<Item = (IpAddr, &Link)> {
        (self.holders.iter()).flat_map(move |(address, names)| {
            names
                .iter()
                .filter_map(move |name| Some((*address, self.link(name)?)))
        })
    }

    /// Whether any pod behind a host link has this address.
    pub fn is_in_use(&self, address: IpAddr) -> bool {
        self.holders.contains_key(&address)
    }

    /// Whether a pod that no host link leads to, such as macvlan's, has this address.
    pub fn is_in_use_elsewhere(&self, address: IpAddr) -> bool {
        let addresses_in = |path: PathBuf| {
            let netns = netns_rs::get_from_path(path).ok()?;
            netns.run(|_| RouteSocket::open()?.addresses()).ok()?.ok()
        };
        let held = self.mounted.get_or_init(|| {
            let addresses = netns_files().filter_map(addresses_in).flatten();
            addresses.map(|address| address.ip()).collect()
        });
        held.contains(&address)
    }

    /// The host's end of the sandbox's link.
    pub fn host_end(&self, sandbox: &Sandbox) -> Option<&Link> {
        let mut holders = sandbox
            .ips()
            .filter_map(|ip| self.holders.get(&ip))
            .flatten();
        let is_named =
            |name: &&String| sandbox.host_links.is_empty() || sandbox.host_links.contains(name);
        self.link(holders.find(is_named)?)
    }

    /// A path that does not open proves nothing: the caller may not see the runtime's mounts.
    pub fn liveness(&self, sandbox: &Sandbox) -> Liveness {
        let names_links = !sandbox.host_links.is_empty();
        if self.host_end(sandbox).is_some() && (names_links || !sandbox.is_unmounted()) {
            return Liveness::Alive;
        }
        // Gone, or leading to some other address. A peer with none at all may be gVisor's.
        let is_cut = |name: &String| {
            self.link(name).is_none() || self.holders.values().flatten().any(|held| held == name)
        };
        match sandbox.netns.as_deref().map(|path| sandbox.enter_by(path)) {
            Some(Ok(_)) => Liveness::Alive,
            Some(Err(Error::NoLink(_) | Error::NotFound(_))) => Liveness::Dead,
            _ if sandbox.host_links.iter().any(is_cut) || sandbox.is_unmounted() => Liveness::Dead,
            _ => Liveness::Unknown,
        }
    }

    /// The file of the sandbox's namespace, which a runtime's cache does not always name.
    pub fn locate(&self, socket: &mut RouteSocket, sandbox: &Sandbox) -> Option<PathBuf> {
        if let Some(path) = sandbox.netns.as_ref().filter(|path| path.exists()) {
            return Some(path.clone());
        }
        let id = self.host_end(sandbox)?.peer?.netns?;
        self.files(socket).get(&id).cloned()
    }

    /// The files of the namespaces that host links lead to.
    pub fn namespaces(&self, socket: &mut RouteSocket) -> BTreeSet<PathBuf> {
        let files = self.files(socket);
        let ids = self.links.values().filter_map(|link| link.peer?.netns);
        ids.filter_map(|id| files.get(&id).cloned()).collect()
    }

    fn files(&self, socket: &mut RouteSocket) -> &HashMap<i32, PathBuf> {
        self.files.get_or_init(|| {
            let identified = netns_files().filter_map(|path| {
                let file = fs::File::open(&path).ok()?;
                Some((socket.netns_id(file.as_fd()).ok()??, path))
            });
            identified.collect()
        })
    }

    pub fn enter(&self, socket: &mut RouteSocket, sandbox: &Sandbox) -> Result<Inside, Error> {
        let path = self
            .locate(socket, sandbox)
            .or_else(|| sandbox.netns.clone());
        sandbox.enter_by(&path.ok_or_else(|| Error::NotFound(sandbox.ifname.clone()))?)
    }
}
