//! What a node holds for its fabrics.

use std::collections::BTreeMap;
use std::net::IpAddr;

use berth_dataplane::net::tunnels::Tunnel;
use berth_dataplane::netlink::conntrack;
use berth_dataplane::netlink::nft::Field::{self, Destination, Source};
use berth_dataplane::netlink::nft::HookPoint::{Forward, Input, Postrouting, Prerouting};
use berth_dataplane::netlink::nft::Verdict::{Accept, Drop};
use berth_dataplane::netlink::nft::{Chain, Rule};
use berth_dataplane::netlink::{self, Family, NetfilterSocket, Route, RouteKind, Selector};
use ipnetwork::IpNetwork;

use super::end::End;
use super::ids::{Ids, NODE};
use super::input::{Endpoint, Gateway};
use super::intent::Intent;
use super::tunnel::{self, Draft, links_of, named, outer};

pub const TABLE: &str = "berth_fabric";
pub const SNAT_CHAIN: &str = "post";
/// Behind the routes into the tunnel, which the kernel takes away with its link or its source.
const UNREACHABLE_METRIC: u32 = 4096;
/// Before conntrack.
const RAW_PRIORITY: i32 = -300;
/// Before every masquerade, hostPorts' included: the first chain to translate wins.
const SNAT_PRIORITY: i32 = 90;

/// `prefixes` are those that the node publishes for its pods.
pub fn wanted(node: &str, intents: &BTreeMap<String, Intent>, prefixes: &[IpNetwork]) -> End {
    let mut end = End::empty(NODE, TABLE);
    let mut filter = Filter::default();
    for (name, intent) in intents {
        let ids = Ids::of(name);
        let networks = tunnel::remote_side(ids, &intent.cidrs);
        for &network in &networks {
            end.net
                .rules
                .push(tunnel::rule(ids, NODE, Selector::To(network)));
            end.net.routes.push(Route {
                kind: RouteKind::Unreachable,
                priority: Some(UNREACHABLE_METRIC),
                ..tunnel::route(ids, NODE, network)
            });
        }
        let Some(gateway) = &intent.gateway else {
            continue;
        };
        filter.guard(gateway, gateway.node == node);
        if let Some(own) = &intent.end {
            filter.admit(ids, gateway, &own.device, &networks);
            filter.translate(ids, &own.endpoint);
            (end.net.tunnels).push(link(ids, node, gateway, &own.endpoint, &networks));
        }
    }
    if !intents.is_empty() {
        end.table.chains = filter.chains(prefixes);
    }
    end
}

/// A UDP flow that began while [`SNAT_CHAIN`] was missing would stay masqueraded as long as it is used.
pub fn forget_udp_flows(intents: &BTreeMap<String, Intent>) -> netlink::Result<()> {
    let mut socket = NetfilterSocket::open()?;
    let is_remote = |address| {
        intents
            .values()
            .flat_map(|intent| &intent.cidrs)
            .any(|cidr| cidr.contains(address))
    };
    for family in Family::BOTH {
        if intents.values().any(|intent| intent.carries(family)) {
            let flows = socket.udp_flows(family, conntrack::Filter::default(), |flow| {
                is_remote(flow.answering.ip())
            })?;
            flows
                .into_iter()
                .try_for_each(|flow| socket.delete_flow(flow))?;
        }
    }
    Ok(())
}

/// It has no address, so no program can take it for the node's.
fn link(ids: Ids, node: &str, gateway: &Gateway, own: &Endpoint, networks: &[IpNetwork]) -> Tunnel {
    let mut draft = Draft::new(ids, NODE, ids.node_mac(node), own.source, own.mtu);
    draft.remote(ids.gateway_mac(), gateway.address);
    for source in own.sources() {
        let family = Family::of(source);
        let networks = networks
            .iter()
            .filter(|each| Family::of(each.ip()) == family);
        let from_source = |route| Route {
            source: Some(source),
            ..route
        };
        draft.lead(
            (ids.gateway_mac(), ids.echo(family)),
            networks.copied(),
            from_source,
        );
    }
    draft.tunnel
}

