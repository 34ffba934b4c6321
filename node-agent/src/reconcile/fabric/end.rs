//! Keeping one namespace's end as it is wanted: observe, plan, apply, and read back.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, bail};
use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::net::tunnels::{self, Observed, Owner, Wanted};
use berth_dataplane::net::{self, Step};
use berth_dataplane::netlink::nft::{Change, Element, Extent, Rule, Table, Value};
use berth_dataplane::netlink::{self, Family, Kernel, Link, octets};

use crate::config::Mode;
use crate::reconcile::{Pass, Patience};
use crate::status::Event;

/// A new link takes three rounds: itself, its state, and what hangs on it. The rest are for rivals.
const ROUNDS: usize = 8;
const PATIENCE: Patience = Patience {
    repairs: 10,
    within: Duration::from_secs(5),
};

/// Everything of the fabrics' in one namespace.
pub struct End {
    owner: Owner,
    pub net: Wanted,
    /// With no chains, it should not exist.
    pub table: Table,
    /// The elements of the table's sets.
    pub admitted: BTreeSet<IpAddr>,
}

struct Plan {
    filter: Vec<Change>,
    steps: Vec<Step>,
    links: Vec<Link>,
}

impl End {
    pub fn empty(owner: Owner, name: &'static str) -> Self {
        Self {
            owner,
            net: Wanted::default(),
            table: Table {
                name,
                sets: Vec::new(),
                chains: Vec::new(),
            },
            admitted: BTreeSet::new(),
        }
    }

    pub fn admitted_set(family: Family) -> &'static str {
        match family {
            Family::V4 => "nodes4",
            Family::V6 => "nodes6",
        }
    }

    /// Whether the calling thread's namespace is as wanted.
    pub fn holds(&self) -> netlink::Result<bool> {
        Ok(self.plan(&mut Kernel::open()?)?.faults().is_none())
    }

    fn plan(&self, kernel: &mut Kernel) -> netlink::Result<Plan> {
        let observed = Observed::read(&mut kernel.routes, self.owner, &self.net)?;
        Ok(Plan {
            filter: self.filter_changes(kernel)?,
            steps: tunnels::plan(&self.net, &observed),
            links: observed.links().cloned().collect(),
        })
    }

    fn filter_changes(&self, kernel: &mut Kernel) -> netlink::Result<Vec<Change>> {
        let (socket, table) = (kernel.netfilter()?, &self.table);
        if table.chains.is_empty() {
            let exists = socket.has_table(table.name)?;
            return Ok(Vec::from_iter(exists.then_some(Change::DeleteTable)));
        }
        let layout = socket.layout(table, Extent::Exactly)?;
        let plan = table.plan(layout.as_ref(), Extent::Exactly);
        let mut changes = plan.build;
        for set in table.sets.iter().map(|set| set.name) {
            let held = socket.elements(table.name, set)?;
            let held: BTreeSet<_> = held.into_iter().map(|(key, _)| key).collect();
            let wanted = self.admitted.iter().copied();
            let wanted = wanted.filter(|address| Self::admitted_set(Family::of(*address)) == set);
            let wanted: BTreeSet<_> = wanted.map(octets).collect();
            let element = |key: &Vec<u8>| {
                let (value, comment) = (Value::Nothing, None);
                (
                    key.clone(),
                    Element {
                        value,
                        comment,
                        expiring: false,
                    },
                )
            };
            let missing: Vec<_> = wanted.difference(&held).map(element).collect();
            let extra: Vec<_> = held.difference(&wanted).cloned().collect();
            changes.extend((!missing.is_empty()).then_some(Change::AddElements(set, missing)));
            changes.extend((!extra.is_empty()).then_some(Change::DeleteElements(set, extra)));
        }
        changes.extend(plan.prune);
        Ok(changes)
    }

    /// No link comes into being without its filter, and the filter goes only after the last link.
    /// A step that fails does not stop the others, which may be another fabric's.
    fn apply(&self, kernel: &mut Kernel, plan: &Plan) -> netlink::Result<()> {
        if !self.table.chains.is_empty() || plan.steps.is_empty() {
            let committed = kernel.netfilter()?.commit(self.table.name, &plan.filter);
            if committed.is_err() {
                let safe = plan
                    .steps
                    .iter()
                    .filter(|step| !matches!(step, Step::AddVxlan { .. }));
                return committed.and(apply_each(kernel, safe));
            }
        }
        apply_each(kernel, plan.steps.iter())
    }

    fn converge(&self, kernel: &mut Kernel, mut plan: Plan) -> Result<Vec<Link>> {
        let mut outcome = Ok(());
        for _ in 0..ROUNDS {
            outcome = self.apply(kernel, &plan);
            let earlier = std::mem::replace(&mut plan, self.plan(kernel)?);
            if plan.faults().is_none() {
                return Ok(plan.links);
            }
            if outcome.is_err() && plan.steps == earlier.steps {
                break;
            }
        }
        outcome?;
        bail!("after writing, {}", plan.faults().unwrap_or_default())
    }
}

