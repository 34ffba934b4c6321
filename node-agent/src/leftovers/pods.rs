//! The pods that live on the node: those that the runtime or berth has a record of, and any other
//! namespace that has an address behind a veth.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use berth_conflist::cache::{self, Cached, Cause};
use berth_conflist::entry::{Entry, Mapping};
use berth_dataplane::STATE_DIR;
use berth_dataplane::attachment::{Node, Record};
use berth_dataplane::gate::since_boot;
use berth_dataplane::sandbox::{Census, Liveness};

#[derive(Clone, Debug, Default)]
pub struct Pod {
    /// Such as `pod default/web`.
    pub name: String,
    /// The container's id; `None` where there is no record.
    pub id: Option<String>,
    pub network: Option<String>,
    /// The type of the first plugin of its chain, where the runtime recorded that.
    pub primary: Option<String>,
    /// The index of its veth's host end.
    pub link: Option<u32>,
    /// The host links that its primary reported.
    pub host_links: Vec<String>,
    /// Its primary routes it over its own veth.
    pub is_routed: bool,
    /// The runtime holds its namespace, which has lost its link or its address.
    pub is_cut_off: bool,
    pub addresses: Vec<IpAddr>,
    pub mappings: Vec<Mapping>,
    pub netns: Option<PathBuf>,
}

pub fn list(cache: &Path) -> anyhow::Result<Vec<Pod>> {
    let mut node = Node::open(Path::new(STATE_DIR))?;
    let census = Census::take(&mut node.kernel.routes)?;
    let booted = SystemTime::now().checked_sub(since_boot());
    let listing = cache::list(cache);
    // A torn record is usual after a crash, and its pod is found by its veth.
    let is_refused = |error: &cache::Error| matches!(error.cause, Cause::Unreadable(_));
    if let Some(refused) = listing.unreadable.into_iter().find(is_refused) {
        return Err(refused.into());
    }
    let mut cached = listing.attachments;
    let written = |cached: &Cached| cached.file.metadata().and_then(|file| file.modified()).ok();
    // A failed DEL leaves a record whose link and address the pod's next sandbox may have too.
    cached.sort_by_cached_key(|cached| std::cmp::Reverse(written(cached)));
    let from_cache = cached.iter().map(|cached| {
        (
            record_of(cached),
            cached.first_plugin(),
            written(cached) >= booted,
        )
    });
    let records: Vec<_> = from_cache
        .chain(
            node.records()
                .into_iter()
                .map(|record| (record, None, true)),
        )
        .collect();

    let (mut pods, mut owners, mut links) = (Vec::new(), HashSet::new(), HashSet::new());
    for (record, primary, of_this_boot) in records {
        let link = census.host_end(&record.sandbox).map(|link| link.index);
        let liveness = census.liveness(&record.sandbox);
        let lives = match liveness {
            Liveness::Alive => true,
            Liveness::Unknown => of_this_boot,
            Liveness::Dead => of_this_boot && record.sandbox.is_cut_off(),
        };
        if lives
            && owners.insert(record.owner.clone())
            && link.is_none_or(|link| links.insert(link))
        {
            pods.push(Pod {
                name: record.to_string(),
                primary: primary.map(str::to_owned),
                link,
                is_routed: record.host_side.is_some(),
                is_cut_off: liveness == Liveness::Dead,
                addresses: record.sandbox.ips().collect(),
                netns: census.locate(&mut node.kernel.routes, &record.sandbox),
                id: Some(record.container),
                network: Some(record.network),
                host_links: record.sandbox.host_links,
                mappings: record.mappings,
            });
        }
    }
    let mut unrecorded: BTreeMap<_, Pod> = BTreeMap::new();
    for (address, link) in census
        .held()
        .filter(|(_, link)| link.kind == "veth" && !links.contains(&link.index))
    {
        let pod = unrecorded.entry(link.index).or_insert_with(|| Pod {
            name: format!("the pod behind {}", link.name),
            link: Some(link.index),
            is_routed: link.name.starts_with("cali"),
            ..Pod::default()
        });
        pod.addresses.push(address);
        pod.addresses.sort();
    }
    pods.sort_by(|one, other| one.name.cmp(&other.name));
    pods.extend(unrecorded.into_values());
    Ok(pods)
}

fn record_of(cached: &Cached) -> Record {
    Record::new(cached.into(), &Entry::default())
}