/// The rules that depend on the fabrics, by chain.
#[derive(Default)]
struct Filter {
    untracked: Vec<Rule>,
    sources: Vec<Rule>,
    input: Vec<Rule>,
    forward: Vec<Rule>,
    translations: Vec<Rule>,
}

impl Filter {
    /// Keeps pods, and whatever comes through a Service, from passing for either end.
    fn guard(&mut self, gateway: &Gateway, is_local: bool) {
        let (to, from) = (
            address(Destination, gateway.address),
            address(Source, gateway.address),
        );
        if !is_local {
            self.forward.extend([to.then(Drop), from.then(Drop)]);
            return;
        }
        self.forward.extend([
            to.clone().translated().then(Drop),
            to.off_reverse_path().then(Drop),
            from.clone().off_reverse_path().then(Drop),
        ]);
        // Or the primary would masquerade what the gateway sends to a node's uplink address.
        self.untracked.push(from.untrack());
    }

    fn admit(&mut self, ids: Ids, gateway: &Gateway, device: &str, networks: &[IpNetwork]) {
        let [_, id @ ..] = ids.tunnel().to_be_bytes();
        let from_gateway = outer(address(Source, gateway.address)).input_link(&named(device));
        self.input
            .push(from_gateway.is(Field::TunnelId, &id).then(Accept));
        for &network in networks {
            let family = Family::of(network.ip());
            let inside = Rule::only(family).input_link(&named(&ids.link(NODE)));
            self.sources
                .push(inside.within(Source(family), network).then(Accept));
        }
    }

    /// The gateway knows no way back to a Service's callers, or to the node's other addresses. A host
    /// that merely routes through the node keeps its source, so the gateway drops its packets.
    fn translate(&mut self, ids: Ids, own: &Endpoint) {
        for source in own.sources() {
            let leaving = Rule::only(Family::of(source)).output_link(&named(&ids.link(NODE)));
            let callers = [
                leaving.clone().translated(),
                leaving.sent_from_local_address(),
            ];
            self.translations
                .extend(callers.map(|rule| rule.snat_to(source)));
        }
    }

    fn chains(self, prefixes: &[IpNetwork]) -> Vec<Chain> {
        let tunnels = links_of(NODE);
        let arrive = [
            Rule::any().input_link(&tunnels).goto("sources"),
            outer(Rule::any()).goto("untracked"),
        ];
        let or_drop = |rules: Vec<Rule>| rules.into_iter().chain([Rule::any().then(Drop)]);
        let unmasqueraded =
            Family::BOTH.map(|family| Rule::only(family).output_link(&tunnels).keep_source(family));
        let pods = prefixes.iter().map(|&prefix| {
            let family = Family::of(prefix.ip());
            Rule::only(family)
                .within(Source(family), prefix)
                .keep_source(family)
        });
        let leave = [Rule::any().output_link(&tunnels).jump("pods")].into_iter();
        let leave = leave.chain(self.translations).chain(unmasqueraded);
        vec![
            Chain::new("pre", arrive).filter(Prerouting, RAW_PRIORITY),
            Chain::new("sources", or_drop(self.sources)),
            Chain::new("untracked", self.untracked),
            Chain::new("in", [outer(Rule::any()).goto("gateways")]).filter(Input, 0),
            Chain::new("gateways", or_drop(self.input)),
            Chain::new("through", [outer(Rule::any()).goto("guards")]).filter(Forward, 0),
            Chain::new("guards", self.forward),
            Chain::new("pods", pods),
            Chain::new(SNAT_CHAIN, leave).nat(Postrouting, SNAT_PRIORITY),
        ]
    }
}

fn address(field: fn(Family) -> Field, address: IpAddr) -> Rule {
    let family = Family::of(address);
    Rule::only(family).within(field(family), address.into())
}
