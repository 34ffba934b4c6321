//! The CNI protocol: versions, verbs, and input as runtimes really send it.

use std::fs;
use std::os::unix::process::CommandExt;

use berth_tests::*;
use serde_json::{Value, json};

use crate::{PORT, on_node};

const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

#[test]
fn version_lists_them_all() {
    isolated(|| {
        for version in VERSIONS {
            let info = Call::new("VERSION", json!({"cniVersion": version})).ok();
            assert_eq!(info["supportedVersions"], json!(VERSIONS));
            assert!(info["cniVersion"].is_string());
        }
    });
}

#[test]
fn every_version_passes_its_result_through() {
    on_node(|node| {
        for (port, version) in (PORT..).zip(VERSIONS) {
            let pod = node.pod(version).version(version).ports([tcp(port)]).wire();
            assert_eq!(pod.add(), pod.result, "{version}");
            node.client.expect(&pod, NODE, port);
            if version < "0.4.0" {
                assert_eq!(pod.call("CHECK").refused().code, 1);
            } else {
                assert!(pod.call("CHECK").ok().is_null());
            }
            pod.delete();
            node.client.expect_nobody(Proto::Tcp, NODE, port);
        }
    });
}

#[test]
fn fields_from_the_future_pass_through() {
    on_node(|node| {
        let web = node.pod("web").ports([tcp(PORT)]).version("1.1.0").wire();
        let mut result = web.result.clone();
        result["interfaces"][2]["pciID"] = "0000:00:1f.6".into();
        result["routes"][0]["table"] = 254.into();
        result["vendor"] = json!({"anything": [1, 2.5, null]});
        let call = web.call("ADD").set("unknown", json!({"a": 1}));
        assert_eq!(call.set("prevResult", result.clone()).ok(), result);
    });
}

#[test]
fn status_and_gc_exist_from_1_1_0_and_ignore_the_gate() {
    isolated(|| {
        for verb in ["STATUS", "GC"] {
            let conf = json!({
                "cniVersion": "1.1.0", "name": "net", "type": "berth",
                "primary": "flannel", "waitFor": ["vpn0"], "cni.dev/valid-attachments": [],
            });
            let call = Call::new(verb, conf);
            assert!(call.ok().is_null());
            assert_eq!(call.set("cniVersion", "1.0.0").refused().code, 1);
        }
    });
}

#[test]
fn no_mappings_in_any_spelling_changes_nothing() {
    on_node(|node| {
        let (pod, before) = (node.pod("plain").wire(), node.ruleset());
        let spellings: [fn(Call) -> Call; 5] = [
            |call| call.ports(Value::Null),
            |call| call.ports(json!([])),
            |call| call.set("runtimeConfig", json!({})),
            |call| call.set("runtimeConfig", Value::Null),
            |call| call.without("runtimeConfig"),
        ];
        for spell in spellings {
            assert_eq!(spell(pod.call("ADD")).ok(), pod.result);
            spell(pod.call("CHECK")).ok();
            assert_eq!(node.ruleset(), before);
            spell(pod.call("DEL")).ok();
        }
    });
}

#[test]
fn portmaps_keys_are_accepted_in_any_letter_case() {
    on_node(|node| {
        let web = node.pod("web").wire();
        let ports =
            json!([{"HOSTPORT": PORT, "containerport": 80, "Protocol": "Tcp", "hostIp": NODE_B}]);
        for (key, value) in [
            ("backend", json!("iptables")),
            ("Backend", json!("nftables")),
            ("markMasqBit", json!(31)),
            ("externalSetMarkChain", json!("KUBE-MARK-MASQ")),
            ("conditionsV4", json!([])),
            ("snat", Value::Null),
        ] {
            let call = web.call("ADD").without("runtimeConfig").set(key, value);
            let call = call.set("RuntimeConfig", json!({"PortMappings": ports}));
            call.set("MASQALL", true).ok();
            assert_eq!(node.client.expect(&web, NODE_B, PORT), web.gateway());
            web.delete();
        }
    });
}

