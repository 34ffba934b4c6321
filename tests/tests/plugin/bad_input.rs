//! Bad input gets an error that names it and changes nothing; the DEL that follows succeeds.

use berth_tests::*;
use serde_json::{Value, json};

use crate::{PORT, on_node};

/// A pod that holds [`PORT`], and another that is about to ask for it badly.
struct Scene<'a> {
    node: &'a Node,
    web: Pod,
    bad: Pod,
}

impl<'a> Scene<'a> {
    fn new(node: &'a Node) -> Self {
        let web = node.pod("web").ports([tcp(PORT)]).start();
        let bad = node.pod("bad").ports([tcp(PORT)]);
        let bad = bad.key("routes", json!([{"dst": "10.71.0.0/16"}])).wire();
        Self { node, web, bad }
    }

    /// Runs `calls`, and requires that they leave the node as it was.
    fn unchanged_by(&self, calls: impl FnOnce()) {
        let observe = || {
            let routes = self.bad.run("ip -4 route");
            let records = files::tree(files::RECORDS);
            assert_eq!(records.len(), 1);
            (self.node.ruleset(), records, routes)
        };
        let before = observe();
        calls();
        assert_eq!(observe(), before);
        self.node.client.expect(&self.web, NODE, PORT);
    }

    /// Requires that each ADD is refused in words that include its two, and that DEL with the same
    /// input succeeds.
    fn refuses(&self, calls: &[(Call, [String; 2])]) {
        self.unchanged_by(|| {
            for (call, words) in calls {
                let CniError { code, text } = call.refused();
                assert!([2, 6, 7].contains(&code), "code {code}: {text}");
                assert!(
                    words.iter().all(|word| text.contains(word)),
                    "{words:?}: {text}"
                );
            }
        });
        self.unchanged_by(|| {
            for (call, _) in calls {
                let del = call.clone().env("CNI_COMMAND", "DEL");
                del.env("CNI_PATH", isolate::BIN).ok();
            }
        });
    }
}

/// What an error must quote of a value: its last scalar.
fn quoted(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.last().map(quoted).unwrap_or_default(),
        Value::Object(fields) => fields.values().next_back().map(quoted).unwrap_or_default(),
        _ => value.to_string(),
    }
}

#[test]
fn in_a_mapping() {
    on_node(|node| {
        let scene = Scene::new(node);
        let calls = [
            ("hostPort", json!(-1)),
            ("hostPort", json!(0)),
            ("hostPort", json!(70000)),
            ("hostPort", json!("http")),
            ("hostPort", json!(80.5)),
            ("containerPort", json!(0)),
            ("containerPort", json!(65536)),
            ("protocol", json!("icmp")),
            ("protocol", json!(6)),
            ("hostIP", json!("192.0.2.999")),
            ("hostIP", json!("node.example")),
            ("hostIP", json!("192.0.2.0/24")),
        ]
        .map(|(key, value)| {
            let (words, mut spoiled) = ([key.to_owned(), quoted(&value)], tcp(8081));
            spoiled[key] = value;
            (scene.bad.call("ADD").ports([tcp(PORT), spoiled]), words)
        });
        scene.refuses(&calls);
    });
}

#[test]
fn in_the_entry() {
    on_node(|node| {
        let scene = Scene::new(node);
        let calls = [
            ("snat", json!("yes")),
            ("masqAll", json!(1)),
            ("markMasqBit", json!(32)),
            ("backend", json!("ebpf")),
            ("conditionsV4", json!(["-m", "recent"])),
            ("conditionsV4", json!(["-s", "10.0.0.0/33"])),
            ("conditionsV4", json!(["-s"])),
            ("conditionsV4", json!(["tcp", "flags", "syn"])),
            ("conditionsV6", json!(["ip6", "saddr", "10.0.0.1"])),
            ("primary", json!("flanel")),
            ("waitFor", json!("vpn0")),
            ("waitFor", json!(["a-name-that-is-too-long"])),
            ("waitSeconds", json!(-1)),
            ("holdSeconds", json!("3m")),
            ("routes", json!([{"dst": "10.71.0.0/40"}])),
            ("routes", json!([{"dst": "10.71.0.0/16", "gw": "fd00::1"}])),
            ("routes", json!([{"dst": "10.71.0.0/16", "mtu": -5}])),
            ("runtimeConfig", json!({"portMappings": "all"})),
            ("prevResult", json!({"ips": [{"address": "nowhere"}]})),
        ]
        .map(|(key, value)| {
            let named = if key == "runtimeConfig" {
                "portMappings"
            } else {
                key
            };
            let words = [named.to_owned(), quoted(&value)];
            (scene.bad.call("ADD").set(key, value), words)
        });
        scene.refuses(&calls);
    });
}

