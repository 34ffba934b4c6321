//! Rules that drop the pods' traffic, found by tracing typical packets through every table.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::netlink::{Link, Route, attribute};
use berth_dataplane::primary::footprint::fits;
use ipnetwork::IpNetwork;

use super::{Case, Code, Outcome, hostports, lines, word};
use crate::firewall::{Backend, Edit, Family, Hook, Packet, Place, Table};
use crate::leftovers::{Cni, Item, bridge_of};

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
const HTTPS: u16 = 443;
const KUBELET: u16 = 10250;
const BGP: u16 = 179;
/// How many hostPorts are traced; `--port` traces any other.
const HOST_PORTS: usize = 16;
const IFLA_VXLAN_PORT: u16 = 15;
const IFLA_GENEVE_PORT: u16 = 5;

/// Some traffic that must pass.
pub struct Probe {
    pub traffic: String,
    pub hook: Hook,
    pub packet: Packet,
    pub allow: Allow,
}

/// The narrowest rule that lets a probe's kind of traffic pass.
#[derive(Clone, PartialEq)]
pub enum Allow {
    From(IpNetwork),
    To(IpNetwork),
    Port(&'static str, u16),
    Translated,
}

/// One rule or policy, and all that it drops.
pub struct Block<'a> {
    pub place: Place<'a>,
    pub traffic: Vec<String>,
    entry: Place<'a>,
    hook: Hook,
    allows: Vec<Allow>,
}

