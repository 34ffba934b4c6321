//! One hostPort, step by step from the wire to the pod.

use std::fmt;

use anstyle::AnsiColor;
use berth_dataplane::finding::Finding;
use serde::Serialize;

use super::checks::hostports::{self, Wanted};
use super::checks::{Case, filter, pods, probes};
use super::report::write_finding;
use super::{Report, Snapshot};
use crate::firewall::{Hook, Packet, portmap};
use crate::host::sockets::Listener;
use crate::leftovers::Source;
use crate::output::{paint, printable};

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub port: u16,
    /// Some pod asks for the port, and no step of any way fails or is hidden.
    pub healthy: bool,
    pub ways: Vec<Way>,
    /// What else has the port.
    pub notes: Vec<String>,
    pub findings: Vec<Finding>,
}

/// The way to one pod, for one protocol and family.
#[derive(Debug, Serialize)]
pub struct Way {
    pub pod: String,
    pub protocol: String,
    pub steps: Vec<Step>,
}

#[derive(Debug, Serialize)]
pub struct Step {
    pub step: &'static str,
    /// `None` where it could not be established.
    pub passes: Option<bool>,
    pub detail: String,
}

pub fn explain(snapshot: &Snapshot, port: u16) -> Explanation {
    let case = Case::new(snapshot);
    let (node, claims) = (case.node, hostports::claims(&case));
    let mut wanted = hostports::wanted(&case);
    wanted.retain(|each| each.mapping.host_port == port);

    let mut findings = Report::of(snapshot).findings;
    let names_port = |text: &str| {
        text.split(|c: char| !c.is_ascii_digit())
            .any(|number| number == port.to_string())
    };
    findings.retain(|finding| match finding.code.as_str() {
        "forwarding-off" => !wanted.is_empty(),
        code => {
            code.starts_with("hostport-")
                && (names_port(&finding.object) || names_port(&finding.evidence))
        }
    });
    let mut ways = Vec::new();
    for each in &wanted {
        let mut steps = Vec::new();
        let mut step = |step, (passes, detail)| {
            steps.push(Step {
                step,
                passes,
                detail,
            })
        };
        let packet = arrival(&case, each);
        step("arrives", admission(&case, each, packet.as_ref()));
        step(
            "is translated",
            translation(&case, each, packet.as_ref(), each.winner(&claims)),
        );

        let (blocks, doubts) = filter::trace(&case, &[probes::host_port(&case, each)]);
        let switch = if each.target.is_ipv4() {
            "net/ipv4/ip_forward"
        } else {
            "net/ipv6/conf/all/forwarding"
        };
        let unread = node
            .unread
            .iter()
            .find(|unread| unread.source == Source::Firewall);
        step(
            "is forwarded",
            match (
                blocks.first(),
                unread
                    .map(ToString::to_string)
                    .or(doubts.into_iter().next()),
            ) {
                _ if snapshot.setting(switch) == Some(0) => (Some(false), format!("{switch} is 0")),
                (Some(block), _) => (Some(false), format!("dropped by {}", block.place)),
                (None, Some(doubt)) => (None, doubt),
                (None, None) => (
                    Some(true),
                    "no rule drops it; network policy is not judged".to_owned(),
                ),
            },
        );

        let fault = pods::fault(&case, each.pod);
        step(
            "reaches the pod",
            match (&fault, node.route_to(each.target.ip())) {
                (Some(fault), _) => (Some(false), fault.evidence.clone()),
                (None, Some(route)) => (Some(true), format!("by {}", node.describe_route(route))),
                (None, None) => (Some(false), "there is no route to it".to_owned()),
            },
        );
        step("is answered", answer(snapshot, each));
        for finding in blocks.iter().map(filter::Block::finding).chain(fault) {
            findings.extend((!findings.contains(&finding)).then_some(finding));
        }
        ways.push(Way {
            pod: each.pod.name.clone(),
            protocol: each.mapping.protocol.to_string(),
            steps,
        });
    }

    let mut notes = Vec::from_iter(
        wanted
            .is_empty()
            .then(|| "no running pod is known to have asked for this port".to_owned()),
    );
    notes.extend(
        node.unread
            .iter()
            .map(|unread| format!("not read: {unread}")),
    );
    let strays = claims.get(&port).into_iter().flatten().filter(|claim| {
        wanted
            .iter()
            .all(|each| each.target != claim.translation.target)
    });
    notes.extend(strays.map(|claim| format!("another rule has it: {}", claim.shown)));
    let listeners = node
        .listeners
        .iter()
        .filter(|listener| listener.address.port() == port);
    notes.extend(listeners.map(|listener| {
        format!(
            "the host listens on {}/{}",
            listener.address, listener.protocol
        )
    }));
    let fails = ways
        .iter()
        .flat_map(|way| &way.steps)
        .any(|step| step.passes == Some(false));
    Explanation {
        port,
        healthy: !ways.is_empty() && !fails && findings.is_empty() && node.unread.is_empty(),
        ways,
        notes,
        findings,
    }
}