#[test]
fn in_the_envelope() {
    on_node(|node| {
        let scene = Scene::new(node);
        let add = || scene.bad.call("ADD");
        scene.unchanged_by(|| {
            for (call, code, word) in [
                (add().set("cniVersion", "9.9.9"), 1, "9.9.9"),
                (add().set("cniVersion", "0.2.0"), 1, "0.2.0"),
                (add().without("prevResult"), 7, "prevResult"),
                (add().without("CNI_CONTAINERID"), 4, "CNI_CONTAINERID"),
                (
                    add().env("CNI_CONTAINERID", "../../escape"),
                    4,
                    "CNI_CONTAINERID",
                ),
                (add().without("CNI_IFNAME"), 4, "CNI_IFNAME"),
                (add().env("CNI_IFNAME", "../eth0"), 4, "CNI_IFNAME"),
                (add().without("CNI_NETNS"), 4, "CNI_NETNS"),
                (add().env("CNI_COMMAND", "REPLACE"), 4, "REPLACE"),
            ] {
                let error = call.refused();
                assert!(
                    error.code == code && error.text.contains(word),
                    "{word}: {error:?}"
                );
            }
            let deep = "[".repeat(100_000);
            for stdin in [
                &b""[..],
                b"{\"cniVersion\": ",
                b"[]",
                b"\xff\xfe{\0",
                deep.as_bytes(),
            ] {
                add().run_with(stdin).refused();
            }
        });
    });
}

#[test]
fn a_namespace_that_is_none_leaves_the_node_alone() {
    on_node(|node| {
        let scene = Scene::new(node);
        let routes = node.run("ip -4 route");
        scene.unchanged_by(|| {
            for path in ["/run/netns/gone", "/dev/null", "/run", &node.netns] {
                let call = |verb| scene.bad.call(verb).env("CNI_NETNS", path);
                let error = call("ADD").refused();
                assert!(error.text.contains(path), "{path}: {error:?}");
                call("DEL").env("CNI_PATH", isolate::BIN).ok();
            }
        });
        assert_eq!(node.run("ip -4 route"), routes);
    });
}

#[test]
fn del_releases_the_port_whatever_its_input() {
    on_node(|node| {
        let web = node.pod("web").ports([tcp(PORT)]).wire();
        let del = || web.call("DEL");
        for call in [
            del().set("conditionsV4", ["-m", "recent"]),
            del().ports("all"),
            del().set("prevResult", 5),
            del().set("primary", "flannel").set("waitFor", ["vpn0"]),
            del().set("derivedFrom", 5),
        ] {
            web.add();
            call.ok();
            web.is_forgotten().unwrap();
        }
    });
}

#[test]
fn mangled_input_never_crashes_it_exhaustively() {
    fn mangle(value: &mut Value, random: &mut fastrand::Rng) {
        let mut children: Vec<&mut Value> = match value {
            Value::Array(items) => items.iter_mut().collect(),
            Value::Object(fields) => fields.values_mut().collect(),
            _ => Vec::new(),
        };
        if !children.is_empty() && random.u8(..5) > 0 {
            let chosen = random.usize(..children.len());
            return mangle(children[chosen], random);
        }
        let odd = json!([
            null,
            -1,
            0,
            99,
            1e300,
            "",
            "é\u{0}",
            "::",
            "0.0.0.0/0",
            [],
            {},
            [[]],
            true
        ]);
        *value = random.choice(odd.as_array().unwrap()).unwrap().clone();
    }
    on_node(|node| {
        let spec = node
            .pod("web")
            .ports([tcp(PORT), mapping("udp", NODE, PORT)]);
        let spec = spec.wiring(Wiring::Ptp).key("conditionsV4", ["-s", CLIENT]);
        let web = spec
            .key("routes", json!([{"dst": "10.71.0.0/16", "mtu": 1340}]))
            .wire();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut call = web.call("ADD");
            mangle(&mut call.conf, &mut random);
            println!("{}", call.conf);
            let outcome = call.run();
            if !outcome.success() {
                outcome.refused();
            }
            web.call("DEL").env("CNI_PATH", isolate::BIN).ok();
        }
        web.is_forgotten().unwrap();
    });
}
