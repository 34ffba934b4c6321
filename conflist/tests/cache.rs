//! Result caches. containerd's records are captures; the others are made from those, as
//! cri-dockerd's, CRI-O's and Multus's sources say that they differ.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_conflist::cache::{self, Cached};
use serde_json::{Value, json};
use tempfile::TempDir;

const OLD: &str = include_str!("../../tests/fixtures/captures/containerd-1.6-results-cache.json");
const NEW: &str = include_str!("../../tests/fixtures/captures/containerd-2.1-results-cache.json");
const FLANNEL: &str = include_str!("../../tests/fixtures/conflists/flannel/10-flannel.conflist");
const THIN: &str = include_str!("../../tests/fixtures/conflists/multus-thin/00-multus.conf");
const THICK: &str = include_str!("../../tests/fixtures/conflists/multus-thick/00-multus.conf");

fn put(cache: &TempDir, file: &str, changes: Value) {
    let mut record: Value = serde_json::from_str(NEW).unwrap();
    for (key, value) in changes.as_object().unwrap() {
        record[key] = value.clone();
    }
    let path = cache.path().join(file);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, record.to_string()).unwrap();
}

fn only(cache: &TempDir) -> Cached {
    let mut listing = cache::list(cache.path());
    assert_eq!(
        (listing.attachments.len(), listing.unreadable.len()),
        (1, 0)
    );
    listing.attachments.remove(0)
}

#[test]
fn containerds_records_give_the_pod_its_ports_and_its_namespace() {
    for (text, name, netns, address) in [
        (OLD, "web", "/var/run/netns/cni-0f48fc76", "10.244.1.2/24"),
        (NEW, "web2", "/var/run/netns/cni-59b62f77", "10.244.2.4/24"),
    ] {
        let record = Cached::parse(Path::new("record"), text).unwrap();
        assert_eq!((&*record.network, record.version()), ("lab", "1.0.0"));
        assert!(record.portmap().is_some() && record.berth().is_none());
        assert!(record.netns.unwrap().starts_with(netns));
        assert_eq!(record.pod.unwrap().name, name);
        assert_eq!(record.result.ips[0].address.to_string(), address);
        assert_eq!(record.mappings[1].host_ip, Some([127, 0, 0, 1].into()));
        assert!(!record.deleted_with_own_chain);
    }
}

#[test]
fn cri_dockerd_has_its_own_folder_and_spelling() {
    let cache = TempDir::new().unwrap();
    let port = json!({"hostPort": 80, "containerPort": 8080, "protocol": "tcp", "hostIP": ""});
    let changes = json!({"netns": "/proc/4242/ns/net", "capabilityArgs": {"portMappings": [port]},
        "cniArgs": [["K8S_POD_NAMESPACE", "default"], ["K8S_POD_NAME", "web"]]});
    put(&cache, "cache/results/lab-1-eth0", changes);
    let record = only(&cache);
    assert_eq!(
        (record.mappings[0].host_port, record.pod.unwrap().uid),
        (80, None)
    );
    assert!(!record.deleted_with_own_chain);
}

#[test]
fn crio_passes_no_ports_and_deletes_with_the_cached_chain() {
    let cache = TempDir::new().unwrap();
    let netns = "/var/run/netns/59b62f77-45c3-70fb-bc36-ceea9048fc14";
    put(
        &cache,
        "results/lab-1-eth0",
        json!({"netns": netns, "capabilityArgs": null}),
    );
    let record = only(&cache);
    assert!(record.mappings.is_empty() && record.deleted_with_own_chain);
}

#[test]
fn multus_gives_way_to_its_delegate() {
    let cache = TempDir::new().unwrap();
    let record =
        |network, config| json!({"networkName": network, "config": STANDARD.encode(config)});
    put(
        &cache,
        "multus/results/extra-1-net1",
        json!({"ifName": "net1"}),
    );
    for multus in [THIN, THICK] {
        put(
            &cache,
            "results/multus-1-eth0",
            record("multus-cni-network", multus),
        );
        let found = only(&cache);
        assert_eq!(found.network, "cbr0");
        assert!(found.portmap().is_some() && found.deleted_with_own_chain);
        put(
            &cache,
            "multus/results/cbr0-1-eth0",
            record("cbr0", FLANNEL),
        );
    }
}

#[test]
fn a_bad_record_is_named_and_hides_no_other() {
    let cache = TempDir::new().unwrap();
    put(&cache, "results/cni-loopback-1-lo", json!({}));
    put(&cache, "results/lab-1-eth0", json!({}));
    put(&cache, "results/lab-2-eth0", json!({"kind": "cniCacheV2"}));
    let listing = cache::list(cache.path());
    assert_eq!(listing.attachments.len(), 1);
    let error = listing.unreadable[0].to_string();
    assert!(
        error.contains("lab-2-eth0") && error.contains("cniCacheV2"),
        "{error}"
    );
}

#[test]
fn no_part_of_a_record_passes_for_a_whole_one() {
    for length in 0..NEW.trim_end().len() {
        assert!(Cached::parse(Path::new("record"), &NEW[..length]).is_err());
    }
}