type Verdict = (Option<bool>, String);

/// A caller's first packet, to the pod's hostIP or else to the node's own address.
fn arrival(case: &Case<'_>, wanted: &Wanted<'_>) -> Option<Packet> {
    let node = case.node;
    let address = match wanted.host_ip() {
        Some(ip) => node.addresses.iter().find(|address| address.ip() == ip),
        None => node.uplinks().chain(&node.addresses).find(|address| {
            address.ip().is_ipv4() == wanted.target.is_ipv4()
                && !address.ip().is_loopback()
                && !address.is_link_local()
        }),
    }?;
    Some(Packet {
        destination: address.ip(),
        in_link: Some(node.link_name(address.link)),
        out_link: None,
        port: wanted.mapping.host_port,
        translated: false,
        ..probes::host_port(case, wanted).packet
    })
}

fn admission(case: &Case<'_>, wanted: &Wanted<'_>, packet: Option<&Packet>) -> Verdict {
    let Some(packet) = packet else {
        return (
            Some(false),
            format!(
                "the node does not have {}",
                wanted
                    .host_ip()
                    .map_or("an address of that family".to_owned(), |ip| ip.to_string())
            ),
        );
    };
    match case.tracer.certain_drop(Hook::Prerouting, packet) {
        Some(place) => (Some(false), format!("dropped by {place}")),
        None => (
            Some(true),
            format!(
                "at {} on {}",
                packet.destination,
                packet.in_link.as_deref().unwrap_or_default()
            ),
        ),
    }
}

fn translation(
    case: &Case<'_>,
    wanted: &Wanted<'_>,
    packet: Option<&Packet>,
    winner: Option<&hostports::Claim<'_>>,
) -> Verdict {
    // A Service on the same address and port comes before any hostPort.
    let fates = packet
        .into_iter()
        .flat_map(|packet| case.tracer.trace(Hook::Prerouting, packet));
    let mut translations = fates
        .filter(|(entry, _)| entry.chain.base.is_some_and(|base| base.priority <= -100))
        .filter_map(|(_, fate)| fate.translated);
    let is_portmaps = |place: &crate::firewall::Place<'_>| {
        place.table.name == portmap::TABLE || place.chain.name.starts_with("CNI-DN-")
    };
    if let Some((place, _)) = translations.next().filter(|(place, _)| !is_portmaps(place)) {
        return (Some(false), format!("taken first by {place}"));
    }
    match winner {
        Some(claim) if claim.translation.target == wanted.target => {
            (Some(true), format!("by {}", claim.shown))
        }
        Some(claim) => (Some(false), format!("taken first by {}", claim.shown)),
        None => (Some(false), "no rule maps it".to_owned()),
    }
}

fn answer(snapshot: &Snapshot, wanted: &Wanted<'_>) -> Verdict {
    let (target, protocol) = (wanted.target, wanted.mapping.protocol.as_str());
    let listeners = match snapshot.pod_listeners.get(&wanted.pod.name) {
        _ if protocol == "sctp" => return (None, "SCTP listeners are not read".to_owned()),
        Some(Ok(listeners)) => listeners,
        Some(Err(cause)) => return (None, format!("cannot look inside the pod: {cause}")),
        None => return (None, "the pod's namespace is not known".to_owned()),
    };
    let on_port = || {
        listeners.iter().filter(|listener| {
            listener.protocol == protocol && listener.address.port() == target.port()
        })
    };
    let answers = |listener: &&Listener| {
        let ip = listener.address.ip();
        ip == target.ip() || (ip.is_unspecified() && (ip.is_ipv6() || target.is_ipv4()))
    };
    match (on_port().find(answers), on_port().next()) {
        (Some(listener), _) => (
            Some(true),
            format!("the pod listens on {}", listener.address),
        ),
        (None, Some(listener)) => (
            Some(false),
            format!(
                "the pod listens only on {}, not on {target}",
                listener.address
            ),
        ),
        (None, None) => (
            Some(false),
            format!("nothing in the pod listens on {target}"),
        ),
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for way in &self.ways {
            writeln!(
                f,
                "Port {}/{} of {}",
                self.port,
                way.protocol,
                printable(&way.pod)
            )?;
            for step in &way.steps {
                let (colour, mark) = match step.passes {
                    Some(true) => (AnsiColor::Green, "yes"),
                    Some(false) => (AnsiColor::Red, "NO "),
                    None => (AnsiColor::Yellow, "?  "),
                };
                writeln!(
                    f,
                    "  {:16} {}  {}",
                    step.step,
                    paint(colour.on_default(), mark),
                    printable(&step.detail)
                )?;
            }
            writeln!(f)?;
        }
        for note in &self.notes {
            writeln!(f, "Port {}: {}", self.port, printable(note))?;
        }
        if !self.notes.is_empty() {
            writeln!(f)?;
        }
        self.findings
            .iter()
            .try_for_each(|finding| write_finding(f, finding))
    }
}
