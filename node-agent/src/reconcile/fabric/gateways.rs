//! The gateway pods on this node: finding them, keeping their ends, and clearing former ones.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_dataplane::attachment::Record;
use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::net::sysctl::Setting;
use berth_dataplane::netlink::{Family, Link, RouteSocket};
use berth_dataplane::sandbox::{self, Census, Sandbox};
use nix::poll::PollFd;

use super::end::Keeper;
use super::gateway_end::{self, Served, TABLE};
use super::input::{Gateway, Peer};
use super::intent::Intent;
use super::monitors::Monitors;
use crate::reconcile::{Cause, Pass};

#[derive(Default)]
pub struct Gateways {
    /// By the inode of the pod's namespace, which can have several paths.
    sites: BTreeMap<u64, Site>,
    /// No other pod holds an end.
    pub swept: bool,
}

struct Site {
    monitors: Monitors,
    keeper: Keeper,
}

/// A gateway pod that has been found.
struct Found<'a> {
    pod: String,
    path: PathBuf,
    uplink: Link,
    fabrics: Vec<Served<'a>>,
}

/// What the ends are built from.
pub struct Duty<'a> {
    pub fabrics: Vec<(&'a str, &'a Intent, &'a Gateway)>,
    pub peers: &'a [Peer],
    pub records: &'a [Record],
}

impl Gateways {
    pub fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.sites
            .values()
            .flat_map(|site| site.monitors.descriptors())
    }

    /// Empties the monitors, and says whether an end needs a look.
    pub fn drain(&mut self) -> bool {
        for site in self.sites.values_mut() {
            site.monitors.drain(|_| false);
        }
        (self.sites.values()).any(|site| site.monitors.touched || site.keeper.postponed)
    }

    /// Leaves the ends as they are, and holds no pod's namespace open meanwhile.
    pub fn let_go(&mut self) {
        *self = Self::default();
    }

    pub fn keep(
        &mut self,
        duty: &Duty<'_>,
        socket: &mut RouteSocket,
        pass: &mut Pass<'_>,
    ) -> Result<()> {
        let found = find_all(duty, socket, pass).inspect_err(|_| self.let_go())?;
        self.swept &= self.sites.keys().all(|inode| found.contains_key(inode));
        self.sites.retain(|inode, _| found.contains_key(inode));
        let mut outcome = Ok(());
        for (inode, found) in &found {
            let kept = sandbox::within(&found.path, || {
                self.keep_one(*inode, found, duty.peers, pass)
            });
            let kept = kept.map_err(anyhow::Error::from).flatten();
            outcome =
                outcome.and(kept.with_context(|| format!("in the gateway pod {}", found.pod)));
        }
        if !self.swept {
            self.swept = sweep(|inode| found.contains_key(&inode), socket, pass)?;
        }
        outcome
    }

    /// The calling thread is in the pod.
    fn keep_one(
        &mut self,
        inode: u64,
        found: &Found<'_>,
        peers: &[Peer],
        pass: &mut Pass<'_>,
    ) -> Result<()> {
        let Site { monitors, keeper } = match self.sites.entry(inode) {
            Entry::Occupied(site) => site.into_mut(),
            Entry::Vacant(site) => site.insert(Site {
                monitors: Monitors::open(TABLE)?,
                keeper: Keeper::default(),
            }),
        };
        check_forwarding(found, pass);
        let end = gateway_end::wanted(&found.fabrics, &found.uplink, peers);
        let is_due = std::mem::take(&mut monitors.touched) || pass.causes.contains(&Cause::Resync);
        if is_due || keeper.postponed || !keeper.has_achieved(&end) {
            let kept = keeper.keep(
                &end,
                &format!("the end in the gateway pod {}", found.pod),
                pass,
            );
            monitors.tunnels = keeper.links.iter().map(|link| link.index).collect();
            monitors.carriers = [found.uplink.index].into();
            kept?;
        }
        Ok(())
    }
}

