//! The model of other programs' rules, against the real tools and the real portmap.

use std::fs;

use berth_agent::firewall::{self, Backend, Hook, Packet, Ruleset, Tracer, portmap};
use berth_tests::*;

/// Has the real portmap map the pod's ports in `backend`.
pub fn map_with_portmap(pod: &Pod, backend: Backend) {
    let flavour = if backend == Backend::IptablesLegacy {
        "legacy"
    } else {
        "nft"
    };
    let folder = format!("/run/rig/{flavour}");
    if fs::create_dir(&folder).is_ok() {
        for name in ["iptables", "ip6tables"] {
            std::os::unix::fs::symlink(
                format!("/usr/sbin/xtables-{flavour}-multi"),
                format!("{folder}/{name}"),
            )
            .unwrap();
        }
    }
    let name = if backend == Backend::Nftables {
        "nftables"
    } else {
        "iptables"
    };
    let call = pod.call("ADD").reference("portmap").set("backend", name);
    call.env("PATH", &format!("{folder}:{}", isolate::PATH))
        .ok();
}

/// Makes a program look as if it were not installed.
pub fn hide(program: &str) {
    isolate::bind("/dev/null", format!("/usr/sbin/{program}"));
}

fn removes_only_the_chosen_containers(backend: Backend) {
    let node = Node::boot();
    let start = |name: &str, ports: Vec<_>| {
        let pod = node.pod(name).families(Families::Dual).ports(ports).wire();
        map_with_portmap(&pod, backend);
        pod
    };
    let web = start(
        "web",
        vec![tcp(8080), udp(53), mapping("tcp", NODE_B, 8443)],
    );
    let kept = start("kept", vec![tcp(9090)]);
    let open = node.client.connect(Proto::Tcp, NODE, 8080);
    open.expect(&web);

    let survey = portmap::survey();
    assert!(survey.unknown.is_empty(), "{survey:?}");
    let of_web: Vec<_> = survey
        .containers
        .iter()
        .filter(|found| found.id == web.id)
        .collect();
    let [v4, v6] = of_web[..] else {
        panic!("{survey:?}")
    };
    assert_eq!(v4.table.backend, backend);
    assert_eq!(
        v4.network.as_deref(),
        (backend != Backend::Nftables).then_some("net")
    );
    assert!(
        v4.targets
            .iter()
            .map(ToString::to_string)
            .eq([web.address()])
    );
    let mut ports: Vec<_> = v4
        .ports
        .iter()
        .map(|port| {
            (
                port.host_port,
                port.protocol.as_str(),
                port.host_ip,
                port.target.port(),
            )
        })
        .collect();
    ports.sort();
    assert_eq!(
        ports,
        [
            (53, "udp", None, 80),
            (8080, "tcp", None, 80),
            (8443, "tcp", NODE_B.parse().ok(), 80)
        ]
    );
    assert!(
        v6.ports.len() == 2 && v6.targets.iter().all(|target| target.is_ipv6()),
        "{v6:?}"
    );

    portmap::remove(of_web.clone()).unwrap();
    open.expect(&web);
    for address in [NODE, NODE6] {
        node.client.expect_nobody(Proto::Tcp, address, 8080);
        node.client.expect(&kept, address, 9090);
    }
    assert!(!format!("{:?}", Ruleset::read(|_| true)).contains(&web.id));

    // Half of this has gone already, so none of it is done.
    assert!(portmap::remove(&survey.containers).is_err());
    node.client.expect(&kept, NODE, 9090);

    for number in 0..9 {
        start(&format!("more{number}"), vec![tcp(7000 + number)]);
    }
    let survey = portmap::survey();
    assert!(
        survey.containers.len() == 20
            && survey.containers.iter().all(|found| found.ports.len() == 1)
    );

    let tables = Ruleset::read(|_| true).tables;
    let edits = tables.iter().flat_map(|table| {
        portmap::removal(table)
            .into_iter()
            .map(|edit| (table.id.clone(), edit))
    });
    firewall::apply(&edits.collect::<Vec<_>>()).unwrap();
    let left = format!("{:?}", Ruleset::read(|_| true));
    assert!(
        !left.contains("CNI-") && !left.contains("cni_hostport"),
        "{left}"
    );
}

