//! berth's own file.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use berth_conflist::chain::{DERIVED, Defect, Error, Placement, Problem};
use serde_json::{Value, json};

use crate::node::{FLANNEL, Node};

#[test]
fn every_sample_gets_berth_and_gives_it_up() {
    for (sample, chain, primary, maps_ports) in [
        ("bridge", "bridge berth", None, false),
        ("calico", "calico berth", Some("calico"), true),
        ("canal", "calico berth bandwidth", Some("canal"), true),
        ("cilium", "cilium-cni berth", Some("cilium"), false),
        ("flannel", "flannel berth", Some("flannel"), true),
        (
            "k3s-flannel",
            "flannel berth bandwidth",
            Some("flannel"),
            true,
        ),
        ("kindnet", "ptp berth", Some("kindnet"), true),
        ("multus-thick", "flannel berth", Some("flannel"), true),
        ("multus-thin", "flannel berth", Some("flannel"), true),
        ("weave", "weave-net berth", Some("weave"), true),
    ] {
        let node = Node::with(sample);
        let (files, before) = (node.files(), node.active());
        assert_eq!(node.sync().problems, [], "{sample}");

        let after = node.active();
        assert_eq!(node.chain(), chain, "{sample}");
        assert_eq!(
            after.berth().unwrap()["primary"],
            json!(primary),
            "{sample}"
        );
        assert_eq!(after.berth_maps_ports(), maps_ports, "{sample}");
        assert_eq!(
            (after.network, after.version, after.primary),
            (before.network, before.version, before.primary)
        );
        node.uninstall();
        assert_eq!(node.files(), files, "{sample}");
    }
}

#[test]
fn calico_with_host_local_addresses_is_not_canal() {
    let node = Node::with("canal");
    fs::rename(
        node.path("10-canal.conflist"),
        node.path("10-calico.conflist"),
    )
    .unwrap();
    node.sync();
    assert_eq!(node.active().berth().unwrap()["primary"], "calico");
}

#[test]
fn an_old_single_plugin_file_keeps_its_name_and_version() {
    let node = Node::with("bridge");
    node.edit("10-bridge.conf", |conf| conf["cniVersion"] = "0.3.0".into());
    node.sync();
    let list = node.json(DERIVED);
    assert_eq!([&list["name"], &list["cniVersion"]], ["bridge", "0.3.0"]);
    assert_eq!(list["plugins"][0], node.json("10-bridge.conf"));
}

#[test]
fn a_version_without_chaining_is_left_alone() {
    let node = Node::with("flannel");
    node.sync();
    node.edit(FLANNEL, |list| list["cniVersion"] = "0.2.0".into());
    assert!(matches!(
        node.sync().problems[..],
        [Problem::Version { .. }]
    ));
    assert_eq!(node.names(), [FLANNEL]);
}

#[test]
fn settings_reach_the_entry_and_a_tunnel_is_remembered() {
    let mut node = Node::with("cilium");
    node.settings.host_ports = true;
    node.settings.routes = vec![json!({"dst": "10.71.0.0/16", "mtu": 1340})];
    node.settings.wait_for = Some(vec!["cilium_host".into()]);
    node.sync();
    node.settings.wait_for = None;
    assert_eq!(node.plan().edits, []);

    let active = node.active();
    assert!(active.berth_maps_ports());
    assert_eq!(active.berth().unwrap()["waitFor"], json!(["cilium_host"]));
    assert_eq!(active.berth().unwrap()["routes"][0]["mtu"], 1340);

    node.write("02-new.conflist", &Node::with("flannel").text(FLANNEL));
    node.sync();
    assert_eq!(node.active().berth().unwrap().get("waitFor"), None);
}

#[test]
fn a_portmap_entry_that_berth_cannot_honour_stays() {
    let mut node = Node::with("flannel");
    node.settings.host_ports = true;
    node.edit(FLANNEL, |list| {
        list["plugins"][1]["conditionsV4"] = json!(["-m", "recent", "--rcheck"]);
    });
    let problems = node.sync().problems;
    assert!(
        matches!(&problems[..], [Problem::PortmapKept { why, .. }] if why.contains("conditionsV4")),
        "{problems:?}"
    );
    assert_eq!(node.chain(), "flannel portmap berth");
    assert!(!node.active().berth_maps_ports());
}

#[test]
fn keys_in_another_letter_case_are_portmaps_too() {
    let node = Node::with("flannel");
    node.edit(FLANNEL, |list| {
        list["plugins"][1] = json!({"Type": "portmap", "Capabilities": {"portMappings": true}});
    });
    node.sync();
    let active = node.active();
    assert_eq!((active.plugins.len(), active.berth_maps_ports()), (2, true));
    assert_eq!(active.portmap(), None);
}

#[test]
fn without_a_primary_nothing_is_written() {
    let node = Node::empty();
    assert_eq!(node.sync().problems, [Problem::NoPrimary]);
    node.write(
        "99-loopback.conf",
        r#"{"cniVersion":"1.0.0","name":"lo","type":"loopback"}"#,
    );
    assert_eq!(node.sync().problems, [Problem::NoPrimary]);
    assert_eq!(node.names(), ["99-loopback.conf"]);
}

#[test]
fn no_prefix_of_a_source_changes_the_chain() {
    let node = Node::with("flannel");
    let text = node.text(FLANNEL);
    node.sync();
    node.write(
        "99-other.conf",
        &Node::with("bridge").text("10-bridge.conf"),
    );
    node.let_the_grace_pass();
    for length in 0..text.trim_end().len() {
        node.write(FLANNEL, &text[..length]);
        let plan = node.plan();
        assert_eq!(plan.edits, []);
        assert!(matches!(plan.problems[..], [Problem::Broken { .. }]));
    }
}

