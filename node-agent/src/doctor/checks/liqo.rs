//! Where Calico gets in Liqo's way, and what Liqo leaves in the API.

use std::collections::BTreeSet;
use std::net::IpAddr;

use berth_dataplane::finding::Severity::{Error, Warning};
use kube::ResourceExt;

use super::{Case, Code, Outcome, lines, word};
use crate::doctor::cluster::{Liqo, LiqoObject};
use crate::firewall::Action;
use crate::leftovers::{Cni, Item};

/// Seconds after which a deletion that a running controller has not finished counts as stuck.
const STUCK: i64 = 300;
const REMOTE_CLUSTER: &str = "liqo.io/remote-cluster-id";

pub fn node(case: &Case<'_>, outcome: &mut Outcome) {
    let node = case.node;
    let is_running = !node.daemons(&Cni::Liqo.parts()).is_empty();
    let Some(liqo) = case
        .others
        .iter()
        .find(|other| other.cni == Cni::Liqo && is_running)
    else {
        return;
    };
    let masquerade = node.ruleset.tables.iter().find_map(|table| {
        let (chain, rule) = table.rules().find(|(chain, rule)| {
            chain.name == "cali-nat-outgoing" && rule.action == Action::Masquerade
        })?;
        Some(format!("{}, chain {}: {}", table.id, chain.name, rule.text))
    });
    let remote = liqo.items.iter().filter_map(|item| match item {
        // A rule for a single address is for the gateway's own end of the tunnel.
        Item::PolicyRule(rule) => rule.destination.filter(|network| {
            network.prefix() < 32 && case.snapshot.calico.outside_pools.contains(network)
        }),
        _ => None,
    });
    let remote: BTreeSet<_> = remote.collect();
    if let Some(rule) = masquerade.filter(|_| !remote.is_empty()) {
        let evidence = remote.iter().map(|network| {
            format!("{network} is in no Calico pool, so pods reach it with the node's address")
        });
        let remedy = remote.iter().map(|network| {
            let name = network.to_string().replace(['.', '/'], "-");
            format!("echo '{{apiVersion: crd.projectcalico.org/v1, kind: IPPool, metadata: {{name: liqo-{name}}}, spec: {{cidr: {network}, disabled: true, disableBGPExport: true}}}}' | kubectl create -f -")
        });
        outcome.found(
            Code::LiqoMasqueraded,
            Warning,
            "Calico's natOutgoing",
            lines(evidence.chain([rule])),
            lines(remedy),
        );
    }

    let bird_runs = node.processes.iter().any(|process| {
        process.name == "bird" && process.has_argument(|word| word.contains("calico"))
    });
    let addresses = case
        .liqo_links()
        .flat_map(|link| node.addresses_of(link.index));
    let reserved: Vec<_> = addresses
        .filter(|address| matches!(address.ip(), IpAddr::V4(ip) if ip.octets()[0] >= 240))
        .collect();
    if bird_runs && !reserved.is_empty() {
        let evidence = reserved.iter().map(|address| {
            format!(
                "it scans {}, an address in 240.0.0.0/4 that it rejects each time",
                node.describe_address(address)
            )
        });
        let remedy = "upgrade Liqo to 1.0 or later, whose links have no such address, or run Calico with VXLAN and no BGP";
        outcome.found(
            Code::LiqoLinkInBird,
            Warning,
            "Calico's BIRD",
            lines(evidence),
            remedy,
        );
    }
}

pub fn objects(case: &Case<'_>, outcome: &mut Outcome) {
    match case.snapshot.cluster.as_ref().map(|cluster| &cluster.liqo) {
        Ok(Ok(liqo)) => {
            finalizers(liqo, outcome);
            peerings(liqo, outcome);
        }
        Ok(Err(failure)) => outcome.unknown(failure),
        Err(reason) => outcome.unknown(reason),
    }
}

