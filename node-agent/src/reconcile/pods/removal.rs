//! The pods' side of removal: their ports go back to the real portmap, then all of berth's goes.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use berth_conflist::chain::{Active, Folder, PORTMAP};
use berth_conflist::entry::{Mapping, Masquerade};
use berth_conflist::version::Version;
use berth_conflist::{invoke, result};
use berth_dataplane::attachment::{self, Record};
use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::hostport::{self, Port};
use berth_dataplane::net;
use berth_dataplane::netlink::{Family, Kernel};
use berth_dataplane::sandbox::Census;
use serde_json::{Value, json};

use super::adopt::{self, Strays};
use super::collect::Residents;
use super::roster::Roster;
use super::{Joined, event, mend, ports};
use crate::firewall::{portmap, variant};
use crate::host::folders::Folders;
use crate::reconcile::Pass;

/// Every portmap speaks it.
const VERSION: Version = Version::V0_3_1;
const ROUNDS: usize = 4;
/// From portmap's DEL to the end of the primary's.
const TEARDOWN: Duration = Duration::from_secs(1);

/// Has portmap map each live pod's ports, while berth's rules stay. False if one cannot be.
pub fn hand_back(pass: &mut Pass<'_>, folders: &Folders) -> anyhow::Result<bool> {
    hand_back_all(&mut Roster::new(), &mut Kernel::open()?, folders, pass)
}

/// Hands back the pods that started meanwhile, and removes routes, rules and records.
/// True if a second look finds nothing left.
pub fn remove_all(pass: &mut Pass<'_>, folders: &Folders) -> anyhow::Result<bool> {
    let (mut roster, mut kernel) = (Roster::new(), Kernel::open()?);
    // A DEL no longer reaches berth, so portmap may be given a pod whose DEL has just passed it.
    // The pause lets that pod go, and the next round collects its rules.
    for _ in 0..ROUNDS {
        let earlier = pass.report.events.len();
        if !hand_back_all(&mut roster, &mut kernel, folders, pass)? {
            return Ok(false);
        }
        if pass.report.events.len() == earlier {
            break;
        }
        std::thread::sleep(TEARDOWN);
    }
    if roster.is_empty() && !hostport::is_present(&mut kernel)? {
        return Ok(true);
    }
    let mut is_clean = true;
    for record in roster
        .live()
        .into_iter()
        .filter(|record| !record.routes.is_empty())
    {
        if let Err(error) = remove_routes(&roster.census, &mut kernel, record) {
            pass.finding(mend::failure(record, &error));
            is_clean = false;
        }
    }
    if !is_clean {
        return Ok(false);
    }
    let _lock = roster.store.lock()?;
    hostport::remove_all(&mut kernel)?;
    for (name, _) in roster.store.list()? {
        roster.store.remove(&name)?;
    }
    anyhow::ensure!(
        !hostport::is_present(&mut kernel)?,
        "the table inet {} came back",
        hostport::TABLE
    );
    Ok(true)
}

fn remove_routes(census: &Census, kernel: &mut Kernel, record: &Record) -> anyhow::Result<()> {
    let mut pod = census.enter(&mut kernel.routes, &record.sandbox)?;
    let steps = attachment::route_steps(&mut pod, record, &[])?;
    Ok(net::apply(&mut pod.socket, &steps)?)
}

