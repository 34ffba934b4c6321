//! `reset` takes all of one CNI's things and nothing else: the node ends as it was before they came.

use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use berth_agent::firewall::Backend;

use super::*;
use crate::firewall::{hide, map_with_portmap};

/// A stand-in for Liqo's fabric, with VXLAN in place of Geneve.
pub const LIQO: &str = "link add liqo.abcdefghij up type vxlan id 9 dstport 6091
    addr add 10.80.0.2/32 dev liqo.abcdefghij
    route add 10.80.0.1 dev liqo.abcdefghij table 31337
    route add 10.71.0.0/16 via 10.80.0.1 dev liqo.abcdefghij onlink table 31337
    rule add to 10.71.0.0/16 table 31337; rule add to 10.80.0.1 table 31337";

pub fn reset(cni: &str, more: &[&str]) -> Outcome {
    run(&[
        &["reset", "--cni", cni, "--output", "json"],
        &RANGES[..],
        more,
    ]
    .concat())
}

/// Other programs' things, many of them named or shaped like a CNI's.
pub fn add_bystanders(node: &Host) {
    node.ip(&format!(
        "link add docker0 up type bridge; addr add 172.17.0.1/16 dev docker0; link add calibrate type bridge
         route add 172.30.0.0/16 via {ROUTER} proto bird; route add blackhole 172.31.0.0/24 proto bird
         route add 172.29.0.0/24 via {PEER}
         route add default via {ROUTER} table 300; rule add to 172.28.0.0/16 table 300; rule add pref 99 fwmark 7 table 300"
    ));
    let rules = "*filter\n:DOCKER - [0:0]\n:CALIBRATE - [0:0]\n:CNI-ADMIN - [0:0]\n-A FORWARD -o docker0 -j DOCKER\n\
                 -A INPUT -i weave -j ACCEPT\n-A OUTPUT -o lo -j ACCEPT\n-A INPUT -i cali+ -m comment --comment \"not cali:\" -j ACCEPT\nCOMMIT\n\
                 *nat\n:KUBE-SERVICES - [0:0]\n-A PREROUTING -j KUBE-SERVICES\n-A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE\nCOMMIT\n\
                 *mangle\n-A OUTPUT -j ACCEPT\nCOMMIT\n";
    for program in [
        "iptables-nft-restore",
        "ip6tables-nft-restore",
        "iptables-legacy-restore",
    ] {
        let rules = if program.starts_with("ip6") {
            rules.replace("172.17.0.0/16", "fd17::/64")
        } else {
            rules.to_owned()
        };
        node.feed(&format!("{program} --noflush"), &rules);
    }
    node.nft("table inet calico-notes { chain cali-mine { }; }");
    node.run("ipset create KUBE-CLUSTER-IP hash:ip");
    files::write("/var/lib/cni/networks/other/10.9.0.2", "");
}