/// A captured call, aimed at `pod` in place of the pod that it was captured for.
fn replay(capture: &str, pod: &Pod) -> Call {
    let capture = files::fixture(&format!("captures/containerd-{capture}.json"));
    let mut call = Call::new("", capture["stdin"].clone()).set("type", "berth");
    for (name, value) in capture["env"].as_object().unwrap() {
        call = call.env(name, value.as_str().unwrap());
    }
    if capture["env"]["CNI_NETNS"] != "" {
        call = call.env("CNI_NETNS", &pod.netns);
    }
    if let Some(result) = call.conf.get_mut("prevResult") {
        result["interfaces"] = pod.result["interfaces"].clone();
        result["ips"][0]["address"] = pod.result["ips"][0]["address"].clone();
        result["ips"][0]["gateway"] = pod.gateway().into();
    }
    call
}

#[test]
fn what_containerd_really_sends() {
    on_node(|node| {
        let web = node.pod("web").wire();
        web.serve("0.0.0.0", 8080);
        web.serve("0.0.0.0", 53);
        for capture in ["2.1-del-after-reboot", "2.1-del-after-failed-add"] {
            assert!(replay(capture, &web).ok().is_null());
        }
        let call = replay("2.1-add-no-ports", &web);
        assert_eq!(call.ok(), call.conf["prevResult"]);
        for capture in ["1.6-add", "2.1-add-v0.3.1", "2.1-add"] {
            let call = replay(capture, &web);
            assert_eq!(call.ok(), call.conf["prevResult"], "{capture}");
            let port = call.conf["runtimeConfig"]["portMappings"][0]["HostPort"].as_u64();
            let port = u16::try_from(port.unwrap()).unwrap();
            node.client.expect(&web, NODE, port);
            node.expect_over(&web, Proto::Udp, LOCALHOST, port);
            node.client.expect_nobody(Proto::Udp, NODE, port);
        }
        replay("2.1-del", &web).ok();
        node.client.expect_nobody(Proto::Tcp, NODE, 9003);
    });
}

#[test]
fn it_needs_no_file_but_itself_and_the_pod() {
    on_node(|node| {
        let web = node.pod("web").ports(tcp_and_udp(PORT)).wiring(Wiring::Ptp);
        let web = web.key("routes", json!([{"dst": "10.71.0.0/16"}])).wire();
        let root = "/var/lib/bare";
        for file in ["berth", "pod"] {
            files::write(format!("{root}/{file}"), "");
        }
        for folder in ["run", "proc"] {
            fs::create_dir(format!("{root}/{folder}")).unwrap();
        }
        isolate::bind(cni::PLUGIN, format!("{root}/berth"));
        isolate::bind(&web.netns, format!("{root}/pod"));
        isolate::mount_new("proc", &format!("{root}/proc"), "");
        let run = |verb| {
            let call = web
                .call(verb)
                .program("/berth")
                .env("CNI_NETNS", "/pod")
                .without("PATH");
            let mut command = call.command();
            // SAFETY: the closure makes one system call, which is safe between fork and exec.
            unsafe { command.pre_exec(move || Ok(nix::unistd::chroot(root)?)) };
            Running::start(&mut command, call.conf.to_string())
                .wait()
                .ok();
        };
        run("ADD");
        node.client.expect_both(&web, NODE, PORT);
        run("CHECK");
        run("DEL");
        node.client.expect_nobody(Proto::Tcp, NODE, PORT);
    });
}

#[test]
fn names_that_look_like_paths_or_rules_stay_text() {
    on_node(|node| {
        let web = node.pod("web").ports([tcp(PORT)]).wire();
        let arguments = "K8S_POD_NAME=\"; flush ruleset #\n../../x;K8S_POD_NAMESPACE=\u{1b}[2J;odd";
        let long_id = "a".repeat(300);
        for id in [&web.id, &long_id] {
            let call = |verb| {
                web.call(verb)
                    .env("CNI_ARGS", arguments)
                    .env("CNI_CONTAINERID", id)
            };
            if id == &long_id && !call("ADD").run().success() {
                assert!(call("ADD").refused().text.contains("CNI_CONTAINERID"));
            } else {
                call("ADD").ok();
                node.client.expect(&web, NODE, PORT);
                node.nft(&format!("flush ruleset\n{}", node.ruleset()));
            }
            call("DEL").ok();
            web.is_forgotten().unwrap();
        }
    });
}
