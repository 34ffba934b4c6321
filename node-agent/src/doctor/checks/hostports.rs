//! Whether each hostPort leads to the pod that asked for it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use berth_conflist::entry::Mapping;
use berth_dataplane::finding::Severity::{Error, Warning};

use super::{Case, Code, Outcome, lines, word};
use crate::doctor::snapshot::Translation;
use crate::firewall::{Backend, portmap};
use crate::leftovers::{Pod, Source};

/// These listen on a hostPort only to keep others off it.
const PLACEHOLDERS: [&str; 4] = ["kubelet", "cri-dockerd", "crio", "conmon"];

/// A hostPort rule and its owner.
pub struct Claim<'a> {
    pub translation: Translation,
    /// `None` if its pod is gone.
    pub pod: Option<&'a Pod>,
    pub container: String,
    /// The rule, and where it is.
    pub shown: String,
    /// The command that removes it.
    removal: String,
}

/// Every rule, by port, in the order in which the kernel tries them: portmap's come before berth's.
pub fn claims<'a>(case: &Case<'a>) -> BTreeMap<u16, Vec<Claim<'a>>> {
    let mut rules = Vec::new();
    for container in case
        .node
        .ruleset
        .tables
        .iter()
        .filter(|table| portmap::is_entered(table))
        .flat_map(portmap::containers)
    {
        let (pod, table) = (case.node.pod_of(&container), &container.table);
        for port in &container.ports {
            let removal = match (table.backend, port.handle) {
                (Backend::Nftables, Some(handle)) => format!(
                    "nft delete rule {} {} {} handle {handle}",
                    table.family.name(),
                    table.name,
                    word(&port.chain)
                ),
                _ => format!("{} -t nat -F {}", table.command(), word(&port.chain)),
            };
            let claim = Claim {
                translation: Translation {
                    protocol: port.protocol.clone(),
                    host_ip: port.host_ip,
                    host_port: port.host_port,
                    target: port.target,
                },
                pod,
                container: container.id.chars().take(13).collect(),
                shown: format!("{table}, chain {}: {}", port.chain, port.rule),
                removal,
            };

            let is_late =
                table.backend == Backend::Nftables && port.chain != portmap::HOST_IP_CHAIN;
            rules.push((is_late, claim));
        }
    }
    rules.sort_by_key(|(is_late, _)| *is_late);
    let mut claims: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (_, claim) in rules {
        claims
            .entry(claim.translation.host_port)
            .or_default()
            .push(claim);
    }
    let mut berths: Vec<_> = case.snapshot.translations.iter().flatten().collect();
    berths.sort_by_key(|translation| translation.host_ip.is_none());
    for translation in berths {
        claims
            .entry(translation.host_port)
            .or_default()
            .push(Claim {
                translation: translation.clone(),
                pod: case.node.pod_at(translation.target.ip()),
                container: format!("at {}", translation.target.ip()),
                shown: format!(
                    "nft inet berth: {}/{} to {}",
                    translation.host_port, translation.protocol, translation.target
                ),
                removal: "berth-agent install".to_owned(),
            });
    }
    claims
}

/// A port that a pod asked for, in one family.
pub struct Wanted<'a> {
    pub pod: &'a Pod,
    pub mapping: &'a Mapping,
    pub target: SocketAddr,
}

pub fn wanted<'a>(case: &Case<'a>) -> Vec<Wanted<'a>> {
    let mut wanted = Vec::new();
    for pod in &case.node.pods {
        for address in [true, false]
            .into_iter()
            .filter_map(|v4| pod.addresses.iter().find(|address| address.is_ipv4() == v4))
        {
            let mappings = pod.mappings.iter().filter(|mapping| {
                mapping
                    .host_ip
                    .is_none_or(|ip| ip.is_ipv4() == address.is_ipv4())
            });
            wanted.extend(mappings.map(|mapping| Wanted {
                pod,
                mapping,
                target: SocketAddr::new(*address, mapping.container_port),
            }));
        }
    }
    wanted
}

impl Wanted<'_> {
    pub fn host_ip(&self) -> Option<IpAddr> {
        self.mapping.host_ip.filter(|ip| !ip.is_unspecified())
    }

    pub fn port(&self) -> String {
        format!("{}/{}", self.mapping.host_port, self.mapping.protocol)
    }

    /// The rule that gets this port's packets.
    pub fn winner<'c, 'a>(
        &self,
        claims: &'c BTreeMap<u16, Vec<Claim<'a>>>,
    ) -> Option<&'c Claim<'a>> {
        claims.get(&self.mapping.host_port)?.iter().find(
            |Claim {
                 translation: rule, ..
             }| {
                rule.protocol == self.mapping.protocol.as_str()
                    && rule.target.is_ipv4() == self.target.is_ipv4()
                    && (rule.host_ip.is_none() || rule.host_ip == self.host_ip())
            },
        )
    }
}

