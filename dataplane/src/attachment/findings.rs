//! A plan in words, for CHECK, status and observe mode alike.

use super::Record;
use crate::finding::{Finding, Severity};
use crate::hostport::{Port, TABLE, Wrong};
use crate::net::Step;
use crate::sandbox::Census;

const HEALED: &str = "run berth-agent in manage mode, which mends this without a restart";
/// How many faults of one kind a finding spells out.
const SHOWN: usize = 3;

pub fn veth_gone(record: &Record) -> Finding {
    let link = record
        .host_side
        .as_ref()
        .map(|side| &side.veth)
        .or(record.sandbox.host_links.last());
    let evidence = match link {
        Some(name) => format!("its host veth {name} is gone, so it has no network"),
        None => "its link is gone, so it has no network".to_owned(),
    };
    let remedy = "only the primary can make a new veth: delete the pod";
    Finding::new(
        "pod-veth-gone",
        Severity::Error,
        record.to_string(),
        evidence,
        remedy,
    )
}

/// Whether a pod whose link berth does not mend is cut off from the node.
pub fn unplugged(record: &Record, census: &Census) -> Option<Finding> {
    let veth = census
        .host_end(&record.sandbox)
        .filter(|_| record.host_side.is_none())?;
    let bridge = (record.sandbox.host_links.first()).filter(|first| **first != veth.name);
    let evidence = match bridge.map(|name| (name, census.link(name))) {
        _ if !veth.up => format!("its host veth {} is down", veth.name),
        Some((name, None)) => format!("its bridge {name} is gone"),
        Some((name, Some(bridge)))
            if bridge.kind == "bridge" && veth.controller != Some(bridge.index) =>
        {
            format!("its host veth {} is not in the bridge {name}", veth.name)
        }
        Some((name, Some(bridge))) if bridge.kind == "bridge" && !bridge.up => {
            format!("its bridge {name} is down")
        }
        _ => return None,
    };
    let remedy = "these links are the primary's: put them back, or delete the pod";
    Some(Finding::new(
        "pod-unplugged",
        Severity::Error,
        record.to_string(),
        evidence,
        remedy,
    ))
}

pub fn host_side(record: &Record, steps: &[Step]) -> Option<Finding> {
    let evidence = format!(
        "on the node, {}",
        summary(steps.iter().map(Step::to_string))?
    );
    Some(Finding::new(
        "pod-host-side",
        Severity::Error,
        record.to_string(),
        evidence,
        HEALED,
    ))
}

pub fn pod_routes(record: &Record, steps: &[Step]) -> Option<Finding> {
    let evidence = format!(
        "in the pod, {}",
        summary(steps.iter().map(Step::to_string))?
    );
    Some(Finding::new(
        "pod-routes",
        Severity::Error,
        record.to_string(),
        evidence,
        HEALED,
    ))
}

pub fn ports(record: &Record, wrong: &[(&Port, &Wrong)]) -> Option<Finding> {
    let evidence = summary(wrong.iter().map(|(port, wrong)| match wrong.rival {
        Some(rival) => format!("hostPort {port} leads to {rival}"),
        None => format!("hostPort {port} has no rule"),
    }))?;
    Some(Finding::new(
        "hostport-missing",
        Severity::Error,
        record.to_string(),
        evidence,
        match wrong.iter().any(|(_, wrong)| wrong.rival.is_some()) {
            true => "the newest claim wins a port: give each pod a hostPort of its own",
            false => HEALED,
        },
    ))
}

pub fn table() -> Finding {
    let evidence = "chains or rules that hostPorts need are missing";
    Finding::new(
        "hostport-table",
        Severity::Error,
        format!("table inet {TABLE}"),
        evidence,
        HEALED,
    )
}

fn summary(faults: impl ExactSizeIterator<Item = String>) -> Option<String> {
    let count = faults.len();
    let mut shown: Vec<_> = faults.take(SHOWN).collect();
    if count > SHOWN {
        shown.push(format!("and {} more", count - SHOWN));
    }
    (count > 0).then(|| shown.join(", "))
}
