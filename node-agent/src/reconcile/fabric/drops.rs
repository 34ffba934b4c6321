//! Other programs' rules that drop the fabrics' packets, and that berth leaves to an operator.

use berth_dataplane::finding::{Finding, Severity};
use ipnetwork::IpNetwork;

use super::ids::{Ids, NODE, PORT};
use super::intent::Intent;
use crate::firewall::{Backend, Hook, Packet, Place, TableId, Tracer};

pub const OBSTACLE: &str = "fabric-firewall";
pub const FIREWALLD: &str = "firewalld";

/// A rule that is no catch-all, and yet drops whatever a network opens to the pods, or they to it.
pub fn forward_drop(
    tracer: &Tracer<'_>,
    name: &str,
    intent: &Intent,
    prefixes: &[IpNetwork],
) -> Option<Finding> {
    let link = Some(Ids::of(name).link(NODE));
    let place = intent.cidrs.iter().find_map(|&cidr| {
        let pods = (prefixes.iter().copied()).find(|pods| pods.is_ipv4() == cidr.is_ipv4());
        let outbound = Packet {
            source_within: pods,
            out_link: link.clone(),
            ..Packet::tcp(cidr.ip(), 0)
        };
        let inbound = pods.map(|pods| Packet {
            source_within: Some(cidr),
            in_link: link.clone(),
            ..Packet::tcp(pods.ip(), 0)
        });
        let mut packets = inbound.into_iter().chain([outbound]);
        packets.find_map(|packet| tracer.certain_drop(Hook::Forward, &packet))
    })?;
    let evidence = format!("this node drops connections between its pods and the fabric: {place}");
    Some(obstacle(format!("fabric {name}"), evidence))
}

pub fn refusal(place: Place<'_>) -> (TableId, Finding) {
    let evidence = format!(
        "berth cannot pass the fabrics' packets here without overriding rules that may drop them: {place}"
    );
    (
        place.table.clone(),
        obstacle(place.table.to_string(), evidence),
    )
}

fn obstacle(object: String, evidence: String) -> Finding {
    let remedy = format!(
        "after any network policy and before the drop, accept what enters and what leaves by the links {}*",
        NODE.link_prefix
    );
    Finding::new(OBSTACLE, Severity::Error, object, evidence, remedy)
}

/// What the node itself accepts is its administrator's to decide.
pub fn input_drop(tracer: &Tracer<'_>, name: &str, intent: &Intent) -> Option<Finding> {
    let (gateway, end) = (intent.gateway.as_ref()?, intent.end.as_ref()?);
    let packet = Packet {
        source: Some(gateway.address),
        in_link: Some(end.device.clone()),
        protocol: "udp".to_owned(),
        ..Packet::tcp(end.endpoint.source, PORT)
    };
    let place = tracer.certain_drop(Hook::Input, &packet)?;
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

pub fn firewalld(tracer: &Tracer<'_>, name: &str, intent: &Intent) -> Option<Finding> {
    let link = Ids::of(name).link(NODE);
    let place = intent.cidrs.iter().find_map(|cidr| {
        // The pod's address is not known here, and a zone goes by the source alone.
        let packet = Packet {
            source: Some(cidr.ip()),
            in_link: Some(link.clone()),
            out_link: Some(String::new()),
            ..Packet::tcp(cidr.ip(), 0)
        };
        tracer.certain_drop(Hook::Forward, &packet)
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