/// Stages what `cni` leaves, in every backend that it may have used.
pub fn leave(node: &Host, cni: &str) {
    let restore = |rules: &str| {
        for program in [
            "iptables-nft-restore",
            "ip6tables-nft-restore",
            "iptables-legacy-restore",
        ] {
            node.feed(
                &format!("{program} --noflush"),
                &(rules.replace("; ", "\n") + "\n"),
            );
        }
    };
    let config = |sample: &str, name: &str| {
        files::write(
            format!("{}/{name}", files::CONF_DIR),
            files::read(format!("{}/conflists/{sample}/{name}", isolate::FIXTURES)),
        )
    };
    if cni == "calico" || cni == "canal" {
        config(cni, &format!("10-{cni}.conflist"));
        node.ip("link add cali0123456789a up type veth peer name stray; route add 10.244.5.9 dev cali0123456789a");
        node.feed(
            "ipset restore",
            "create cali40all-ipam-pools hash:net\ncreate cali60this-host hash:ip family inet6\n",
        );
        restore(
            "*filter; :cali-INPUT - [0:0]; :cali-fw - [0:0]; -I INPUT -m comment --comment cali:Cz_u -j cali-INPUT; -A cali-INPUT -g cali-fw; \
                 -A FORWARD -m comment --comment cali:S93h -m comment --comment \"Policy accepted.\" -m mark --mark 0x10000/0x10000 -j ACCEPT; COMMIT",
        );
        node.iptables(
            "*filter\n-A cali-fw -m set --match-set cali40all-ipam-pools src -j RETURN\nCOMMIT",
        );
        node.nft("table ip calico { chain c { }; }");
        for path in [
            "/etc/cni/net.d/calico-kubeconfig",
            "/var/lib/calico/nodename",
            "/run/calico/endpoints/a",
            "/var/log/calico/cni/cni.log",
        ] {
            files::write(path, "s3cret");
        }
    }
    match cni {
        "calico" => node.ip(&format!(
            "link add vxlan.calico up type vxlan id 4096 dstport 4789; addr add 10.244.5.1/32 dev vxlan.calico
             route add 10.244.6.0/26 via 10.244.6.1 dev vxlan.calico onlink; route add blackhole 10.244.5.0/26 proto 80
             route add 10.244.7.0/26 via {PEER} proto bird; route add blackhole 10.244.5.64/26 proto bird
             route add 10.244.8.0/26 dev vxlan.calico table 1; route add throw 10.244.5.0/26 table 1; rule add pref 99 not fwmark 0x100000 table 1"
        )),
        "flannel" | "canal" => {
            node.ip(&format!(
                "link add flannel.1 up type vxlan id 1 dstport 8472; addr add 10.244.5.0/32 dev flannel.1
                 route add 10.244.6.0/24 via 10.244.6.0 dev flannel.1 onlink; route add 10.244.7.0/24 via {PEER}"
            ));
            restore("*filter; :FLANNEL-FWD - [0:0]; -A FORWARD -j FLANNEL-FWD; COMMIT; *nat; -A POSTROUTING -o x -m comment --comment \"flanneld masq\" -j RETURN; COMMIT");
            node.nft("table ip flannel-ipv4 { }");
            files::write("/run/flannel/subnet.env", "FLANNEL_NETWORK=10.244.0.0/16\n");
            if cni == "flannel" {
                config(cni, "10-flannel.conflist");
                node.ip("link add cni0 up type bridge; link add veth1234 master cni0 type veth peer name stray");
                files::write("/var/lib/cni/networks/cbr0/10.244.5.2", "");
            }
        }
        "weave" => {
            config(cni, "10-weave.conflist");
            node.ip("link add weave up type bridge; addr add 10.32.0.1/12 dev weave; link add vxlan-6784 type vxlan id 3 dstport 6784
                     link add vethwe-bridge master weave type veth peer name vethwe-datapath");
            node.feed("ipset restore", "create weave-k?Z hash:ip\ncreate weave-list list:set\nadd weave-list weave-k?Z\n");
            restore("*filter; :WEAVE-NPC - [0:0]; -A FORWARD -o weave -m comment --comment \"NOTE: this must go before '-j KUBE-FORWARD'\" -j WEAVE-NPC; \
                     -A FORWARD -o weave -m state --state NEW -j NFLOG --nflog-group 86; -A FORWARD -o weave -j DROP; -A FORWARD -i weave ! -o weave -j ACCEPT; \
                     -A FORWARD -o weave -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT; \
                     -A OUTPUT ! -p esp -m policy --dir out --pol none -m mark --mark 0x20000/0x20000 -j DROP; COMMIT; \
                     *nat; :WEAVE - [0:0]; -A POSTROUTING -j WEAVE; COMMIT; *mangle; :WEAVE-CANARY - [0:0]; COMMIT");
            files::write("/var/lib/weave/weave-netdata.db", "");
        }
        "kindnet" => {
            config(cni, "10-kindnet.conflist");
            node.ip(&format!("route add 10.244.7.0/24 via {PEER}"));
            restore("*nat; :KIND-MASQ-AGENT - [0:0]; -A POSTROUTING -j KIND-MASQ-AGENT; COMMIT");
            node.nft("table inet kindnet-network-policies { }");
        }
        "bridge" => {
            files::write(format!("{}/99-old.conf", files::CONF_DIR), r#"{"cniVersion": "0.4.0", "name": "old", "type": "bridge", "bridge": "old0", "isGateway": true, "ipam": {"subnet": "10.22.0.0/16"}}"#);
            files::write("/var/lib/cni/networks/old/10.22.0.2", "");
            node.ip("link add old0 up type bridge; addr add 10.22.0.1/16 dev old0");
            node.iptables("*nat\n:CNI-0123abcd - [0:0]\n-A POSTROUTING -s 10.22.0.2 -m comment --comment \"name: \\\"old\\\" id: \\\"1\\\"\" -j CNI-0123abcd\nCOMMIT");
            restore("*filter; :CNI-FORWARD - [0:0]; -A CNI-FORWARD -j CNI-ADMIN; -I FORWARD -j CNI-FORWARD; COMMIT");
        }
        "liqo" => {
            node.ip(LIQO);
            node.nft("table ip milan-masquerade-bypass { }");
        }
        _ => unreachable!("{cni} is not staged"),
    }
}

#[track_caller]
pub fn expect_same(node: &Host, before: &[String]) {
    let after = inventory(node);
    let only = |one: &[String], other: &[String]| {
        one.iter()
            .filter(|line| !other.contains(line))
            .cloned()
            .collect::<Vec<_>>()
    };
    assert!(
        after == before,
        "lost {:#?}\nleft {:#?}",
        only(before, &after),
        only(&after, before)
    );
}

fn removes_exactly(cni: &str, live: Kind) {
    let node = Healthy::boot(live);
    add_bystanders(&node);
    let open = node.client.connect(Proto::Tcp, NODE, 8080);
    open.expect(&node.web);
    let before = inventory(&node);
    leave(&node, cni);

    let staged = inventory(&node);
    let listed = reset(cni, &[]);
    assert!(
        !listed.success() && !listed.stdout.contains("s3cret"),
        "{listed}"
    );
    expect_same(&node, &staged);

    let report = reset(cni, &["--yes"]).ok();
    assert_eq!(report["removed"], listed.json()["remaining"]);
    expect_same(&node, &before);
    open.expect(&node.web);
    node.client.expect(&node.web, NODE, 8080);

    let is_file = |line: &&String| line.starts_with('/') && !before.contains(line);
    for file in staged.iter().filter(is_file) {
        let backup = report["backup"].as_str().expect("a backup");
        assert!(
            std::path::Path::new(&format!("{backup}{file}")).is_file(),
            "{file} is lost"
        );
        assert_eq!(
            std::fs::metadata(backup).unwrap().permissions().mode() & 0o077,
            0
        );
    }
    assert_eq!(
        reset(cni, &["--yes"]).ok()["removed"],
        serde_json::json!([])
    );
}

macro_rules! exactly {
    ($($name:ident: $live:ident),*) => {$(
        #[test]
        fn $name() {
            isolated(|| removes_exactly(stringify!($name), Kind::$live));
        }
    )*};
}

exactly!(calico: Flannel, canal: Weave, flannel: CalicoVxlan, weave: Canal, kindnet: CalicoNoEncap, bridge: Flannel, liqo: CalicoVxlan);

#[test]
fn portmap() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        assert!(
            reset("portmap", &["--yes"])
                .stdout
                .contains("pods still use portmap: pod default/web")
        );
        node.web.stop();
        add_bystanders(&node);
        reset("portmap", &["--yes"]).ok();
        let before = inventory(&node);
        for backend in [
            Backend::Nftables,
            Backend::IptablesNft,
            Backend::IptablesLegacy,
        ] {
            let pod = node
                .pod(&format!("{backend:?}"))
                .network("cbr0")
                .ports([tcp(8080)])
                .wire();
            map_with_portmap(&pod, backend);
            pod.unplug();
        }
        reset("portmap", &["--yes"]).ok();
        expect_same(&node, &before);
    });
}

