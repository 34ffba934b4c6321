//! The checks. Each is a pure function of the snapshot.

mod calico;
mod cluster;
mod configs;
pub mod filter;
pub mod hostports;
mod kernel;
mod leftovers;
mod liqo;
mod managers;
mod overlap;
pub mod pods;
mod primary;
pub mod probes;

use berth_conflist::chain::Overview;
use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::netlink::{Link, Route};
use serde::Serialize;

use super::code::Code;
use super::snapshot::Snapshot;
use crate::leftovers::Source::{Configs, Files, Firewall, Ipsets, Listeners, Pods, Processes};
use crate::leftovers::{Cni, Item, Leftovers, Observed, Source};
use crate::output::printable;

pub struct Check {
    pub name: &'static str,
    /// Without these it would mislead, so it does not run.
    needs: &'static [Source],
    /// Without these it sees only part.
    uses: &'static [Source],
    judge: fn(&Case<'_>, &mut Outcome),
}

const fn check(
    name: &'static str,
    needs: &'static [Source],
    uses: &'static [Source],
    judge: fn(&Case<'_>, &mut Outcome),
) -> Check {
    Check {
        name,
        needs,
        uses,
        judge,
    }
}

pub const ALL: &[Check] = &[
    check("primary", &[Configs], &[], primary::readiness),
    check("sources", &[], &[], primary::sources),
    check("runtime-config", &[], &[], configs::runtime),
    check("configs", &[Configs], &[], configs::files),
    check("cni-version", &[Configs], &[], configs::version),
    check(
        "leftovers",
        &[Configs, Processes],
        &[Files, Firewall, Ipsets, Pods],
        leftovers::by_owner,
    ),
    check("overlaps", &[Configs, Pods], &[], overlap::ranges),
    check("pods", &[Pods], &[], pods::wiring),
    check(
        "hostports",
        &[Pods],
        &[Firewall, Listeners],
        hostports::rules,
    ),
    check("firewall", &[Configs, Pods], &[Firewall], filter::drops),
    check("iptables-backends", &[], &[Firewall], filter::split),
    check("modules", &[], &[], kernel::modules),
    check("forwarding", &[], &[], kernel::forwarding),
    check("rp-filter", &[], &[], kernel::reverse_path),
    check("mtu", &[], &[Pods], kernel::mtu),
    check("conntrack", &[], &[], kernel::conntrack),
    check(
        "calico-address",
        &[Configs, Processes],
        &[],
        calico::node_address,
    ),
    check(
        "network-managers",
        &[Configs, Processes],
        &[],
        managers::interference,
    ),
    check("liqo-node", &[], &[Firewall, Ipsets, Processes], liqo::node),
    check("liqo-objects", &[], &[], liqo::objects),
    check("virtual-nodes", &[], &[], cluster::daemon_sets),
];

impl Check {
    pub fn run(&self, case: &Case<'_>) -> Outcome {
        let mut outcome = Outcome::default();
        let unread = |sources: &'static [Source]| {
            case.node
                .unread
                .iter()
                .filter(|unread| sources.contains(&unread.source))
        };
        for unread in unread(self.needs).chain(unread(self.uses)) {
            outcome.unreadable(&unread.cause);
        }
        if unread(self.needs).next().is_none() {
            (self.judge)(case, &mut outcome);
        }
        outcome
    }
}

#[derive(Default)]
pub struct Outcome {
    pub findings: Vec<Finding>,
    pub gaps: Vec<Gap>,
}

/// Why a check could not run, or not in full.
#[derive(Debug, Serialize)]
pub struct Gap {
    pub reason: String,
    /// Something on the node could not be read, as opposed to an input that nobody supplied.
    pub unreadable: bool,
}

impl Outcome {
    fn found(
        &mut self,
        code: Code,
        severity: Severity,
        object: impl Into<String>,
        evidence: impl Into<String>,
        remedy: impl Into<String>,
    ) {
        self.findings
            .push(code.finding(severity, object, evidence, remedy));
    }

