//! The checks. Each is a pure function of the snapshot.

mod backends;
mod calico;
mod case;
mod cluster;
mod configs;
pub mod filter;
pub mod hostports;
mod leftovers;
mod liqo;
mod managers;
mod modules;
mod mtu;
mod overlap;
pub mod pods;
mod primary;
pub mod probes;
mod sysctls;

use berth_dataplane::finding::{Finding, Severity};
use serde::Serialize;

pub use self::case::{Case, name_of};
use super::code::Code;
use crate::leftovers::Source;
use crate::leftovers::Source::{Configs, Files, Firewall, Ipsets, Listeners, Pods, Processes};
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
    check("iptables-backends", &[], &[Firewall], backends::split),
    check("modules", &[], &[], modules::needed),
    check("forwarding", &[], &[], sysctls::forwarding),
    check("rp-filter", &[], &[], sysctls::reverse_path),
    check("mtu", &[], &[Pods], mtu::fit),
    check("conntrack", &[], &[], sysctls::conntrack),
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

/// `text` as one word of a command that an operator will paste into a shell.
fn word(text: impl AsRef<str>) -> String {
    shlex::try_quote(&printable(text.as_ref()))
        .unwrap_or_default()
        .into_owned()
}

/// The command that hides a config from the runtime.
fn set_aside(path: &str) -> String {
    format!("mv {} {}", word(path), word(format!("{path}.bak")))
}

/// One line of evidence for each item, whatever the items hold.
fn lines(items: impl IntoIterator<Item = String>) -> String {
    items
        .into_iter()
        .map(|item| printable(&item))
        .collect::<Vec<_>>()
        .join("\n")
}
