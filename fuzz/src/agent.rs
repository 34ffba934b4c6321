//! What people and Kubernetes tell the agent.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use berth_agent::config::{Config, Flags, Probe};
use berth_agent::host::cidrs;
use berth_agent::host::folders::Folders;
use berth_agent::kube::liqo_objects;
use berth_agent::kube::marks::Marks;
use berth_agent::output::Format;
use berth_agent::reconcile::fabric::Member;
use berth_conflist::entry::Entry;
use serde_json::json;

use crate::{Parser, assert_round_trip, scratch};

pub const PARSERS: &[Parser] = &[config, containerd, node, fabric_member, liqo];

fn config(input: &[u8]) -> Option<()> {
    let config = Config::parse(Path::new("config.yaml"), str::from_utf8(input).ok()?).ok()?;
    let entry = Entry::parse(&json!({ "routes": config.routes }));
    assert_eq!(
        entry.expect("the plugin takes the routes").routes,
        config.routes
    );

    let targets = config.targets.iter().flatten();
    let targets = targets.map(|target| (target.name.clone(), target.probe));
    let gateways = config
        .fabrics
        .iter()
        .map(|each| (each.target(), each.probe));
    let mut names = HashSet::new();
    for (name, probe) in targets.chain(gateways) {
        assert!(!name.contains(|c: char| c.is_control() || c.is_whitespace() || c == '"'));
        assert!(names.insert(name));
        assert_round_trip::<Probe>(&probe);
    }
    let remote = Vec::from_iter(config.fabrics.iter().flat_map(|each| &each.cidrs));
    for one in &remote {
        let overlaps = remote
            .iter()
            .filter(|other| cidrs::overlap(**one, ***other));
        assert_eq!(overlaps.count(), 1);
    }
    Some(())
}

fn containerd(input: &[u8]) -> Option<()> {
    // Imports would walk this machine's own folders.
    let text = str::from_utf8(input).ok()?;
    if text.contains("..") || text.contains('\\') {
        return None;
    }
    let root = scratch();
    let folder = root.path().join("etc/containerd");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("config.toml"), input).unwrap();
    let flags = Flags {
        config: None,
        cni_conf_dir: None,
        cni_bin_dir: None,
        cni_cache_dir: "/var/lib/cni".into(),
        host_root: Some(root.path().to_owned()),
        listen: ([127, 0, 0, 1], 0).into(),
        output: Format::Text,
        log_format: None,
        log_level: None,
    };
    let folders = Folders::discover(&flags).ok()?;
    assert!(folders.conf.starts_with(root.path()) && folders.bin.starts_with(root.path()));
    assert!(folders.host_conf.is_absolute());
    Some(())
}

fn node(input: &[u8]) -> Option<()> {
    let written = Marks::of(&serde_json::from_slice(input).ok()?).written;
    assert!(
        written
            .annotations
            .keys()
            .all(|key| key.starts_with("berth.cni/"))
    );
    written.left().inspect(assert_round_trip);
    written.report().inspect(assert_round_trip).map(drop)
}

fn fabric_member(input: &[u8]) -> Option<()> {
    let member = Member::parse(str::from_utf8(input).ok()?)?;
    assert_eq!(Member::parse(&json!(member).to_string()), Some(member));
    Some(())
}

fn liqo(input: &[u8]) -> Option<()> {
    let object = serde_json::from_slice(input).ok()?;
    let fabric = liqo_objects::internal_fabric(&object);
    let found = [
        fabric
            .inspect(|fabric| assert_ne!(fabric.mtu, Some(0)))
            .is_some(),
        liqo_objects::internal_node(&object).is_some(),
        liqo_objects::geneve_tunnel(&object).is_some(),
    ];
    let is_any = found.contains(&true);
    assert!(!is_any || object.metadata.deletion_timestamp.is_none());
    is_any.then_some(())
}
