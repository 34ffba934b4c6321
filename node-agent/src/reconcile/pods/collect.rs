//! portmap's rules come before berth's, so those that no live pod needs are removed.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use berth_conflist::entry::Protocol;
use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::hostport::Port;
use berth_dataplane::hostport::flows::{self, Stale};
use berth_dataplane::netlink::{Family, Kernel};
use berth_dataplane::sandbox::{Census, Liveness};

use super::adopt::Strays;
use super::roster::Roster;
use crate::firewall::portmap::{self, Container, Survey};
use crate::reconcile::Pass;

/// What is known of the pods that rules may belong to.
pub struct Residents<'a> {
    /// Whether each known container lives.
    liveness: HashMap<&'a str, bool>,
    /// The containers whose ports berth serves, and at which addresses.
    served: HashSet<(&'a str, IpAddr)>,
    /// The addresses of the known containers that live.
    spoken_for: HashSet<IpAddr>,
    /// Taken after the rules were listed, so that it cannot predate their pod.
    census: Census,
}

impl<'a> Residents<'a> {
    /// `berth_serves` says that berth's own rules are in force and will stay so.
    pub fn new(
        roster: &'a Roster,
        strays: &'a Strays,
        kernel: &mut Kernel,
        berth_serves: bool,
    ) -> anyhow::Result<Self> {
        let live = roster.live();
        let served = live
            .iter()
            .filter(|record| berth_serves && !record.mappings.is_empty());
        let mut residents = Self {
            liveness: HashMap::new(),
            served: served
                .flat_map(|record| {
                    record
                        .sandbox
                        .ips()
                        .map(|ip| (record.container.as_str(), ip))
                })
                .collect(),
            spoken_for: HashSet::new(),
            census: Census::take(&mut kernel.routes)?,
        };
        let strays = strays
            .0
            .iter()
            .map(|stray| (&stray.record, stray.liveness != Liveness::Dead));
        let recorded = roster
            .dead()
            .map(|record| (record, false))
            .chain(live.iter().map(|record| (*record, true)));
        for (record, lives) in recorded.chain(strays) {
            *residents.liveness.entry(&record.container).or_default() |= lives;
            residents
                .spoken_for
                .extend(record.sandbox.ips().filter(|_| lives));
        }
        Ok(residents)
    }

    /// A container that nothing names is dead if its address is in no pod, or in another's.
    pub fn is_dead(&self, container: &Container) -> bool {
        let is_lost = |target: &IpAddr| {
            self.spoken_for.contains(target)
                || !(self.census.is_in_use(*target) || self.census.is_in_use_elsewhere(*target))
        };
        match self.liveness.get(container.id.as_str()) {
            Some(lives) => !lives,
            None => !container.targets.is_empty() && container.targets.iter().all(is_lost),
        }
    }

    pub fn needless<'s>(&self, survey: &'s Survey) -> Vec<&'s Container> {
        let is_needless = |container: &&Container| {
            // A container's second network may have a portmap of its own.
            let is_served = |target: &IpAddr| self.served.contains(&(&container.id, *target));
            container.targets.iter().any(is_served) || self.is_dead(container)
        };
        survey.containers.iter().filter(is_needless).collect()
    }

    /// Removes the rules, and the UDP flows that they still send to dead pods.
    pub fn remove(&self, kernel: &mut Kernel, containers: &[&Container]) -> anyhow::Result<()> {
        portmap::remove(containers.iter().copied())?;
        let dead = containers
            .iter()
            .filter(|container| self.is_dead(container));
        let ports = dead.flat_map(|container| &container.ports);
        let stale = ports
            .filter(|port| port.protocol == Protocol::Udp.as_str())
            .map(|port| {
                let target = port.target.ip();
                let (family, protocol) = (Family::of(target), Protocol::Udp);
                Stale::Reaching(
                    Port {
                        family,
                        protocol,
                        number: port.host_port,
                        address: port.host_ip,
                    },
                    target,
                )
            });
        Ok(flows::flush(kernel, &stale.collect::<BTreeSet<_>>())?)
    }
}

pub fn stale_rules(container: &Container) -> Finding {
    let rule = container
        .ports
        .first()
        .map(|port| format!(": {}", port.rule));
    Finding::new(
        "portmap-stale",
        Severity::Warning,
        format!("container {}", container.id),
        format!(
            "it is gone, but portmap's rules for it are still in {}{}",
            container.table,
            rule.unwrap_or_default()
        ),
        "manage mode removes them",
    )
}

/// Marks the ports that a live container's portmap rules take first, and reports each such container.
pub fn report_shadows<'a>(kept: impl Iterator<Item = &'a Container>, pass: &mut Pass<'_>) {
    let mut rules = HashMap::<_, Vec<_>>::new();
    for container in kept {
        for rule in &container.ports {
            let key = (rule.protocol.clone(), rule.host_port, rule.target.is_ipv4());
            rules.entry(key).or_default().push((container, rule));
        }
    }
    let mut findings = BTreeMap::new();
    for port in &mut pass.facts.ports {
        let key = (port.protocol.clone(), port.host_port, port.pod_ip.is_ipv4());
        let overlaps = |rule: &portmap::Port| {
            rule.host_ip
                .zip(port.host_ip)
                .is_none_or(|(theirs, ours)| theirs == ours)
        };
        let mut rivals = rules.get(&key).into_iter().flatten();
        if let Some((container, rule)) =
            rivals.find(|(_, rule)| rule.target.ip() != port.pod_ip && overlaps(rule))
        {
            port.ready = false;
            findings.entry(&container.id).or_insert_with(|| {
                Finding::new(
                    "hostport-shadowed",
                    Severity::Error,
                    format!("pod {}", port.pod),
                    format!(
                        "portmap sends its hostPort {} to the live container {} first: {}",
                        port.host_port, container.id, rule.rule
                    ),
                    "stop that container, or give one of them another port",
                )
            });
        }
    }
    findings
        .into_values()
        .for_each(|finding| pass.finding(finding));
}

pub fn unreadable(survey: &Survey) -> impl Iterator<Item = Finding> {
    survey.unknown.iter().map(|unknown| {
        Finding::new(
            "portmap-unknown",
            Severity::Warning,
            &unknown.place,
            format!(
                "portmap's rules there could shadow a hostPort, and cannot be read: {}",
                unknown.cause
            ),
            "install nft and iptables where the agent runs",
        )
    })
}
