//! A pod's attachment: attach, check and detach.
//!
//! The kernel says who owns what, and a record only says where to look. So a record exists only
//! while it names all that its owner holds, and without one [`Node::detach`] looks everywhere.
//! That makes a kill at any instant safe, and a full or read-only `/run` no reason to fail a pod.

pub mod findings;
mod record;

use std::path::Path;

use berth_conflist::entry::Route;

pub use self::record::{Owner, Record, Request};
use crate::finding::Finding;
use crate::gate::since_boot;
use crate::hostport::{self, Held, Reach, Release, flows};
use crate::net::{self, Step, host_side, pod_routes};
use crate::netlink::{self, Kernel, Link, RouteSocket};
use crate::sandbox::{self, Inside};
use crate::store::{self, Store};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Beyond(Box<Finding>),
    #[error(transparent)]
    Sandbox(#[from] sandbox::Error),
    #[error(transparent)]
    Ports(#[from] hostport::Error),
    #[error(transparent)]
    Kernel(#[from] netlink::Error),
}

/// The kernel and the records, for one call of the plugin.
pub struct Node {
    pub kernel: Kernel,
    pub store: Store,
    /// What went wrong without failing the call, for the caller's log.
    pub warnings: Vec<String>,
}

impl Node {
    pub fn open(state: &Path) -> netlink::Result<Self> {
        Ok(Self {
            kernel: Kernel::open()?,
            store: Store::at(state),
            warnings: Vec::new(),
        })
    }

    /// Mends the host's side, adds the routes and maps the ports. On failure the pod is as it was.
    ///
    /// Returns the routes that the pod has got. With `skip_refused`, the kernel may refuse some.
    pub fn attach(&mut self, record: &mut Record, skip_refused: bool) -> Result<Vec<Route>, Error> {
        let steps = self.host_side_steps(record)?;
        net::apply(&mut self.kernel.routes, &steps)?;

        let earlier = self.record(&record.owner);
        let earlier_routes = earlier.map(|earlier| earlier.routes).unwrap_or_default();
        if record.routes.is_empty() && earlier_routes.is_empty() {
            return self.claim_ports(record).map(|()| Vec::new());
        }
        let mut pod = enter(record)?;
        let routes = match set_routes(&mut pod, record, &record.routes) {
            Ok(()) => Ok(record.routes.clone()),
            Err(error) if skip_refused => {
                self.warnings.push(error.to_string());
                routes_in_place(&mut pod, record)
            }
            Err(error) => Err(error),
        };
        let attached = (routes.map_err(Error::from))
            .and_then(|routes| self.claim_ports(record).map(|()| routes));
        if attached.is_err() {
            let _ = set_routes(&mut pod, record, &earlier_routes);
        }
        attached
    }

    /// What [`Self::attach`] would change.
    pub fn check(&mut self, record: &Record) -> Result<Vec<Finding>, Error> {
        let mut found = Vec::from_iter(findings::host_side(record, &self.host_side_steps(record)?));
        if !record.routes.is_empty() {
            let steps = route_steps(&mut enter(record)?, record, &record.routes)?;
            // The agent may have added routes since the ADD that this CHECK repeats.
            let lacking: Vec<_> = steps
                .into_iter()
                .filter(|step| !matches!(step, Step::DeleteRoute(_)))
                .collect();
            found.extend(findings::pod_routes(record, &lacking));
        }
        if !record.mappings.is_empty() {
            let reach = Reach::Owner {
                owner: record.owner.as_str(),
                held: Held::Nothing,
            };
            let plan = hostport::plan(&mut self.kernel, &[record.claim()], &reach)?;
            found.extend(findings::ports(record, &Vec::from_iter(&plan.wrong)));
            found.extend(plan.rebuilds.then(findings::table));
        }
        Ok(found)
    }

    /// Removes what the owner still has, in the pod too if `netns` is given.
    /// Returns its record, if it had one.
    pub fn detach(
        &mut self,
        owner: &Owner,
        netns: Option<(&Path, &str)>,
    ) -> Result<Option<Record>, Error> {
        let lock = self.tolerate(self.store.lock());
        self.tolerate(self.store.note_released(owner.digest()));
        let record = self.record(owner);
        let name = owner.as_str();
        let mut release = match &record {
            Some(record) if record.mappings.is_empty() => Release::default(),
            Some(record) => hostport::release(&mut self.kernel, name, Held::Claim(record.claim()))?,
            None => hostport::release(&mut self.kernel, name, Held::Unknown)?,
        };
        // Out of the agent's sight, but still there to tell a retry which flows are left to flush.
        self.tolerate(self.store.retire(name));
        drop(lock);
        let record = record.or_else(|| self.store.read_retired(name));
        // Flows outlive the elements that a flush or a newer claim has taken.
        if let Some(record) = &record {
            release.stale.extend(flows::reaching(&record.claim()));
        }
        release.wait(&mut self.kernel)?;
        flows::flush(&mut self.kernel, &release.stale)?;

        // A namespace that cannot be entered has taken its routes with it.
        if record
            .as_ref()
            .is_none_or(|record| !record.routes.is_empty())
            && let Some(mut pod) = netns.and_then(|(path, ifname)| Inside::open(path, ifname).ok())
        {
            let steps = pod_routes::plan(&[], &[], &pod_routes::observe(&mut pod)?);
            net::apply(&mut pod.socket, &steps)?;
        }
        self.tolerate(self.store.remove_retired(name));
        Ok(record)
    }

    /// Every record that can be read.
    pub fn records(&mut self) -> Vec<Record> {
        let names = self.tolerate(self.store.list()).unwrap_or_default();
        let records = names
            .iter()
            .filter_map(|(name, _)| self.tolerate(self.store.read(name))?);
        records.collect()
    }

    fn claim_ports(&mut self, record: &mut Record) -> Result<(), Error> {
        let lock = self.tolerate(self.store.lock());
        let earlier = self.record(&record.owner);
        record.claimed = since_boot();
        record.portmap_ran = earlier.as_ref().is_some_and(|earlier| earlier.portmap_ran);
        let owner = record.owner.as_str();
        let held = earlier
            .as_ref()
            .filter(|earlier| !earlier.mappings.is_empty());
        let mut stale = Default::default();
        if !record.mappings.is_empty() || held.is_some() {
            if earlier.is_some() {
                self.tolerate(self.store.remove(owner));
            }
            let held = held.map_or(Held::Nothing, |earlier| Held::Claim(earlier.claim()));
            match hostport::converge(
                &mut self.kernel,
                &[record.claim()],
                &Reach::Owner { owner, held },
            ) {
                Ok(plan) => stale = plan.stale,
                Err(error) => {
                    earlier.and_then(|earlier| self.tolerate(self.store.write(owner, &earlier)));
                    return Err(error.into());
                }
            }
        }
        self.tolerate(self.store.write(owner, record));
        drop(lock);
        Ok(flows::flush(&mut self.kernel, &stale)?)
    }

    fn host_side_steps(&mut self, record: &Record) -> Result<Vec<Step>, Error> {
        let Some(side) = &record.host_side else {
            return Ok(Vec::new());
        };
        let veth = self.kernel.routes.link_by_name(&side.veth)?;
        let veth = veth.ok_or_else(|| Error::Beyond(findings::veth_gone(record).into()))?;
        Ok(host_side_steps(&mut self.kernel.routes, record, &veth)?)
    }

    fn record(&mut self, owner: &Owner) -> Option<Record> {
        self.tolerate(self.store.read(owner.as_str()))?
    }

    fn tolerate<T>(&mut self, result: store::Result<T>) -> Option<T> {
        result
            .map_err(|error| self.warnings.push(error.to_string()))
            .ok()
    }
}

/// What the pod's host veth lacks, if its primary routes it.
pub fn host_side_steps(
    socket: &mut RouteSocket,
    record: &Record,
    veth: &Link,
) -> netlink::Result<Vec<Step>> {
    let Some(side) = &record.host_side else {
        return Ok(Vec::new());
    };
    Ok(host_side::plan(
        veth,
        &side.observe(socket, veth, record.sandbox.ips())?,
    ))
}

/// What would leave the pod with exactly `routes` of berth's.
pub fn route_steps(
    pod: &mut Inside,
    record: &Record,
    routes: &[Route],
) -> netlink::Result<Vec<Step>> {
    Ok(pod_routes::plan(
        routes,
        &record.gateways,
        &pod_routes::observe(pod)?,
    ))
}

fn set_routes(pod: &mut Inside, record: &Record, routes: &[Route]) -> netlink::Result<()> {
    let steps = route_steps(pod, record, routes)?;
    net::apply(&mut pod.socket, &steps)
}

fn routes_in_place(pod: &mut Inside, record: &Record) -> netlink::Result<Vec<Route>> {
    let steps = route_steps(pod, record, &record.routes)?;
    let is_lacking = |route: &Route| {
        steps
            .iter()
            .any(|step| matches!(step, Step::AddRoute(lacking) if lacking.destination == route.dst))
    };
    Ok(record
        .routes
        .iter()
        .copied()
        .filter(|route| !is_lacking(route))
        .collect())
}

fn enter(record: &Record) -> Result<Inside, sandbox::Error> {
    let sandbox = &record.sandbox;
    let path = sandbox.netns.as_deref();
    Inside::open(
        path.ok_or_else(|| sandbox::Error::NotFound(sandbox.ifname.clone()))?,
        &sandbox.ifname,
    )
}
