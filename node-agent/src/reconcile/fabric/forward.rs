//! Getting the fabrics' packets through other programs' FORWARD chains.
//!
//! An accept in berth's own table would not undo their drop, so it goes into the chain that drops:
//! after every rule that can judge a packet, network policy among them, and before the catch-all.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_dataplane::finding::{Finding, Severity};

use super::decided::Decided;
use super::drops::{FIREWALLD, OBSTACLE, firewalld, forward_drop, input_drop, refusal};
use super::end::would_change;
use super::gaps::{self, COMMENT, Gap};
use super::intent::Intent;
use crate::config::Mode;
use crate::firewall::{
    self, Action, Backend, Chain, Edit, Hook, IPTABLES_TABLES, Rule, Ruleset, TableId, Tracer,
    Unknown,
};
use crate::host::tool;
use crate::reconcile::Pass;

/// Large or busy, and with no catch-all.
const UNREAD: [&str; 3] = ["kube-proxy", "calico", "cni_hostport"];
/// Reading starts programs, so under kube-proxy's churn it gets a tenth of the time at most.
const REST_FACTOR: u32 = 10;
const LEAST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(10);

/// Whether an nftables table of this name could drop all forwarded packets.
pub fn matters(table: &str) -> bool {
    let is_other = table != "filter" && IPTABLES_TABLES.contains(&table);
    !(is_other || table.starts_with("berth") || UNREAD.contains(&table))
}

#[derive(Default)]
pub struct Forward {
    /// The chains may have changed since they were last read.
    pub touched: bool,
    rested: Option<Instant>,
    findings: Vec<Finding>,
}

impl Forward {
    pub fn keep(&mut self, decided: &Decided, pass: &mut Pass<'_>) {
        let started = Instant::now();
        match self.rested.filter(|rested| started < *rested) {
            _ if !self.touched => {}
            Some(rested) => pass.again_at(rested),
            None => {
                self.touched = false;
                self.findings = converge(decided, pass.mode);
                let rest = (started.elapsed() * REST_FACTOR).clamp(LEAST_REST, LONGEST_REST);
                self.rested = Some(Instant::now() + rest);
            }
        }
        self.findings
            .iter()
            .cloned()
            .for_each(|finding| pass.finding(finding));
    }
}

/// With no fabric, only a table that may hold berth's rules is worth starting a program for.
fn read(has_fabrics: bool) -> Ruleset {
    Ruleset::read(|id| {
        matters(&id.name) && (has_fabrics || firewall::may_have_comment(id, COMMENT))
    })
}

/// Whether berth's rules may be there on a node that shows no other sign of a fabric.
pub fn may_be_left() -> bool {
    let ruleset = read(false);
    // Without its tool, nobody has restored rules into a legacy table.
    let is_unwritable = |unknown: &Unknown| matches!(&unknown.cause, firewall::Error::Tool(tool::Error::Absent(name)) if name.contains("legacy"));
    !(ruleset.unknown.iter().all(is_unwritable)
        && plan(&ruleset, &BTreeMap::new()).edits.is_empty())
}