    fn unknown(&mut self, reason: impl ToString) {
        self.gaps.push(Gap {
            reason: reason.to_string(),
            unreadable: false,
        });
    }

    fn unreadable(&mut self, reason: impl ToString) {
        self.gaps.push(Gap {
            reason: reason.to_string(),
            unreadable: true,
        });
    }
}

/// A snapshot, sorted by owner. The checks share it, so that one cause gives one finding.
pub struct Case<'a> {
    pub snapshot: &'a Snapshot,
    pub node: &'a Observed,
    /// The config of the primary that is meant to serve the node.
    pub live: Option<&'a Overview>,
    pub cni: Option<Cni>,
    /// The live primary's things.
    pub own: Vec<Item>,
    /// The things of each other CNI that has some, whether or not it still runs.
    pub others: Vec<Leftovers>,
}

impl<'a> Case<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let node = &snapshot.node;
        let live = node.live(None);
        let cni = live.and_then(Cni::of);
        let has_config = |cni| node.candidates().any(|config| Cni::of(config) == Some(cni));
        let mut others: Vec<Leftovers> = Vec::new();
        for other in [
            Cni::Canal,
            Cni::Calico,
            Cni::Flannel,
            Cni::Weave,
            Cni::Kindnet,
            Cni::Cilium,
            Cni::Liqo,
            Cni::Bridge,
        ] {
            // Only its config tells Canal from Calico beside flannel.
            if Some(other) == cni || (other == Cni::Canal && !has_config(other)) {
                continue;
            }
            let mut parts = other.parts();
            parts.retain(|part| others.iter().all(|earlier| !earlier.parts.contains(part)));
            let found = Leftovers::of_parts(other, parts, node, live);
            // A bare cni0 is no sign of flannel.
            let only_bridge = |item: &Item| matches!(item, Item::Link(link) if link.name == "cni0" || link.controller.is_some());
            if found.certain
                && !found
                    .items
                    .iter()
                    .all(|item| other == Cni::Flannel && only_bridge(item))
            {
                others.push(found);
            }
        }
        let own = cni
            .map(|cni| Leftovers::find(cni, node, None).items)
            .unwrap_or_default();
        Self {
            snapshot,
            node,
            live,
            cni,
            own,
            others,
        }
    }

    /// Those of the other CNIs that no daemon keeps going.
    fn dead(&self) -> impl Iterator<Item = &Leftovers> {
        self.others.iter().filter(|other| other.daemons.is_empty())
    }

    fn own_links(&self) -> impl Iterator<Item = &Link> {
        self.own.iter().filter_map(Item::link)
    }

    fn own_routes(&self) -> impl Iterator<Item = &Route> {
        self.own.iter().filter_map(Item::route)
    }

    /// The links that wrap pod traffic for other nodes.
    fn tunnels(&self) -> impl Iterator<Item = &Link> {
        self.own_links()
            .filter(|link| link.up && crate::leftovers::is_tunnel(link))
    }

    fn liqo_links(&self) -> impl Iterator<Item = &Link> {
        self.node
            .links
            .values()
            .filter(|link| link.name.starts_with("liqo."))
    }

    fn runs(&self, program: &str) -> bool {
        self.node
            .processes
            .iter()
            .any(|process| process.name == program)
    }
}

/// A config's CNI, or else the type of its first plugin.
pub fn name_of(config: &Overview) -> String {
    Cni::of(config).map_or_else(
        || config.kinds().next().unwrap_or_default().to_owned(),
        |cni| cni.to_string(),
    )
}

/// `text` as one word of a command that an operator will paste into a shell.
fn word(text: impl AsRef<str>) -> String {
    shlex::try_quote(&printable(text.as_ref()))
        .unwrap_or_default()
        .into_owned()
}

/// One line of evidence for each item, whatever the items hold.
fn lines(items: impl IntoIterator<Item = String>) -> String {
    items
        .into_iter()
        .map(|item| printable(&item))
        .collect::<Vec<_>>()
        .join("\n")
}
