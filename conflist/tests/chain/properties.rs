//! Seeded histories of one folder.

use berth_conflist::chain::{self, DERIVED};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::node::{MULTUS, Node, kinds};

const SEEDS: u64 = 150;

fn source(rng: &mut Rng) -> Value {
    let mut plugins = vec![json!({"type": "flannel", "generation": rng.u32(..), "é\"\\": [null]})];
    let portmap = match rng.u8(..3) {
        0 => json!({"type": "portmap", "capabilities": {"portMappings": true}}),
        1 => json!({"snat": false, "type": "portmap", "extra": {"plugins": []}}),
        _ => json!({"type": "portmap", "conditionsV4": ["-m", "recent", "--rcheck"]}),
    };
    let mut rest = [
        portmap,
        json!({"type": "bandwidth"}),
        json!({"type": "tuning"}),
    ];
    rng.shuffle(&mut rest);
    plugins.extend(rest.into_iter().take(rng.usize(..4)));
    let version = rng.choice(["0.3.0", "0.4.0", "1.0.0", "1.1.0"]);
    json!({"unknown": rng.bool(), "name": "net", "plugins": plugins, "cniVersion": version})
}

fn layout(rng: &mut Rng, config: &Value) -> String {
    match rng.u8(..3) {
        0 => config.to_string(),
        1 => format!("{config:#}\n"),
        _ => format!(" {config:#}\n\n").replace('\n', "\r\n"),
    }
}

fn without(plugins: &[Value], unwanted: &[&str]) -> Vec<Value> {
    let wanted = |entry: &&Value| !unwanted.iter().any(|kind| entry["type"] == *kind);
    plugins.iter().filter(wanted).cloned().collect()
}

/// Applies edits one by one, as an interrupted run would, checking that a chain always loads.
fn interrupt(node: &Node, rng: &mut Rng, edits: &[chain::Edit]) {
    for edit in edits.chunks(1).take(rng.usize(..=edits.len())) {
        node.apply(edit);
        node.active();
    }
}

#[test]
fn any_history_settles_on_the_sources_chain_with_one_berth() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let name = rng.choice(["00-net.conflist", "10-net.conflist"]).unwrap();
        let thick = rng.bool();
        let mut node = Node::empty();
        let mut config = source(rng);
        node.write(name, &layout(rng, &config));

        for _ in 0..12 {
            match rng.u8(..7) {
                0 | 1 => {
                    config = source(rng);
                    node.write(name, &layout(rng, &config));
                    if node.path(MULTUS).exists() {
                        node.start_multus(thick);
                    }
                }
                2 => node.start_multus(thick),
                3 if node.path(MULTUS).exists() => node.remove(MULTUS),
                4 if !node.path(MULTUS).exists() => {
                    node.add_entry(&node.first_but_multus(), "istio-cni");
                }
                5 if node.path(DERIVED).exists() => node.write(DERIVED, ""),
                _ => {
                    node.settings.host_ports = rng.bool();
                    node.settings.routes = vec![json!({"dst": "10.71.0.0/16"}); rng.usize(..2)];
                }
            }
            if node.read().active().is_some() {
                interrupt(&node, rng, &node.plan().edits);
            }
            node.sync();

            let active = node.active();
            let chain = kinds(&active.plugins);
            assert_eq!(chain.matches("berth").count(), 1, "seed {seed}: {chain}");
            assert!(chain.matches("istio").count() <= 1, "seed {seed}: {chain}");
            assert!(!(active.portmap().is_some() && active.berth_maps_ports()));
            assert_eq!(
                without(&active.plugins, &["berth", "portmap", "istio-cni"]),
                without(config["plugins"].as_array().unwrap(), &["portmap"]),
                "seed {seed}"
            );
        }

        let had_istio = node.chain().contains("istio");
        interrupt(&node, rng, &chain::plan_removal(&node.read()).edits);
        node.uninstall();
        assert!(
            !format!("{:?}", node.files()).contains("berth"),
            "seed {seed}"
        );
        assert!(!had_istio || node.chain().contains("istio"), "seed {seed}");
        assert_eq!(
            without(&node.active().plugins, &["istio-cni"]),
            config["plugins"].as_array().unwrap()[..],
            "seed {seed}"
        );
    }
}

#[test]
fn an_edit_in_place_is_undone_byte_for_byte() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let mut node = Node::empty();
        let config = source(rng);
        node.write("00-net.conflist", &layout(rng, &config));
        let files = node.files();
        node.settings.host_ports = rng.bool();
        node.sync();
        node.uninstall();
        assert_eq!(node.files(), files, "seed {seed}");
    }
}

#[test]
fn damage_to_any_file_never_makes_berth_write_a_broken_one() {
    for seed in 0..SEEDS * 4 {
        let rng = &mut Rng::with_seed(seed);
        let sample = rng.choice(["flannel", "bridge", "multus-thin", "multus-thick"]);
        let node = Node::with(sample.unwrap());
        node.sync();
        let name = rng.choice(node.names()).unwrap();
        let mut text = node.text(&name);
        let at = rng.usize(..text.len());
        let end = text.len().min(at + rng.usize(..6));
        text.replace_range(at..end, rng.choice(["", "x", "\"", "}", "1"]).unwrap());
        node.write(&name, &text);

        let removal = chain::plan_removal(&node.read());
        for edit in node.plan().edits.iter().chain(&removal.edits) {
            if let Some(text) = &edit.after {
                let fresh = Node::empty();
                fresh.write(&edit.file, text);
                let broken = |problem| matches!(problem, chain::Problem::Broken { .. });
                assert!(
                    !fresh.plan().problems.into_iter().any(broken),
                    "seed {seed}: {text}"
                );
            }
        }
    }
}