#[test]
fn portmap_on_nftables() {
    isolated(|| removes_only_the_chosen_containers(Backend::Nftables));
}

#[test]
fn portmap_on_iptables_nft() {
    isolated(|| removes_only_the_chosen_containers(Backend::IptablesNft));
}

#[test]
fn portmap_on_iptables_legacy() {
    isolated(|| removes_only_the_chosen_containers(Backend::IptablesLegacy));
}

#[test]
fn looking_makes_no_table() {
    isolated(|| {
        let node = Node::boot();
        let tables = || {
            ["ip", "ip6"]
                .map(|family| files::read(format!("/proc/self/net/{family}_tables_names")))
                .concat()
                + &node.ruleset()
        };
        let before = tables();
        assert!(portmap::survey().containers.is_empty());
        assert!(Ruleset::read(|_| true).unknown.is_empty());
        assert_eq!(tables(), before);
    });
}

#[test]
fn a_survey_needs_no_tool_until_portmap_has_rules_and_then_they_are_unknown() {
    isolated(|| {
        let node = Node::boot();
        node.iptables("*nat\n:KUBE-SERVICES - [0:0]\n:CNI-HOSTPORT-DNAT - [0:0]\n-A KUBE-SERVICES -j RETURN\nCOMMIT");
        hide("xtables-nft-multi");
        assert!(portmap::survey().unknown.is_empty());
        node.nft("add rule ip nat CNI-HOSTPORT-DNAT counter");
        map_with_portmap(
            &node.pod("web").ports([tcp(8080)]).wire(),
            Backend::Nftables,
        );
        let survey = portmap::survey();
        assert_eq!(survey.containers.len(), 1);
        assert_eq!(
            survey.unknown[0].to_string(),
            "iptables-nft nat: xtables-nft-multi is not installed"
        );
    });
}

#[test]
fn a_table_that_iptables_and_nft_share_is_read_whole() {
    isolated(|| {
        let node = Node::boot();
        node.iptables("*filter\n-A FORWARD -i old -m comment --comment theirs -j DROP\nCOMMIT");
        node.nft("table ip filter { chain inner { iifname new drop; }; chain forward { type filter hook forward priority 0; jump inner; }; }");
        node.nft("table ip mangle { chain FORWARD { type filter hook forward priority -150; ct state new fib daddr type local drop; }; }");
        let ruleset = Ruleset::read(|table| table.name != "rig");
        let mut texts: Vec<_> = ruleset
            .tables
            .iter()
            .flat_map(|table| table.rules())
            .map(|(_, rule)| &rule.text)
            .collect();
        texts.sort();
        assert_eq!(
            texts,
            [
                "-i old -m comment --comment theirs -j DROP",
                "ct state new fib daddr type local drop",
                "iifname \"new\" drop",
                "jump inner"
            ],
            "{ruleset:?}"
        );
    });
}

/// A random rule of chain `depth`, as iptables and as nft spell it.
fn random_rule(random: &mut fastrand::Rng, depth: usize) -> [String; 2] {
    let tests = [
        ["-s 192.0.2.0/24", "ip saddr 192.0.2.0/24"],
        ["! -s 192.0.2.64/26", "ip saddr != 192.0.2.64-192.0.2.127"],
        ["-d 192.0.2.2", "ip daddr { 192.0.2.2, 10.0.0.0/8 }"],
        ["-i to-+", "iifname \"to-*\""],
        ["! -i lo", "iif != lo"],
        [
            "-p tcp -m multiport --dports 22,70:90",
            "tcp dport { 22, 70-90 }",
        ],
        ["-p udp ! --dport 53", "udp dport != 53"],
        ["-m conntrack --ctstate NEW,DNAT", "ct state new"],
        [
            "-m state --state ESTABLISHED",
            "ct state established,related",
        ],
        ["-m mark --mark 1/1", "meta mark & 1 == 1"],
        ["-m mark ! --mark 2", "meta mark != 2"],
        ["", ""],
    ];
    let next = depth + 1;
    let actions = [
        ["-j ACCEPT".into(), "accept".into()],
        ["-j REJECT".into(), "reject".into()],
        ["-j REJECT".into(), "reject".into()],
        ["-j RETURN".into(), "return".into()],
        [
            "-j MARK --or-mark 1".into(),
            "meta mark set meta mark | 1".into(),
        ],
        ["-j MARK --set-mark 2".into(), "meta mark set 2".into()],
        [format!("-j c{next}"), format!("jump c{next}")],
        [format!("-g c{next}"), format!("goto c{next}")],
    ];
    let (test, action) = (
        random.choice(tests).unwrap(),
        random.choice(actions).unwrap(),
    );
    [0, 1].map(|syntax| format!("{} {}", test[syntax], action[syntax]))
}