fn hand_back_all(
    roster: &mut Roster,
    kernel: &mut Kernel,
    folders: &Folders,
    pass: &mut Pass<'_>,
) -> anyhow::Result<bool> {
    roster.refresh()?;
    let active = Folder::read(&folders.conf)?.active();
    let joined = active.as_ref().and_then(Joined::by);
    if roster.is_empty() && joined.is_none() && !hostport::is_present(kernel)? {
        return Ok(true);
    }
    let cached = adopt::read_cache(roster, &folders.cache)?;
    roster.judge(kernel)?;
    let mut strays = Strays::find(roster, kernel, &cached, joined.as_ref())?;
    // A pod whose record was lost still depends on berth.
    if let Some(joined) = &joined {
        strays.adopt(roster, joined, pass)?;
    }
    // portmap's oldest rule wins, so a dead pod's must go before a live pod's is appended.
    let survey = portmap::survey();
    let residents = Residents::new(roster, &strays, kernel, false)?;
    residents.remove(kernel, &residents.needless(&survey))?;
    let mapped = survey.containers.iter().flat_map(|container| {
        container
            .ports
            .iter()
            .map(|port| (container.id.as_str(), port.target))
    });
    let mapped: HashSet<_> = mapped.collect();

    let live = roster.live();
    let claims: Vec<_> = live.iter().map(|record| record.claim()).collect();
    let winners = hostport::winners(&claims);
    let (mut is_done, mut iptables) = (true, None);
    for (index, record) in live.iter().enumerate().rev() {
        let wins = |port: &Port| {
            winners
                .get(port)
                .is_some_and(|winner| winner.claim == index)
        };
        let won: BTreeSet<_> = claims[index]
            .ports()
            .filter(|(port, _)| wins(port))
            .collect();
        if won
            .iter()
            .all(|(_, target)| mapped.contains(&(record.container.as_str(), *target)))
        {
            continue;
        }
        let is_won = |mapping: &&Mapping| {
            Family::BOTH
                .iter()
                .filter_map(|family| Port::of(mapping, *family))
                .any(|port| wins(&port))
        };
        let mappings: Vec<_> = record.mappings.iter().filter(is_won).copied().collect();
        let path = iptables.get_or_insert_with(variant::search_path);
        match give(roster, record, &mappings, active.as_ref(), folders, path) {
            Ok(()) => pass.event(event(
                "HandedBack",
                record,
                "portmap now maps its hostPorts",
            )),
            Err(error) => {
                is_done = false;
                pass.finding(Finding::new(
                    "pod-not-handed-back",
                    Severity::Error,
                    record.to_string(),
                    format!("berth's rules stay for its hostPorts: {error:#}"),
                    "delete the pod, or give the primary's chain a portmap that works; then uninstall again",
                ));
            }
        }
    }
    if !ports::accounts_for_all(roster, kernel)? {
        pass.finding(Finding::new(
            "pod-not-handed-back",
            Severity::Error,
            format!("table inet {}", hostport::TABLE),
            "it serves a live pod that neither a record nor the runtime's cache describes",
            "`nft list table inet berth` shows its address: delete that pod, then uninstall again",
        ));
        is_done = false;
    }
    Ok(is_done)
}

fn give(
    roster: &Roster,
    record: &Record,
    mappings: &[Mapping],
    active: Option<&Active>,
    folders: &Folders,
    search_path: &OsStr,
) -> anyhow::Result<()> {
    let config = config(record, mappings, active)?;
    let binary = folders.plugin(PORTMAP);
    let binary =
        binary.with_context(|| format!("{} is missing", folders.bin.join(PORTMAP).display()))?;
    let run = |verb: &str| {
        // portmap insists on a namespace, and never opens it.
        let netns = record.sandbox.netns.as_deref().unwrap_or(Path::new("none"));
        let variables: [(_, &OsStr); _] = [
            ("CNI_COMMAND", verb.as_ref()),
            ("CNI_CONTAINERID", record.container.as_ref()),
            ("CNI_IFNAME", record.sandbox.ifname.as_ref()),
            ("CNI_NETNS", netns.as_ref()),
            ("CNI_PATH", folders.bin.as_ref()),
            ("PATH", search_path),
        ];
        invoke::plugin(&binary, &variables, &config, mappings.len())
            .with_context(|| binary.display().to_string())
    };
    // From here on, a DEL that reaches berth is passed to portmap too.
    let Some(lock) = roster.lock_for(record)? else {
        return Ok(());
    };
    let owner = record.owner.as_str();
    roster.store.write(
        owner,
        &Record {
            portmap_ran: true,
            ..record.clone()
        },
    )?;
    drop(lock);
    let added = run("ADD");
    if added.is_err() || roster.store.read::<Record>(owner)?.is_none() {
        let _ = run("DEL");
    }
    added
}

/// What the runtime would have given portmap.
fn config(record: &Record, mappings: &[Mapping], active: Option<&Active>) -> anyhow::Result<Value> {
    let mut config = match active.filter(|active| active.network == record.network) {
        Some(active) => {
            let replaced = active.berth().filter(|_| active.berth_replaces_portmap());
            let entry = active.portmap().or(replaced).cloned();
            entry
                .context("the primary's chain has no portmap, so nothing would map or free them")?
        }
        None => {
            let policy = &record.policy;
            let is_plain = policy.conditions_v4.is_empty() && policy.conditions_v6.is_empty();
            anyhow::ensure!(is_plain, "the chain that held its conditions is gone");
            json!({ "snat": policy.masquerade != Masquerade::None, "masqAll": policy.masquerade == Masquerade::All })
        }
    };
    let ips: Vec<_> = record
        .sandbox
        .addresses
        .iter()
        .map(|address| json!({ "address": address }))
        .collect();
    let mut previous = json!({ "ips": ips });
    result::extend(&mut previous, VERSION, &[]);
    config["type"] = PORTMAP.into();
    config["name"] = record.network.as_str().into();
    config["cniVersion"] = VERSION.as_str().into();
    config["runtimeConfig"] = json!({ "portMappings": mappings });
    config["prevResult"] = previous;
    Ok(config)
}
