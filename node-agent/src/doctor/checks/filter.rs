//! Rules that drop the pods' traffic, found by tracing typical packets through every table.

use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::primary::footprint::fits;
use ipnetwork::IpNetwork;

use super::probes::{self, Allow, Probe};
use super::{Case, Code, Outcome, lines, word};
use crate::firewall::{Backend, Edit, Family, Hook, Place};
use crate::leftovers::Item;

/// Chains whose verdict is a network policy's, and so is meant.
const POLICY_ENGINES: [&str; 7] = [
    "cali-*",
    "WEAVE-NPC*",
    "KUBE-ROUTER-*",
    "KUBE-POD-FW-*",
    "KUBE-NWPLCY-*",
    "CILIUM_*",
    "ANTREA-*",
];
const POLICY_TABLES: [&str; 3] = ["calico", "kindnet-*", "kube-network-policies"];

/// One rule or policy, and all that it drops.
pub struct Block<'a> {
    pub place: Place<'a>,
    pub traffic: Vec<String>,
    entry: Place<'a>,
    hook: Hook,
    allows: Vec<Allow>,
}

pub fn drops(case: &Case<'_>, outcome: &mut Outcome) {
    if !probes::has_origin(case) && case.live.is_some() {
        outcome.unknown(
            "there is no pod, and no known pod range, to trace a packet from; pass --pod-cidr",
        );
    }
    if case.node.uplinks().next().is_none() {
        outcome.unknown("the node has no address on a network to trace packets to");
    }
    for link in case
        .tunnels()
        .filter(|link| probes::transport(link).is_none())
    {
        outcome.unknown(format!(
            "the port of {} is not known, so its packets are not traced",
            link.name
        ));
    }
    let (blocks, doubts) = blocked(case);
    let foreign = blocks
        .iter()
        .filter(|block| !case.dead().any(|other| block.is_among(&other.items)));
    outcome.findings.extend(foreign.map(Block::finding));
    doubts.into_iter().for_each(|doubt| outcome.unknown(doubt));
}

/// What drops the typical packets for certain, and what may.
pub fn blocked<'a>(case: &Case<'a>) -> (Vec<Block<'a>>, Vec<String>) {
    trace(case, &probes::all(case))
}

pub fn trace<'a>(case: &Case<'a>, probes: &[Probe]) -> (Vec<Block<'a>>, Vec<String>) {
    let (mut blocks, mut doubts) = (Vec::<Block<'a>>::new(), Vec::new());
    let is_policy = |place: &Place<'_>| {
        POLICY_ENGINES
            .iter()
            .any(|name| fits(name, &place.chain.name))
            || POLICY_TABLES
                .iter()
                .any(|name| fits(name, &place.table.name))
    };
    for probe in probes {
        for (entry, fate) in case.tracer.trace(probe.hook, &probe.packet) {
            let Some(place) = fate.dropped else { continue };
            let block = Block {
                place,
                traffic: Vec::new(),
                entry,
                hook: probe.hook,
                allows: Vec::new(),
            };
            let is_leftover = case.dead().any(|other| block.is_among(&other.items));
            if !is_leftover && (is_policy(&place) || block.is_among(&case.own)) {
                continue;
            }
            if fate.may_pass {
                let doubt = fate.doubt.filter(|doubt| !is_policy(doubt) && !is_leftover);
                doubts.extend(
                    doubt.map(|doubt| {
                        format!("whether pods' traffic is dropped depends on {doubt}")
                    }),
                );
                continue;
            }
            let at = blocks
                .iter()
                .position(|known| known.place == place)
                .unwrap_or(blocks.len());
            blocks.extend((at == blocks.len()).then_some(block));
            if let Some(block) = blocks.get_mut(at) {
                block.traffic.push(probe.traffic.clone());
                block
                    .allows
                    .extend((!block.allows.contains(&probe.allow)).then(|| probe.allow.clone()));
            }
        }
    }
    doubts.sort();
    doubts.dedup();
    (blocks, doubts)
}

