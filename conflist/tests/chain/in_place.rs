//! Edits of a primary's own file, where that sorts before berth's.

use berth_conflist::chain::{InPlaceCause, Placement, Problem};
use serde_json::json;

use crate::node::{FLANNEL, Node};

const LIST: &str = "00-first.conflist";
const SINGLE: &str = "00-first.conf";

fn node_with(name: &str, text: &str) -> Node {
    let node = Node::empty();
    node.write(name, text);
    node
}

#[test]
fn removal_restores_every_byte() {
    let flannel = Node::with("flannel");
    let cilium = Node::with("cilium").text("05-cilium.conflist");
    let bridge = Node::with("bridge").text("10-bridge.conf");
    for (name, text) in [
        (LIST, flannel.text(FLANNEL)),
        (LIST, flannel.text(FLANNEL).replace('\n', "\r\n")),
        (LIST, flannel.text(FLANNEL).replace("  ", "\t")),
        (LIST, flannel.json(FLANNEL).to_string()),
        (LIST, cilium),
        (SINGLE, bridge.clone()),
        ("00-first.json", bridge),
    ] {
        let mut node = node_with(name, &text);
        let (file, cause) = (LIST.to_owned(), InPlaceCause::SortsFirst);
        assert_eq!(node.sync().placement, Placement::InPlace { file, cause });
        node.settings.routes = vec![json!({"dst": "10.71.0.0/16"})];
        node.sync();
        assert_eq!(node.names(), [LIST]);
        assert_eq!(node.active().plugins.len(), 2);
        assert_eq!(
            node.active().berth().unwrap()["routes"],
            json!(node.settings.routes)
        );

        node.uninstall();
        assert_eq!(
            (node.names(), node.text(name)),
            (vec![name.to_owned()], text)
        );
    }
}

#[test]
fn a_single_plugin_file_that_is_written_again_wins() {
    let bridge = Node::with("bridge").text("10-bridge.conf");
    let node = node_with(SINGLE, &bridge);
    node.sync();
    node.write(SINGLE, &bridge.replace("cni0", "cni1"));
    node.sync();
    assert_eq!(node.chain(), "bridge berth");
    assert_eq!(node.active().plugins[0]["bridge"], "cni1");

    node.write(SINGLE, &bridge);
    node.uninstall();
    assert_eq!(
        (node.names(), node.text(SINGLE)),
        (vec![SINGLE.to_owned()], bridge)
    );
}

#[test]
fn a_list_that_gained_an_entry_stays_a_list() {
    let node = node_with(SINGLE, &Node::with("bridge").text("10-bridge.conf"));
    node.sync();
    node.add_entry(LIST, "istio-cni");
    assert_eq!(node.plan().edits, []);
    node.uninstall();
    assert_eq!(node.chain(), "bridge istio-cni");
}

#[test]
fn a_symbolic_link_is_not_replaced() {
    let node = node_with("template", &Node::with("flannel").text(FLANNEL));
    std::os::unix::fs::symlink("template", node.path(LIST)).unwrap();
    assert!(matches!(
        node.sync().problems[..],
        [Problem::NotEditable { .. }]
    ));
    assert!(node.path(LIST).is_symlink());
}