fn apply_each<'a>(
    kernel: &mut Kernel,
    steps: impl Iterator<Item = &'a Step>,
) -> netlink::Result<()> {
    let apply = |step| net::apply(&mut kernel.routes, std::slice::from_ref(step));
    steps.map(apply).fold(Ok(()), Result::and)
}

impl Plan {
    /// What is wrong, in a line.
    fn faults(&self) -> Option<String> {
        let filter = (!self.filter.is_empty()).then(|| "its nftables table differs".to_owned());
        let count = self.steps.len() + usize::from(filter.is_some());
        let first = self.steps.first().map(Step::to_string).or(filter)?;
        Some(match count {
            1 => first,
            _ => format!("{first}, and {} more", count - 1),
        })
    }
}

/// Tells a repair from a change of what is wanted.
#[derive(Default)]
pub struct Keeper {
    /// What was last in place.
    achieved: Option<(Wanted, Vec<Vec<Rule>>)>,
    pub links: Vec<Link>,
    /// The chains that the last call wrote afresh.
    pub rewritten: Vec<String>,
    /// A repair is waiting for its pause to end.
    pub postponed: bool,
}

impl Keeper {
    pub fn has_achieved(&self, end: &End) -> bool {
        self.achieved.as_ref().is_some_and(|(net, rules)| {
            *net == end.net
                && rules
                    .iter()
                    .eq(end.table.chains.iter().map(|chain| &chain.rules))
        })
    }

    /// Makes the calling thread's namespace as wanted, and says whether it is so now.
    pub fn keep(&mut self, end: &End, object: &str, pass: &mut Pass<'_>) -> Result<bool> {
        let mut kernel = Kernel::open()?;
        let plan = end.plan(&mut kernel)?;
        self.links.clone_from(&plan.links);
        self.postponed = false;
        self.rewritten.clear();
        if let Some(faults) = plan.faults() {
            if pass.mode == Mode::Observe {
                self.achieved = None;
                pass.finding(would_change(object, faults));
                return Ok(false);
            }
            let is_repair = self.has_achieved(end);
            // By the fault, so that a fight over one attribute delays no other repair.
            let damage = format!("{object}: {faults}");
            if is_repair && !pass.may_repair(&damage, PATIENCE) {
                self.postponed = true;
                return Ok(false);
            }
            self.achieved = None;
            self.rewritten
                .extend(plan.filter.iter().filter_map(|change| match change {
                    Change::FlushChain(chain) => Some(chain.clone()),
                    _ => None,
                }));
            self.links = end.converge(&mut kernel, plan)?;
            if is_repair {
                pass.event(Event::warning("FabricRepaired", damage));
            }
        }
        let rules = end.table.chains.iter().map(|chain| chain.rules.clone());
        self.achieved = Some((end.net.clone(), rules.collect()));
        Ok(true)
    }
}

pub fn would_change(object: &str, faults: String) -> Finding {
    let remedy = "in manage mode the agent would put this right";
    Finding::new("fabric-differs", Severity::Info, object, faults, remedy)
}