impl Block<'_> {
    /// Whether removing `items` would remove the place.
    pub fn is_among(&self, items: &[Item]) -> bool {
        items.iter().any(|item| match item {
            Item::Firewall((table, edit)) if table == self.place.table => match edit {
                Edit::DeleteRule { chain, rule } => {
                    *chain == self.place.chain.name && Some(rule) == self.place.rule
                }
                Edit::DeleteChain(chain) => *chain == self.place.chain.name,
                _ => true,
            },
            _ => false,
        })
    }

    pub fn finding(&self) -> Finding {
        let code = if self.hook == Hook::Input {
            Code::InputDrop
        } else {
            Code::ForwardDrop
        };
        let evidence = lines(
            [self.place.to_string()].into_iter().chain(
                self.traffic
                    .iter()
                    .map(|traffic| format!("drops {traffic}")),
            ),
        );
        let mut commands: Vec<_> = self
            .allows
            .iter()
            .map(|allow| self.command(allow))
            .collect();
        commands.dedup();
        if self.is_firewalld() {
            commands.push("firewall-cmd --reload".to_owned());
        }
        code.finding(
            Severity::Error,
            format!("{}, chain {}", self.entry.table, self.entry.chain.name),
            evidence,
            lines(commands),
        )
    }

    /// On iptables, firewalld is known by its chains.
    fn is_firewalld(&self) -> bool {
        let zones = |name: &str| name.ends_with("_ZONES");
        self.place.table.name == "firewalld"
            || self
                .entry
                .chain
                .rules
                .iter()
                .any(|rule| rule.target().is_some_and(zones))
    }

    /// An accept goes right before the drop, and so after whatever network policy decides.
    fn command(&self, allow: &Allow) -> String {
        let Place { table, chain, rule } = self.place;
        if self.is_firewalld() {
            return match allow {
                Allow::From(range) | Allow::To(range) => format!("firewall-cmd --permanent --zone=trusted --add-source={range}"),
                Allow::Port(protocol, port) => format!("firewall-cmd --permanent --add-port={port}/{protocol}"),
Allow::Ipip => "firewall-cmd --permanent --add-protocol=4".to_owned(),
 Allow::Translated => "sed -i s/^StrictForwardPorts=yes/StrictForwardPorts=no/ /etc/firewalld/firewalld.conf".to_owned(),
            };
        }
        let name = word(&chain.name);
        if table.backend == Backend::Nftables {
            let family = |range: &IpNetwork| {
                if range.is_ipv4() {
                    Family::Ip
                } else {
                    Family::Ip6
                }
                .name()
            };
            let test = match allow {
                Allow::From(range) => format!("{} saddr {range}", family(range)),
                Allow::To(range) => format!("{} daddr {range}", family(range)),
                Allow::Port(protocol, port) => format!("{protocol} dport {port}"),
                Allow::Ipip => "meta l4proto 4".to_owned(),
                Allow::Translated => "ct status dnat".to_owned(),
            };
            let (verb, position) = rule
                .and_then(|rule| rule.handle)
                .map_or(("add", String::new()), |handle| {
                    ("insert", format!(" position {handle}"))
                });
            return format!(
                "nft {verb} rule {} {} {name}{position} {test} accept",
                table.family.name(),
                word(&table.name)
            );
        }
        let test = match allow {
            Allow::From(range) => format!("-s {range}"),
            Allow::To(range) => format!("-d {range}"),
            Allow::Port(protocol, port) => format!("-p {protocol} --dport {port}"),
            Allow::Ipip => "-p 4".to_owned(),
            Allow::Translated => "-m conntrack --ctstate DNAT".to_owned(),
        };
        let number = chain
            .rules
            .iter()
            .position(|each| rule.is_some_and(|rule| std::ptr::eq(each, rule)));
        let place = number.map_or_else(
            || format!("-A {name}"),
            |number| format!("-I {name} {}", number + 1),
        );
        format!(
            "{} -t {} {place} {test} -j ACCEPT",
            table.command(),
            table.name
        )
    }
}