fn finalizers(liqo: &Liqo, outcome: &mut Outcome) {
    let lost = |object: &LiqoObject| {
        object.namespace.clone().filter(|name| {
            liqo.namespaces
                .iter()
                .all(|known| known.name_any() != *name)
        })
    };
    let held = liqo.objects.iter().filter(|object| {
        object
            .finalizers
            .iter()
            .any(|name| name.contains("liqo.io/"))
    });
    // One that nobody has deleted is not stuck just because the controller is restarting.
    let is_stuck = |object: &&LiqoObject| {
        lost(object).is_some()
            || object
                .deleting_for
                .is_some_and(|age| age > STUCK || !liqo.controller_runs)
    };
    let mut stuck: Vec<_> = held.filter(is_stuck).collect();
    if stuck.is_empty() {
        return;
    }
    // What lives in a tenant's namespace goes before the cluster-wide objects that own it.
    stuck.sort_by_key(|object| object.namespace.is_none());
    let named = |object: &LiqoObject| {
        let namespace = object
            .namespace
            .iter()
            .map(|name| format!(" -n {}", word(name)))
            .collect::<String>();
        format!("{} {}{namespace}", object.resource, word(&object.name))
    };
    let summary = if liqo.controller_runs {
        "Liqo's controller has not released:"
    } else {
        "no Liqo controller runs to release:"
    };
    let evidence = stuck.iter().map(|object| {
        let gone = if lost(object).is_some() {
            "; its namespace is gone"
        } else {
            ""
        };
        format!(
            "{}, held by {}{gone}",
            named(object),
            object.finalizers.join(", ")
        )
    });
    // An object can be edited only while its namespace exists.
    let namespaces: BTreeSet<_> = stuck.iter().filter_map(|object| lost(object)).collect();
    let for_namespaces = |verb| {
        namespaces
            .iter()
            .map(move |name| format!("kubectl {verb} namespace {}", word(name)))
    };
    let patches = stuck.iter().map(|object| {
        format!(
            "kubectl patch {} --type=merge -p '{{\"metadata\":{{\"finalizers\":null}}}}'",
            named(object)
        )
    });
    let remedy = lines(
        for_namespaces("create")
            .chain(patches)
            .chain(for_namespaces("delete")),
    );
    outcome.found(
        Code::LiqoFinalizer,
        Error,
        crate::output::count(stuck.len(), "Liqo object"),
        lines([summary.to_owned()].into_iter().chain(evidence)),
        remedy,
    );
}

/// A peering that works has a ForeignCluster named after the remote cluster.
fn peerings(liqo: &Liqo, outcome: &mut Outcome) {
    let is_peer = |id: &String| {
        liqo.objects
            .iter()
            .any(|object| object.resource.starts_with("foreignclusters.") && object.name == *id)
    };
    let is_v1 = liqo
        .objects
        .iter()
        .all(|object| object.resource != "foreignclusters.discovery.liqo.io");
    for namespace in liqo
        .namespaces
        .iter()
        .filter(|namespace| is_v1 && namespace.metadata.deletion_timestamp.is_none())
    {
        let name = namespace.name_any();
        let Some(id) = namespace
            .labels()
            .get(REMOTE_CLUSTER)
            .filter(|id| name.starts_with("liqo-tenant-") && !is_peer(id))
        else {
            continue;
        };
        let inside = liqo
            .objects
            .iter()
            .filter(|object| object.namespace.as_ref() == Some(&name));
        let summary = format!("it is for the cluster {id}, which has no ForeignCluster");
        let evidence =
            lines([summary].into_iter().chain(
                inside.map(|object| format!("it holds {} {}", object.resource, object.name)),
            ));
        let remedy = format!(
            "unless a peering is being made now: kubectl delete namespace {} --wait=false\nthen run doctor again, for any finalizer that holds it",
            word(&name)
        );
        outcome.found(
            Code::LiqoFailedPeering,
            Warning,
            format!("namespace {name}"),
            evidence,
            remedy,
        );
    }
}