fn find_all<'a>(
    duty: &Duty<'a>,
    socket: &mut RouteSocket,
    pass: &mut Pass<'_>,
) -> Result<BTreeMap<u64, Found<'a>>> {
    let mut all = BTreeMap::new();
    for &(name, intent, gateway) in &duty.fabrics {
        let Some((path, uplink)) = find(gateway, duty.records, socket)? else {
            pass.finding(Finding::new(
                "gateway-not-found",
                Severity::Error,
                format!("fabric {name}"),
                format!("no namespace of the pod {} holds {}", gateway.pod(), gateway.address),
                "if the pod is running, check that the agent sees the runtime's namespace folder (hostPaths.netns)",
            ));
            continue;
        };
        let found = all.entry(inode(&path)?).or_insert(Found {
            pod: gateway.pod(),
            path,
            uplink,
            fabrics: Vec::new(),
        });
        found.fabrics.push(Served {
            name,
            cidrs: &intent.cidrs,
            address: gateway.address,
        });
    }
    Ok(all)
}

/// The pod's namespace, and its link to the node.
fn find(
    gateway: &Gateway,
    records: &[Record],
    socket: &mut RouteSocket,
) -> Result<Option<(PathBuf, Link)>> {
    let holds = |record: &&Record| record.sandbox.ips().any(|ip| ip == gateway.address);
    let is_it = |record: &&Record| {
        let pod = record.pod.as_ref();
        pod.is_none_or(|pod| pod.namespace == gateway.namespace && pod.name == gateway.name)
    };
    let unrecorded = Sandbox::at(gateway.address);
    let sandbox = match records.iter().filter(holds).find(is_it) {
        Some(record) => &record.sandbox,
        // After a reboot the API server names the gateway's old address, which another pod may have.
        None if records.iter().any(|record| holds(&record)) => return Ok(None),
        None => &unrecorded,
    };
    let path = match sandbox.netns.clone().filter(|path| path.exists()) {
        Some(path) => Some(path),
        None => Census::take(socket)?.locate(socket, sandbox),
    };
    match path
        .map(|path| Ok((sandbox.enter_by(&path)?.link, path)))
        .transpose()
    {
        Ok(found) => Ok(found.map(|(uplink, path)| (path, uplink))),
        Err(sandbox::Error::NoLink(_) | sandbox::Error::NotFound(_)) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// The pod's other links are its own business, but without this nothing gets beyond it.
fn check_forwarding(found: &Found<'_>, pass: &mut Pass<'_>) {
    for family in Family::BOTH {
        let mut cidrs = found.fabrics.iter().flat_map(|fabric| fabric.cidrs);
        let forwarding = Setting {
            family,
            link: "all".to_owned(),
            key: "forwarding",
            value: "1",
        };
        if cidrs.any(|cidr| Family::of(cidr.ip()) == family) && forwarding.differs() {
            pass.finding(Finding::new(
                "gateway-not-forwarding",
                Severity::Warning,
                format!("pod {}", found.pod),
                "it is a fabric's gateway, but does not forward packets",
                format!("have the pod run `sysctl -w {forwarding}`"),
            ));
        }
    }
}

/// Removes the end from each pod that is no gateway, and says whether none is left.
fn sweep(
    is_gateway: impl Fn(u64) -> bool,
    socket: &mut RouteSocket,
    pass: &mut Pass<'_>,
) -> Result<bool> {
    let mut clean = true;
    for path in Census::take(socket)?.namespaces(socket) {
        let object = format!("the end in the former gateway {}", path.display());
        let mut clear = || {
            if is_gateway(inode(&path)?) {
                return Ok(true);
            }
            sandbox::within(&path, || {
                Keeper::default().keep(&gateway_end::nothing(), &object, pass)
            })?
        };
        match clear() {
            // The pod has ended meanwhile.
            Err(_) if !path.exists() => {}
            cleared => clean &= cleared.with_context(|| format!("cannot clear {object}"))?,
        }
    }
    Ok(clean)
}

fn inode(path: &Path) -> Result<u64> {
    Ok(fs::metadata(path)
        .with_context(|| path.display().to_string())?
        .ino())
}