pub fn drops(case: &Case<'_>, outcome: &mut Outcome) {
    if ends(case).next().is_none() && case.live.is_some() {
        outcome.unknown(
            "there is no pod, and no known pod range, to trace a packet from; pass --pod-cidr",
        );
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
    trace(case, &probes(case))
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
        for (entry, fate) in case.node.ruleset.trace(probe.hook, &probe.packet) {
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

/// An address and the link behind which it lies.
struct End {
    address: IpAddr,
    link: Option<String>,
}

/// A pod of this node in each family: a real one, or else the place where one would be.
fn ends<'c>(case: &'c Case<'_>) -> impl Iterator<Item = End> + 'c {
    let node = case.node;
    [true, false].into_iter().filter_map(move |v4| {
        let own = |pod: &&crate::leftovers::Pod| {
            pod.id.is_some() || case.own_links().any(|link| Some(link.index) == pod.link)
        };
        let real = node.pods.iter().filter(own).find_map(|pod| {
            let address = *pod
                .addresses
                .iter()
                .find(|address| address.is_ipv4() == v4)?;
            let link = node.links.get(&pod.link?)?;
            Some(End {
                address,
                link: Some(node.link_name(link.controller.unwrap_or(link.index))),
            })
        });
        real.or_else(|| {
            let leased = case
                .snapshot
                .lease
                .subnets
                .iter()
                .copied()
                .filter(|_| matches!(case.cni, Some(Cni::Flannel | Cni::Canal)));
            let mut ranges = leased.chain(node.cidrs.pods.found.iter().map(|range| range.cidr));
            let link = match case.cni {
                Some(Cni::Calico | Cni::Canal) => Some("cali0"),
                Some(Cni::Weave) => Some("weave"),
                _ => bridge_of(case.live?),
            };
            Some(End {
                address: inside(ranges.find(|range| range.is_ipv4() == v4)?),
                link: link.map(str::to_owned),
            })
        })
    })
}

/// An address that a pod in `network` could have.
fn inside(network: IpNetwork) -> IpAddr {
    let host = match network.network() {
        IpAddr::V4(base) => Ipv4Addr::from_bits(base.to_bits() | 2).into(),
        IpAddr::V6(base) => Ipv6Addr::from_bits(base.to_bits() | 2).into(),
    };
    if network.contains(host) {
        host
    } else {
        network.ip()
    }
}

fn probes(case: &Case<'_>) -> Vec<Probe> {
    let node = case.node;
    let mut probes = Vec::new();
    for pod in ends(case) {
        let range = node
            .cidrs
            .pods
            .covering(pod.address.into())
            .map_or(pod.address.into(), |range| range.cidr);
        let same_family = |route: &&Route| {
            route.destination.is_ipv4() == pod.address.is_ipv4() && route.gateway.is_some()
        };
        let peer = case
            .own_routes()
            .find(same_family)
            .map(|route| (route, "other nodes' pods".to_owned()));
        let liqo = case.liqo_links().filter_map(|link| {
            let route = node
                .routes
                .iter()
                .filter(same_family)
                .find(|route| route.link == Some(link.index))?;
            Some((
                route,
                format!("Liqo's {} over {}", route.destination, link.name),
            ))
        });
        for (route, name) in peer.into_iter().chain(liqo) {
            let far = End {
                address: inside(route.destination),
                link: route.link.map(|link| node.link_name(link)),
            };
            for (from, to, traffic, allow) in [
                (
                    &pod,
                    &far,
                    format!("traffic from pods to {name}"),
                    Allow::From(range),
                ),
                (&far, &pod, format!("traffic from {name}"), Allow::To(range)),
            ] {
                let packet = Packet {
                    source: Some(from.address),
                    in_link: from.link.clone(),
                    out_link: to.link.clone(),
                    ..Packet::tcp(to.address, HTTPS)
                };
                probes.push(Probe {
                    traffic,
                    hook: Hook::Forward,
                    packet,
                    allow,
                });
            }
        }
        if let Some(uplink) = node
            .uplinks()
            .find(|uplink| uplink.ip().is_ipv4() == pod.address.is_ipv4())
        {
            let from_pod = |to, port| Packet {
                source: Some(pod.address),
                in_link: pod.link.clone(),
                ..Packet::tcp(to, port)
            };
            let traffic =
                format!("traffic from pods to the node, tried with the kubelet's port {KUBELET}");
            probes.push(Probe {
                traffic,
                hook: Hook::Input,
                packet: from_pod(uplink.ip(), KUBELET),
                allow: Allow::From(range),
            });
            if let Some(router) = node
                .defaults()
                .find(same_family)
                .and_then(|route| route.gateway)
            {
                let packet = Packet {
                    out_link: Some(node.link_name(uplink.link)),
                    ..from_pod(router, HTTPS)
                };
                probes.push(Probe {
                    traffic: "traffic from pods to the node's network".to_owned(),
                    hook: Hook::Forward,
                    packet,
                    allow: Allow::From(range),
                });
            }
        }
    }
    if let Some(uplink) = node.uplinks().next() {
        let tunnels = case.tunnels().chain(case.liqo_links()).filter_map(|link| {
            Some((
                format!("{}'s packets", link.name),
                "udp",
                tunnel_port(link)?,
            ))
        });
        let speaks_bgp = case.cni == Some(Cni::Calico)
            && node
                .listeners
                .iter()
                .any(|listener| listener.address.port() == BGP);
        for (what, protocol, port) in
            tunnels.chain(speaks_bgp.then(|| ("BGP".to_owned(), "tcp", BGP)))
        {
            let packet = Packet {
                in_link: Some(node.link_name(uplink.link)),
                protocol: protocol.to_owned(),
                ..Packet::tcp(uplink.ip(), port)
            };
            let traffic = format!("{what} from other nodes, on port {port}/{protocol}");
            probes.push(Probe {
                traffic,
                hook: Hook::Input,
                packet,
                allow: Allow::Port(protocol, port),
            });
        }
    }
    probes.extend(
        hostports::wanted(case)
            .iter()
            .take(HOST_PORTS)
            .map(|wanted| host_port(case, wanted)),
    );
    probes
}

/// A caller from outside, once its packet has been translated.
pub fn host_port(case: &Case<'_>, wanted: &hostports::Wanted<'_>) -> Probe {
    let (node, pod) = (case.node, wanted.target.ip());
    let uplink = node
        .uplinks()
        .find(|uplink| uplink.ip().is_ipv4() == pod.is_ipv4());
    let packet = Packet {
        // Its router stands for any caller that is not in the cluster.
        source: node
            .defaults()
            .filter_map(|route| route.gateway)
            .find(|router| router.is_ipv4() == pod.is_ipv4()),
        in_link: uplink.map(|uplink| node.link_name(uplink.link)),
        out_link: node
            .route_to(pod)
            .and_then(|route| route.link)
            .map(|link| node.link_name(link)),
        protocol: wanted.mapping.protocol.to_string(),
        translated: true,
        ..Packet::tcp(pod, wanted.target.port())
    };
    Probe {
        traffic: format!("callers of hostPort {}", wanted.port()),
        hook: Hook::Forward,
        packet,
        allow: Allow::Translated,
    }
}

fn tunnel_port(link: &Link) -> Option<u16> {
    let kind = match link.kind.as_str() {
        "vxlan" => IFLA_VXLAN_PORT,
        "geneve" => IFLA_GENEVE_PORT,
        _ => return None,
    };
    Some(u16::from_be_bytes(
        attribute(&link.details, kind)?.try_into().ok()?,
    ))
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

pub fn split(case: &Case<'_>, outcome: &mut Outcome) {
    let stale: Vec<_> = case
        .dead()
        .flat_map(|other| &other.items)
        .filter_map(Item::edit)
        .collect();
    for family in [Family::Ip, Family::Ip6] {
        let summary = |backend| {
            let tables = case
                .node
                .ruleset
                .tables
                .iter()
                .filter(|table| table.id.backend == backend && table.id.family == family);
            let described = tables.filter_map(|table| describe(&table.after(&stale)));
            Some(described.collect::<Vec<_>>()).filter(|described| !described.is_empty())
        };
        if let Some(legacy) = summary(Backend::IptablesLegacy)
            && let Some(nft) = summary(Backend::IptablesNft)
        {
            let program = format!("{}tables", family.name());
            let remedy = format!(
                "a packet must pass both, and each tool shows only its own: compare {program}-nft-save with {program}-legacy-save, \
                 then set the host, kube-proxy and the CNI to one backend"
            );
            outcome.found(
                Code::IptablesSplit,
                Severity::Warning,
                program,
                lines(nft.into_iter().chain(legacy)),
                remedy,
            );
        }
    }
}

fn describe(table: &Table) -> Option<String> {
    let (chain, rule) = table.rules().next()?;
    Some(format!(
        "{} has {}, such as: {} {}",
        table.id,
        crate::output::count(table.rules().count(), "rule"),
        chain.name,
        rule.text
    ))
}