#[test]
fn a_trace_through_random_rules_ends_as_the_real_packet_does() {
    isolated(|| {
        let node = Node::boot();
        node.serve("0.0.0.0", 80);
        // Only a connection's first packet is traced, and the kernel would space its refusals out.
        let rest = [
            "-m conntrack --ctstate ESTABLISHED -j ACCEPT",
            "ct state established accept",
        ];
        node.sysctl("ipv4/icmp_ratemask", "0");
        let (mut random, mut dropped) = (fastrand::Rng::with_seed(6), 0);
        for round in 0..60 {
            let mut iptables = format!(
                "*filter\n:c0 -\n:c1 -\n:c2 -\n:c3 -\n-A INPUT {}\n-A INPUT -j c0\n",
                rest[0]
            );
            let mut nft = format!(
                "table inet t {{ chain c0 {{}}; chain c1 {{}}; chain c2 {{}}; chain c3 {{}}; \
                 chain in {{ type filter hook input priority 0; {}; jump c0; }}; }}\n",
                rest[1]
            );
            for depth in [0, 0, 0, 0, 1, 1, 1, 2, 2] {
                let [one, other] = random_rule(&mut random, depth);
                iptables += &format!("-A c{depth} {one}\n");
                nft += &format!("add rule inet t c{depth} {other}\n");
            }
            node.flush_ruleset();
            if round % 2 == 0 {
                node.iptables(&(iptables + "COMMIT"));
            } else {
                node.nft(&nft);
            }
            let ruleset = Ruleset::read(|_| true);
            for (proto, address) in [(Proto::Tcp, NODE), (Proto::Tcp, NODE_B), (Proto::Udp, NODE)] {
                let packet = Packet {
                    source: CLIENT.parse().ok(),
                    in_link: Some("to-client".into()),
                    protocol: proto.name().into(),
                    ..Packet::tcp(address.parse().unwrap(), 80)
                };
                let traced = Tracer::new(&ruleset.tables).certain_drop(Hook::Input, &packet);
                let real = node.client.ask(proto, address, 80);
                assert_eq!(
                    traced.is_some(),
                    real.is_err(),
                    "{packet:?}\n{}",
                    node.ruleset()
                );
                dropped += usize::from(traced.is_some());
            }
        }
        assert!(
            (20..160).contains(&dropped),
            "{dropped} of 180 were dropped, which tests little"
        );
    });
}

#[test]
fn a_chain_that_goes_during_a_survey_is_no_unknown() {
    isolated(|| {
        let node = Node::boot();
        let pod = node.pod("web").ports([tcp(8080)]).wire();
        map_with_portmap(&pod, Backend::IptablesNft);
        // As portmap's DEL would, between the listing of its shared chain and of the pod's own.
        let (tool, real) = ("/usr/sbin/xtables-nft-multi", "/run/rig/xtables-nft-multi");
        fs::copy(tool, real).unwrap();
        let nat = format!("{real} iptables -t nat");
        let delete = format!("{nat} -F CNI-HOSTPORT-DNAT; {nat} -F $7; {nat} -X $7");
        fs::write(
            tool,
            format!("#!/bin/sh\ncase $7 in CNI-DN-*) {delete};; esac\nexec {real} \"$@\"\n"),
        )
        .unwrap();

        let survey = portmap::survey();
        assert!(
            !node.ruleset().contains("CNI-DN-") && survey.unknown.is_empty(),
            "{survey:?}"
        );
    });
}