#[test]
fn a_broken_source_is_named_with_its_cause() {
    let good = Node::with("flannel").text(FLANNEL);
    for (text, cause) in [
        (format!("\u{feff}{good}"), "byte order mark"),
        (" \n".into(), "is empty"),
        ("[]".into(), "not a JSON object"),
        (good.replace("\"name\"", "\"Name\""), "no `name`"),
        (good.replace("\"type\"", "\"kind\""), "without a `type`"),
        (r#"{"name":"a","plugins":[]}"#.into(), "no plugin"),
        (good.clone() + &" ".repeat(2 << 20), "limit of 2 MiB"),
    ] {
        let node = Node::empty();
        node.write(FLANNEL, &text);
        let plan = node.plan();
        let names = |defect: &Defect| defect.to_string().contains(cause);
        assert!(
            matches!(&plan.problems[..], [Problem::Broken { defect, .. }] if names(defect)),
            "{cause}: {plan:?}"
        );
        assert_eq!(plan.edits, []);
    }
}

#[test]
fn the_copy_outlives_its_source_only_briefly() {
    let node = Node::with("flannel");
    node.sync();
    node.remove(FLANNEL);
    node.write(
        "87-podman.conf",
        &Node::with("bridge").text("10-bridge.conf"),
    );
    assert!(matches!(node.sync().placement, Placement::Lingering(_)));
    assert_eq!(node.chain(), "flannel berth");

    node.let_the_grace_pass();
    node.sync();
    assert_eq!(node.chain(), "bridge berth");

    node.remove("87-podman.conf");
    node.let_the_grace_pass();
    node.sync();
    assert_eq!(node.names(), [""; 0]);
}

#[test]
fn an_operators_entry_is_never_touched() {
    for name in [FLANNEL, DERIVED] {
        let node = Node::with("flannel");
        node.sync();
        node.write(name, &node.text(FLANNEL).replace("portmap", "berth"));
        let text = node.text(name);
        let file = name.to_owned();
        assert_eq!(node.sync().placement, Placement::ByHand { file });
        assert_eq!(node.active().file, name);
        node.uninstall();
        assert_eq!(node.text(name), text);
        assert_eq!(node.read().naming_berth(), [name]);
    }
}

#[test]
fn an_operators_drop_in_counts_as_naming_berth() {
    let node = Node::with("flannel");
    fs::create_dir(node.path("cbr0")).unwrap();
    node.write("cbr0/50-berth.conf", r#"{"type": "berth"}"#);
    assert!(matches!(node.sync().placement, Placement::ByHand { .. }));
    assert_eq!(node.chain(), "flannel portmap berth");
}

#[test]
fn the_copy_is_as_private_as_its_source() {
    let node = Node::with("flannel");
    fs::set_permissions(node.path(FLANNEL), fs::Permissions::from_mode(0o600)).unwrap();
    node.sync();
    assert_eq!(
        fs::metadata(node.path(DERIVED)).unwrap().mode() & 0o777,
        0o600
    );
}

#[test]
fn only_a_real_change_is_written() {
    let node = Node::with("flannel");
    node.sync();
    node.write(FLANNEL, &node.json(FLANNEL).to_string());
    node.edit(DERIVED, Value::sort_all_objects);
    assert_eq!(node.plan().edits, []);
}

#[test]
fn a_file_that_changed_since_the_plan_is_not_overwritten() {
    let node = Node::with("multus-thick");
    let plan = node.plan();
    node.add_entry(FLANNEL, "linkerd-cni");
    let files = node.files();
    assert!(matches!(
        node.writer().apply(&plan.edits),
        Err(Error::Changed(_))
    ));
    assert_eq!(node.files(), files);
}

#[test]
fn the_plugin_follows_the_source_with_the_agents_settings() {
    let mut node = Node::with("cilium");
    node.settings.host_ports = true;
    node.settings.routes = vec![json!({"dst": "10.71.0.0/16"})];
    node.settings.wait_for = Some(vec!["cilium_host".into()]);
    node.sync();
    let plugin = node.plugin();

    node.edit("05-cilium.conflist", |list| {
        list["plugins"][0]["mtu"] = 1400.into()
    });
    std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(&plugin))));
    assert_eq!(node.json(DERIVED)["plugins"][0]["mtu"], 1400);
    assert_eq!(node.plan().edits, []);

    node.write("02-new.conflist", &Node::with("flannel").text(FLANNEL));
    node.plugin()();
    assert_eq!(node.chain(), "flannel berth");
}

#[test]
fn the_plugin_neither_waits_for_the_lock_nor_undoes_a_removal() {
    let node = Node::with("flannel");
    node.sync();
    let plugin = node.plugin();
    node.edit(FLANNEL, |list| list["disableCheck"] = true.into());

    let agent = node.writer();
    plugin();
    assert_eq!(node.json(DERIVED).get("disableCheck"), None);
    drop(agent);

    node.uninstall();
    plugin();
    assert_eq!(node.names(), [FLANNEL]);
}

#[test]
fn the_note_names_the_source_by_its_path_on_the_host() {
    let mut node = Node::with("flannel");
    node.settings.host_folder = "/on/the/host".into();
    node.sync();
    let note = &node.json(DERIVED)["plugins"][1]["derivedFrom"];
    assert_eq!(note["file"], "/on/the/host/10-flannel.conflist");
}
