//! Life beside Multus, Istio, Linkerd and Cilium, in each order.

use std::fs;

use berth_conflist::chain::{self, DERIVED, Placement, Problem};

use crate::node::{FLANNEL, MULTUS, Node, kinds};

fn rewrite(node: &Node, generation: u32) {
    node.write(FLANNEL, &Node::with("flannel").text(FLANNEL));
    node.edit(FLANNEL, |list| {
        list["plugins"][0]["generation"] = generation.into()
    });
}

#[test]
fn multus_first_has_the_primarys_file_edited() {
    for thick in [true, false] {
        let node = Node::with("flannel");
        node.start_multus(thick);
        node.sync();
        assert_eq!(node.names(), [MULTUS, FLANNEL]);

        node.start_multus(thick);
        assert_eq!(node.chain(), "flannel berth", "Multus's next copy");
        assert_eq!(node.plan().edits, []);

        rewrite(&node, 1);
        node.start_multus(thick);
        node.sync();
        assert_eq!(node.chain(), "flannel berth");

        let original = Node::with("flannel");
        rewrite(&original, 1);
        node.remove(MULTUS);
        node.sync();
        assert_eq!(node.names(), [DERIVED, FLANNEL]);
        assert_eq!(node.text(FLANNEL), original.text(FLANNEL));
    }
}

#[test]
fn multus_second_adopts_berths_file_and_is_handed_the_primarys() {
    for thick in [true, false] {
        let node = Node::with("flannel");
        node.sync();
        node.start_multus(thick);
        assert_eq!(node.plan().edits, []);

        rewrite(&node, 1);
        node.plugin()();
        assert_eq!(node.chain(), "flannel berth");
        assert_eq!(node.active().plugins[0]["generation"], 1);

        node.uninstall();
        assert_eq!(node.names(), [MULTUS, FLANNEL]);
        assert_eq!(
            node.active().plugins,
            node.json(FLANNEL)["plugins"].as_array().unwrap()[..]
        );
    }
}

#[test]
fn a_single_plugin_keeps_its_file_under_multus() {
    let node = Node::with("bridge");
    node.start_multus(false);
    let files = node.files();
    node.sync();
    assert_eq!(node.chain(), "bridge berth");
    assert_eq!(node.names(), [MULTUS, "10-bridge.conf"]);
    node.uninstall();
    assert_eq!(node.files(), files);

    node.start_multus(true);
    assert!(matches!(
        node.sync().problems[..],
        [Problem::NotEditable { .. }]
    ));
}

#[test]
fn a_delegate_outside_the_folder_is_reported() {
    let node = Node::with("multus-thick");
    node.edit(MULTUS, |multus| {
        multus["clusterNetwork"] = "from-the-api".into()
    });
    let files = node.files();
    assert!(matches!(
        node.sync().problems[..],
        [Problem::NotEditable { .. }]
    ));
    assert_eq!(node.files(), files);
}

#[test]
fn an_editor_that_came_first_keeps_the_primarys_file() {
    let mut node = Node::with("flannel");
    node.settings.wrapper_expected = true;
    node.add_entry(FLANNEL, "istio-cni");
    node.sync();
    assert_eq!(node.chain(), "flannel berth istio-cni");

    rewrite(&node, 1);
    node.sync();
    node.add_entry(FLANNEL, "istio-cni");
    assert_eq!(node.plan().edits, []);
    assert_eq!(node.names(), [FLANNEL]);

    node.uninstall();
    assert_eq!(node.chain(), "flannel portmap istio-cni");
}

#[test]
fn istio_second_keeps_its_entry_through_rewrites_and_removal() {
    let node = Node::with("flannel");
    node.sync();
    node.add_entry(DERIVED, "istio-cni");
    assert_eq!(node.plan().edits, []);

    node.add_entry(FLANNEL, "bandwidth");
    node.sync();
    assert_eq!(node.chain(), "flannel berth bandwidth istio-cni");
    rewrite(&node, 1);
    node.sync();
    assert_eq!(node.chain(), "flannel berth istio-cni");

    assert_eq!(chain::plan_removal(&node.read()).adopters, ["istio-cni"]);
    node.uninstall();
    assert_eq!(node.names(), [FLANNEL]);
    assert_eq!(node.chain(), "flannel portmap istio-cni");
}

#[test]
fn an_editor_that_is_pinned_to_the_primarys_file_is_not_shadowed() {
    let node = Node::with("flannel");
    node.sync();
    node.add_entry(FLANNEL, "istio-cni");
    assert!(matches!(node.sync().placement, Placement::InPlace { .. }));
    assert_eq!(node.chain(), "flannel berth istio-cni");
}

#[test]
fn linkerd_comes_and_goes_in_any_order_of_files() {
    for (adding, removing) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let node = Node::with("flannel");
        node.sync();
        let visit = |first: usize, change: &dyn Fn(&str)| {
            for name in [DERIVED, FLANNEL, DERIVED].into_iter().skip(first).take(2) {
                if node.path(name).exists() {
                    change(name);
                    node.sync();
                }
            }
        };
        visit(adding, &|name| node.add_entry(name, "linkerd-cni"));
        assert_eq!(node.chain(), "flannel berth linkerd-cni");
        visit(removing, &|name| node.remove_entry(name, "linkerd-cni"));
        assert_eq!(node.chain(), "flannel berth");
    }
}

#[test]
fn a_copy_of_berths_file_is_no_source_and_lends_its_own_entry() {
    for (copy, kind) in [
        ("02-istio-cni.conflist", "istio-cni"),
        ("05-cilium.conflist", "cilium-cni"),
    ] {
        let node = Node::with("flannel");
        node.sync();
        node.write(copy, &node.text(DERIVED));
        node.add_entry(copy, kind);
        rewrite(&node, 1);
        node.sync();
        assert_eq!(node.chain(), format!("flannel berth {kind}"));
        assert_eq!(node.active().plugins[0]["generation"], 1);

        let text = node.text(copy);
        node.remove(copy);
        node.sync();
        assert_eq!(node.chain(), "flannel berth");

        node.write(copy, &text);
        node.uninstall();
        assert_eq!(node.chain(), format!("flannel portmap {kind}"));
    }
}

#[test]
fn istios_own_file_and_the_primarys_are_edited_together() {
    let node = Node::with("flannel");
    node.write("02-istio-cni.conflist", &node.text(FLANNEL));
    node.add_entry("02-istio-cni.conflist", "istio-cni");
    node.sync();
    assert_eq!(node.chain(), "flannel berth istio-cni");
    assert_eq!(
        kinds(node.json(FLANNEL)["plugins"].as_array().unwrap()),
        "flannel berth"
    );
}

#[test]
fn removal_takes_what_cilium_set_aside() {
    let node = Node::with("cilium");
    node.sync();
    fs::rename(
        node.path(DERIVED),
        node.path("01-berth.conflist.cilium_bak"),
    )
    .unwrap();
    node.write(".berth.tmp", "{");
    assert!(node.read().evicted_by_cilium());
    node.uninstall();
    assert_eq!(node.names(), ["05-cilium.conflist"]);
}
