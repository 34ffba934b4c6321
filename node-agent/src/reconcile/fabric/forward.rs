//! Getting the fabrics' packets through other programs' FORWARD chains.
//!
//! An accept in berth's own table would not undo their drop, so it goes into the chain that drops:
//! after every rule that can judge a packet, network policy among them, and before the catch-all.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_dataplane::finding::{Finding, Severity};

use super::end::would_change;
use super::ids::{Ids, NODE, PORT};
use super::intent::Intent;
use crate::config::Mode;
use crate::firewall::{
    self, Accept, Action, Backend, Chain, Edit, Hook, IPTABLES_TABLES, Packet, Rule, Ruleset,
    Table, TableId, Test,
};
use crate::reconcile::Pass;

/// The code of the finding about a table that cannot be read.
pub const UNREADABLE: &str = "firewall-unreadable";
const COMMENT: &str = "berth fabric";
const FIREWALLD: &str = "firewalld";
/// Large or busy, and with no catch-all.
const UNREAD: [&str; 3] = ["kube-proxy", "calico", "cni_hostport"];
/// Reading starts programs, so under kube-proxy's churn it gets a tenth of the time at most.
const REST_FACTOR: u32 = 10;
const LEAST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(10);
const DEPTH: usize = 16;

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
    pub fn keep(&mut self, fabrics: &BTreeMap<String, Intent>, pass: &mut Pass<'_>) {
        let started = Instant::now();
        match self.rested.filter(|rested| started < *rested) {
            _ if !self.touched => {}
            Some(rested) => pass.again_at(rested),
            None => {
                self.touched = false;
                self.findings = converge(fabrics, pass.mode);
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

/// Makes the accepts as `fabrics` need them, and returns what stands in the way.
pub fn converge(fabrics: &BTreeMap<String, Intent>, mode: Mode) -> Vec<Finding> {
    let look = || {
        let ruleset = Ruleset::read(|id| matters(&id.name));
        let edits = plan(&ruleset, fabrics);
        (ruleset, edits)
    };
    let (mut ruleset, mut edits) = look();
    let mut failure = None;
    // An iptables rule is placed by number, so a rival's change meanwhile can misplace it.
    for _ in 0..2 {
        if mode != Mode::Observe && !edits.is_empty() {
            failure = firewall::apply(&edits).err();
            (ruleset, edits) = look();
        }
    }
    let unknown = ruleset.unknown.iter().map(|unknown| {
        Finding::new(
            UNREADABLE,
            Severity::Warning,
            &unknown.place,
            format!(
                "cannot tell what it does to the fabrics' packets: {}",
                unknown.cause
            ),
            "make this backend's tool available to the agent",
        )
    });
    let undone = edits.first().map(|(table, _)| {
        let fault = "berth's rules for the fabrics' packets are not as they should be";
        match (mode, failure) {
            (Mode::Observe, _) => would_change(&table.to_string(), fault.to_owned()),
            (_, failure) => Finding::new(
                "fabric-firewall",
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
    findings.extend(
        fabrics
            .iter()
            .filter_map(|(name, intent)| input_drop(&ruleset, name, intent)),
    );
    ruleset.tables.retain(|table| table.id.name == FIREWALLD);
    findings.extend(
        fabrics
            .iter()
            .filter_map(|(name, intent)| firewalld(&ruleset, name, intent)),
    );
    findings
}

/// What the node itself accepts is its administrator's to decide.
fn input_drop(ruleset: &Ruleset, name: &str, intent: &Intent) -> Option<Finding> {
    let (gateway, end) = (intent.gateway.as_ref()?, intent.end.as_ref()?);
    let packet = Packet {
        source: Some(gateway.address),
        in_link: Some(end.device.clone()),
        protocol: "udp".to_owned(),
        ..Packet::tcp(end.endpoint.source, PORT)
    };
    let place = ruleset.certain_drop(Hook::Input, &packet)?;
    let TableId {
        backend,
        family,
        name: table,
    } = place.table;
    let (chain, family) = (&place.chain.name, family.name());
    let remedy = match backend {
        _ if table == FIREWALLD => {
            format!("firewall-cmd --permanent --add-port={PORT}/udp && firewall-cmd --reload")
        }
        Backend::Nftables => {
            format!("nft insert rule {family} {table} {chain} udp dport {PORT} accept")
        }
        _ => format!(
            "{} -I {chain} -p udp --dport {PORT} -j ACCEPT",
            place.table.command()
        ),
    };
    Some(Finding::new(
        "fabric-input",
        Severity::Error,
        format!("fabric {name}"),
        format!("this node drops the tunnel's packets from the gateway: {place}"),
        remedy,
    ))
}

fn firewalld(ruleset: &Ruleset, name: &str, intent: &Intent) -> Option<Finding> {
    let link = Ids::of(name).link(NODE);
    let place = intent.cidrs.iter().find_map(|cidr| {
        // The pod's address is not known here, and a zone goes by the source alone.
        let packet = Packet {
            source: Some(cidr.ip()),
            in_link: Some(link.clone()),
            out_link: Some(String::new()),
            ..Packet::tcp(cidr.ip(), 0)
        };
        ruleset.certain_drop(Hook::Forward, &packet)
    })?;
    Some(Finding::new(
        "fabric-firewalld",
        Severity::Error,
        format!("fabric {name}"),
        format!(
            "firewalld drops what it brings to pods, and berth never edits firewalld's table: {place}"
        ),
        format!(
            "firewall-cmd --permanent --zone=trusted --add-interface={link} && firewall-cmd --reload"
        ),
    ))
}

fn plan(ruleset: &Ruleset, fabrics: &BTreeMap<String, Intent>) -> Vec<(TableId, Edit)> {
    let mut edits = Vec::new();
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
        let gaps: Vec<_> = entries.filter_map(|chain| gap(table, chain, 0)).collect();
        for chain in &table.chains {
            let gap = gaps.iter().find(|gap| gap.chain.name == chain.name);
            let mends = mend(chain, gap.map(|gap| gap.at), table.id.backend);
            edits.extend(mends.into_iter().map(|edit| (table.id.clone(), edit)));
        }
    }
    edits
}

/// Where the accepts belong: before the rule with this index, or at the chain's end.
struct Gap<'a> {
    chain: &'a Chain,
    at: usize,
}

/// The place at which `chain` drops whatever is left, if it does.
fn gap<'a>(table: &'a Table, chain: &'a Chain, depth: usize) -> Option<Gap<'a>> {
    let is_catch_all =
        |rule: &Rule| (rule.matches.iter()).all(|each| matches!(each.test, Test::Family(_)));
    for (at, rule) in chain
        .rules
        .iter()
        .enumerate()
        .filter(|(_, rule)| is_catch_all(rule))
    {
        let next = table
            .chains
            .iter()
            .find(|next| Some(next.name.as_str()) == rule.target());
        let within = next
            .filter(|_| depth < DEPTH)
            .and_then(|next| gap(table, next, depth + 1));
        if let Some((next, within)) = next.zip(within) {
            // An accept in a chain that INPUT shares would open the node itself.
            let entries = table
                .rules()
                .filter(|(_, rule)| rule.target() == Some(&next.name));
            return Some(if entries.count() == 1 {
                within
            } else {
                Gap { chain, at }
            });
        }
        match rule.action {
            Action::Drop => return Some(Gap { chain, at }),
            Action::Accept if rule.matches.is_empty() => return None,
            Action::Return | Action::Goto(_) if rule.matches.is_empty() => {
                return chain
                    .base
                    .is_some_and(|base| base.drops)
                    .then_some(Gap { chain, at });
            }
            _ => {}
        }
    }
    let at = chain.rules.len();
    chain
        .base
        .is_some_and(|base| base.drops)
        .then_some(Gap { chain, at })
}

/// The edits that leave the accepts at `gap`, or nowhere.
fn mend(chain: &Chain, gap: Option<usize>, backend: Backend) -> Vec<Edit> {
    let is_ours = |rule: &&Rule| rule.comment == COMMENT;
    let ours: Vec<_> = chain.rules.iter().filter(is_ours).collect();
    let deletions = ours.iter().map(|&rule| Edit::DeleteRule {
        chain: chain.name.clone(),
        rule: rule.clone(),
    });
    let Some((before, after)) = gap.and_then(|at| chain.rules.split_at_checked(at)) else {
        return deletions.collect();
    };
    let accepts = [true, false].map(|inbound| Accept {
        link_prefix: NODE.link_prefix,
        inbound,
        comment: COMMENT,
    });
    // Felix keeps rules of this harmless kind last, and would fight for the place.
    let is_harmless = |rule: &&Rule| {
        matches!(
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
