//! Network managers that will undo what the CNI set up.

use std::collections::BTreeSet;

use berth_dataplane::finding::Severity::{Info, Warning};
use berth_dataplane::primary::IPIP;
use berth_dataplane::primary::footprint::fits;

use super::{Case, Code, Outcome, lines};
use crate::leftovers::{Cni, Item};

pub fn interference(case: &Case<'_>, outcome: &mut Outcome) {
    let (node, managers) = (case.node, &case.snapshot.managers);
    let exposed = case.own_links().filter(|link| {
        link.controller.is_none()
            && link.kind != "bridge"
            && managers.claimable.contains(&link.index)
    });
    let exposed: Vec<_> = exposed.map(|link| link.name.as_str()).collect();
    if !exposed.is_empty() {
        let patterns = case
            .cni
            .map(Cni::parts)
            .unwrap_or_default()
            .into_iter()
            .flat_map(|part| part.links)
            .map(|(name, _)| *name);
        let used: BTreeSet<_> = patterns
            .chain([IPIP])
            .filter(|pattern| exposed.iter().any(|name| fits(pattern, name)))
            .collect();
        let list = used
            .iter()
            .map(|name| format!("interface-name:{name}"))
            .collect::<Vec<_>>()
            .join(";");
        let evidence = format!(
            "it is not told to leave {} alone, and can remove their addresses and routes",
            Vec::from_iter(used).join(", ")
        );
        let remedy = format!(
            "printf '[keyfile]\\nunmanaged-devices+={list}\\n' > /etc/NetworkManager/conf.d/99-cni.conf && systemctl reload NetworkManager"
        );
        outcome.found(
            Code::NetworkManager,
            Warning,
            "NetworkManager",
            evidence,
            remedy,
        );
    }
    if let Some(unit) = managers.cloud_setup {
        let evidence =
            format!("{unit} enables it; its policy rules send pods' traffic out by the uplink");
        outcome.found(
            Code::NetworkManager,
            Warning,
            "nm-cloud-setup",
            evidence,
            "systemctl disable nm-cloud-setup.service nm-cloud-setup.timer, then reboot",
        );
    }

    let running = case
        .others
        .iter()
        .filter(|other| !other.daemons.is_empty())
        .flat_map(|other| &other.items);
    let rule = case
        .own
        .iter()
        .chain(running)
        .find(|item| managers.sweeps_rules && matches!(item, Item::PolicyRule(_)));
    let route = case.own.iter().find(|item| {
        item.route()
            .and_then(|route| route.link)
            .is_some_and(|link| managers.swept.contains(&link))
    });
    if rule.or(route).is_some() {
        let summary =
            "when it restarts or a link changes, it deletes what it did not make, such as:"
                .to_owned();
        let examples = rule
            .into_iter()
            .chain(route)
            .map(|item| format!("{}: {}", item.kind(), item.describe(node)));
        let remedy = "mkdir -p /etc/systemd/networkd.conf.d && printf '[Network]\\nManageForeignRoutes=no\\nManageForeignRoutingPolicyRules=no\\n' \
                      > /etc/systemd/networkd.conf.d/cni.conf && systemctl restart systemd-networkd";
        // The primaries that route over the uplink put their routes back within seconds.
        outcome.found(
            Code::NetworkManager,
            if rule.is_some() { Warning } else { Info },
            "systemd-networkd",
            lines([summary].into_iter().chain(examples)),
            remedy,
        );
    }
}