#[test]
fn what_the_live_primary_shares_with_an_old_one_stays() {
    isolated(|| {
        let node = Healthy::boot(Kind::FlannelHostGw);
        let before = inventory(&node);
        for cni in ["canal", "kindnet", "bridge", "calico"] {
            assert_eq!(
                reset(cni, &["--yes"]).ok()["removed"],
                serde_json::json!([]),
                "{cni}"
            );
        }
        expect_same(&node, &before);
    });
}

#[track_caller]
pub fn expect_refusal(node: &Host, cni: &str, cause: &str) {
    let before = inventory(node);
    let outcome = reset(cni, &["--yes"]);
    assert!(
        !outcome.success() && outcome.json()["refusals"].to_string().contains(cause),
        "{outcome}"
    );
    expect_same(node, &before);
}

#[test]
fn it_refuses_while_the_daemon_runs_or_pods_use_it() {
    isolated(|| {
        let Healthy {
            cluster,
            daemon,
            web,
            ..
        } = Healthy::boot(Kind::CalicoVxlan);
        expect_refusal(
            &cluster,
            "calico",
            &format!("calico-node (pid {})", daemon.pid()),
        );
        drop(daemon);
        expect_refusal(&cluster, "calico", "pod default/web");
        std::fs::remove_file(web.cache_file()).unwrap();
        expect_refusal(&cluster, "calico", &web.veth);
        web.stop();
        let _hosts_own = super::daemon("/usr/sbin/bird -f");
        reset("calico", &["--yes"]).ok();
    });
}