pub fn rules(case: &Case<'_>, outcome: &mut Outcome) {
    if let Err(reason) = &case.snapshot.translations {
        return outcome.unreadable(reason);
    }
    let (claims, wanted) = (claims(case), wanted(case));
    let (mut unmapped, mut shadowed) = (
        BTreeMap::<_, BTreeSet<_>>::new(),
        BTreeMap::<_, BTreeSet<_>>::new(),
    );
    let mut conflicts = BTreeSet::new();
    for each in &wanted {
        match each.winner(&claims) {
            None => {
                _ = unmapped
                    .entry(&each.pod.name)
                    .or_default()
                    .insert(each.port())
            }
            Some(claim) if claim.translation.target == each.target => {}
            Some(Claim {
                pod: None,
                container,
                ..
            }) => {
                _ = shadowed.entry(container).or_default().insert(format!(
                    "{} of {}",
                    each.port(),
                    each.pod.name
                ))
            }
            Some(Claim {
                pod: Some(winner), ..
            }) => _ = conflicts.insert((each.port(), &each.pod.name, &winner.name)),
        }
    }
    let all_read = case
        .node
        .unread
        .iter()
        .all(|unread| unread.source != Source::Firewall);
    // Cilium can map hostPorts in BPF.
    let by_rules = case.cni != Some(crate::leftovers::Cni::Cilium);
    if all_read && by_rules && !unmapped.is_empty() {
        let evidence = unmapped.iter().map(|(pod, ports)| {
            format!(
                "{pod} asked for {}, and no rule maps it",
                Vec::from_iter(ports.iter().cloned()).join(", ")
            )
        });
        let object = match Vec::from_iter(unmapped.keys())[..] {
            [only] => only.to_string(),
            _ => format!("{} pods", unmapped.len()),
        };
        let mapper = case
            .node
            .active
            .as_ref()
            .is_some_and(|active| active.portmap().is_some() || active.berth_maps_ports());
        let remedy = match mapper {
            true => {
                "berth-agent install restores the rules without a restart; without berth, delete the pods"
            }
            false => {
                "the chain has no plugin for hostPorts: set hostPorts: true for the agent, or add portmap and delete the pods"
            }
        };
        outcome.found(
            Code::HostportMissing,
            Error,
            object,
            lines(evidence),
            remedy,
        );
    }
    for (port, loser, winner) in conflicts {
        let evidence = format!("{loser} asked for it, but it leads to {winner}");
        outcome.found(
            Code::HostportConflict,
            Warning,
            format!("port {port}"),
            evidence,
            "give one of them another port, or move it to another node",
        );
    }
    dead(&claims, &shadowed, outcome);
    listeners(case, &wanted, outcome);
}

fn dead(
    claims: &BTreeMap<u16, Vec<Claim<'_>>>,
    shadowed: &BTreeMap<&String, BTreeSet<String>>,
    outcome: &mut Outcome,
) {
    let mut by_container: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for claim in claims
        .values()
        .flatten()
        .filter(|claim| claim.pod.is_none())
    {
        by_container
            .entry(&claim.container)
            .or_default()
            .push(claim);
    }
    for (container, claims) in by_container {
        let (code, severity, summary) = match shadowed.get(container) {
            Some(victims) => (
                Code::HostportShadowed,
                Error,
                format!(
                    "it is gone, but its rules take {}",
                    Vec::from_iter(victims.iter().cloned()).join(", ")
                ),
            ),
            None => (
                Code::HostportStale,
                Warning,
                "it is gone, but its rules remain and will shadow the next user of its ports"
                    .to_owned(),
            ),
        };
        let evidence = lines(
            [summary]
                .into_iter()
                .chain(claims.iter().map(|claim| claim.shown.clone())),
        );
        let removals: BTreeSet<_> = claims.iter().map(|claim| claim.removal.clone()).collect();
        outcome.found(
            code,
            severity,
            format!("container {container}"),
            evidence,
            lines(removals),
        );
    }
}

fn listeners(case: &Case<'_>, wanted: &[Wanted<'_>], outcome: &mut Outcome) {
    let mut seen = BTreeSet::new();
    let mut by_port = BTreeMap::<_, Vec<_>>::new();
    for each in wanted {
        by_port
            .entry(each.mapping.host_port)
            .or_default()
            .push(each);
    }
    for listener in &case.node.listeners {
        let (ip, owner) = (
            listener.address.ip(),
            case.snapshot.listening.get(&listener.inode),
        );
        let hides = |each: &&Wanted<'_>| {
            let same_family =
                ip.is_ipv4() == each.target.is_ipv4() || (ip.is_ipv6() && ip.is_unspecified());
            let same_address =
                ip.is_unspecified() || each.host_ip().is_none_or(|host_ip| host_ip == ip);
            each.mapping.protocol.as_str() == listener.protocol && same_family && same_address
        };
        let on_port = by_port.get(&listener.address.port()).into_iter().flatten();
        let Some(each) = on_port.copied().find(hides) else {
            continue;
        };
        if owner.is_some_and(|(name, _)| PLACEHOLDERS.contains(&name.as_str()))
            || !seen.insert(each.port())
        {
            continue;
        }
        let owner = owner.map_or("a program".to_owned(), |(name, pid)| {
            format!("{name} (pid {pid})")
        });
        outcome.found(
            Code::HostportHidesListener,
            Warning,
            format!("port {}", each.port()),
            format!(
                "{owner} listens on {}, but callers reach {}",
                listener.address, each.pod.name
            ),
            "give one of them another port, or give the pod a hostIP that the program does not use",
        );
    }
}