/// Makes the accepts as the fabrics need them, and returns what stands in the way.
pub fn converge(decided: &Decided, mode: Mode) -> Vec<Finding> {
    let fabrics = &decided.fabrics;
    let look = || {
        let ruleset = read(!fabrics.is_empty());
        let plan = plan(&ruleset, fabrics);
        (ruleset, plan)
    };
    let (mut ruleset, mut plan) = look();
    let mut failure = None;
    // An iptables rule is placed by number, so a rival's change meanwhile can misplace it.
    for _ in 0..2 {
        if mode != Mode::Observe && !plan.edits.is_empty() {
            failure = firewall::apply(&plan.edits).err();
            (ruleset, plan) = look();
        }
    }
    let doubt = match fabrics.is_empty() {
        true => "berth's rules for the fabrics may remain in it",
        false => "cannot tell what it does to the fabrics' packets",
    };
    let unknown = ruleset.unknown.iter().map(|unknown| {
        Finding::new(
            "firewall-unreadable",
            Severity::Warning,
            &unknown.place,
            format!("{doubt}: {}", unknown.cause),
            "make this backend's tool available to the agent",
        )
    });
    let undone = plan.edits.first().map(|(table, _)| {
        let fault = "berth's rules for the fabrics' packets are not as they should be";
        match (mode, failure) {
            (Mode::Observe, _) => would_change(&table.to_string(), fault.to_owned()),
            (_, failure) => Finding::new(
                OBSTACLE,
                Severity::Error,
                table.to_string(),
                failure.map_or(fault.to_owned(), |failure| format!("{fault}: {failure}")),
                format!(
                    "look for the comment \"{COMMENT}\" in that table; the agent keeps retrying"
                ),
            ),
        }
    });
    let mut findings: Vec<_> = unknown.chain(undone).collect();
    let all = Tracer::new(&ruleset.tables);
    findings.extend(
        fabrics
            .iter()
            .filter_map(|(name, intent)| input_drop(&all, name, intent)),
    );
    let explained: Vec<_> = (plan.edits.iter().map(|(table, _)| table))
        .chain(plan.refusals.iter().map(|(table, _)| table))
        .collect();
    let unexplained = ruleset
        .tables
        .iter()
        .filter(|table| !explained.contains(&&table.id));
    let (zones, others): (Vec<_>, Vec<_>) =
        unexplained.partition(|table| table.id.name == FIREWALLD);
    let (zones, others) = (Tracer::new(zones), Tracer::new(others));
    for (name, intent) in fabrics {
        findings.extend(firewalld(&zones, name, intent));
        findings.extend(forward_drop(&others, name, intent, &decided.prefixes));
    }
    findings.extend(plan.refusals.into_iter().map(|(_, finding)| finding));
    findings
}

struct Plan {
    edits: Vec<(TableId, Edit)>,
    /// One for each FORWARD chain that drops and has no safe place for the accepts.
    refusals: Vec<(TableId, Finding)>,
}

fn plan(ruleset: &Ruleset, fabrics: &BTreeMap<String, Intent>) -> Plan {
    let (mut edits, mut refusals) = (Vec::new(), Vec::new());
    for table in ruleset
        .tables
        .iter()
        .filter(|table| table.id.name != FIREWALLD)
    {
        let mut cidrs = fabrics.values().flat_map(|intent| &intent.cidrs);
        let is_needed = cidrs.any(|cidr| table.id.family.sees(cidr.ip()));
        let entries = table
            .chains
            .iter()
            .filter(|chain| is_needed && chain.base.is_some_and(|base| base.hook == Hook::Forward));
        let mut gaps = Vec::new();
        for entry in entries {
            match gaps::find(table, entry) {
                Ok(found) => gaps.extend(found),
                Err(place) => refusals.push(refusal(place)),
            }
        }
        for chain in &table.chains {
            let gap = gaps.iter().find(|gap| gap.chain.name == chain.name);
            let mends = mend(chain, gap, table.id.backend);
            edits.extend(mends.into_iter().map(|edit| (table.id.clone(), edit)));
        }
    }
    Plan { edits, refusals }
}

/// The edits that leave the accepts at `gap`, or nowhere.
fn mend(chain: &Chain, gap: Option<&Gap<'_>>, backend: Backend) -> Vec<Edit> {
    let is_ours = |rule: &&Rule| rule.comment == COMMENT;
    let ours: Vec<_> = chain.rules.iter().filter(is_ours).collect();
    let deletions = ours.iter().map(|&rule| Edit::DeleteRule {
        chain: chain.name.clone(),
        rule: rule.clone(),
    });
    let Some(gap) = gap else {
        return deletions.collect();
    };
    let (before, after) = chain.rules.split_at(gap.at);
    let accepts = gaps::pair(gap.returns);
    // Felix keeps rules of this harmless kind last, and would fight for the place.
    let is_harmless = |rule: &&Rule| {
        is_ours(rule)
            || matches!(
                rule.action,
                Action::Accept | Action::Continue | Action::SetMark { .. }
            )
    };
    let tail = || before.iter().rev().take_while(is_harmless);
    if ours.len() == accepts.len()
        && accepts
            .iter()
            .all(|accept| tail().any(|rule| accept.is(rule)))
    {
        return Vec::new();
    }
    let place = after.first().and_then(|next| match backend {
        Backend::Nftables => next.handle,
        _ => Some(before.iter().filter(|rule| !is_ours(rule)).count() as u64 + 1),
    });
    let insertions = accepts.map(|accept| Edit::InsertRule {
        chain: chain.name.clone(),
        before: place,
        accept,
    });
    deletions.chain(insertions).collect()
}