#[test]
fn it_refuses_to_cut_the_node_off_or_to_act_on_an_unknown() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        leave(&node, "weave");
        node.ip("route add default via 10.32.0.9 dev weave metric 500");
        expect_refusal(&node, "weave", "the node itself depends on");

        node.serve(NODE, 22);
        node.iptables("*filter\n:INPUT DROP [0:0]\n:cali-failsafe-in - [0:0]\n-A INPUT -j cali-failsafe-in\n-A cali-failsafe-in -p tcp --dport 22 -j ACCEPT\nCOMMIT");
        expect_refusal(&node, "calico", "port 22 would be closed");
        node.run("iptables -A INPUT -p tcp --dport 22 -j ACCEPT");
        reset("calico", &["--yes"]).ok();
        node.client.expect(&node, NODE, 22);

        node.ip("route del default dev weave");
        hide("xtables-legacy-multi");
        assert!(
            reset("weave", &["--yes"])
                .stdout
                .contains("nothing is removed on an unknown")
        );
        assert!(node.link_is_up("weave"));
    });
}

#[test]
fn an_administrators_bridge_and_a_mount_below_a_folder_stay() {
    isolated(|| {
        let node = Healthy::boot(Kind::CalicoVxlan);
        add_bystanders(&node);
        leave(&node, "bridge");
        node.ip("link add lan master old0 type vxlan id 5 dstport 5000");
        assert!(
            reset("bridge", &["--yes"]).ok()["spared"]
                .to_string()
                .contains("old0 has lan as a port")
        );
        assert!(node.link_is_up("old0"));

        files::write("/run/flannel/mounted/covered", "");
        isolate::mount_new("tmpfs", "/run/flannel/mounted", "");
        files::write("/run/flannel/mounted/theirs", "theirs");
        std::os::unix::fs::symlink("/run/flannel/mounted", "/run/flannel/link").unwrap();
        reset("flannel", &["--yes"]).ok();
        assert_eq!(
            files::tree("/run/flannel"),
            [std::path::Path::new("/run/flannel/mounted/theirs")]
        );
    });
}

#[test]
fn what_cannot_be_removed_is_listed_and_a_second_run_finishes() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        leave(&node, "calico");
        let holder = "INPUT -m set --match-set cali40all-ipam-pools src -j ACCEPT";
        node.run(&format!("iptables -A {holder}"));
        let outcome = reset("calico", &["--yes"]);
        assert!(
            !outcome.success() && outcome.json()["remaining"][0]["item"] == "cali40all-ipam-pools",
            "{outcome}"
        );
        node.run(&format!("iptables -D {holder}"));
        reset("calico", &["--yes"]).ok();
    });
}

#[test]
fn killed_at_any_moment_it_can_be_run_again() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        add_bystanders(&node);
        let before = inventory(&node);
        let mut random = fastrand::Rng::with_seed(6);
        for cni in ["calico", "liqo", "weave"] {
            leave(&node, cni);
            let start = Instant::now();
            reset(cni, &["--yes"]).ok();
            let whole = start.elapsed();
            for _ in 0..3 {
                leave(&node, cni);
                let running =
                    agent::spawn(&[&["reset", "--yes", "--cni", cni], &RANGES[..]].concat());
                std::thread::sleep(whole.mul_f64(0.2 + random.f64() * 0.5));
                running.kill();
                // A tool that the killed run started may still be at work.
                eventually(|| {
                    anyhow::ensure!(reset(cni, &["--yes"]).success());
                    Ok(())
                });
                expect_same(&node, &before);
            }
        }
    });
}
