//! Other programs' FORWARD chains.

use super::*;

/// Like Felix's: a chain of network policy, and a harmless rule that is kept last.
const IPTABLES: &str = "*filter
:FORWARD POLICY [0:0]
:egress - [0:0]
-A FORWARD -j egress
-A egress -s 10.244.1.10 -p udp -j DROP
-A FORWARD -m mark --mark 0x10000/0x10000 -j ACCEPT
LAST
COMMIT
";
const NATIVE: &str = "table inet site {
    chain egress { ip saddr 10.244.1.10 meta l4proto udp drop; }
    chain forward { type filter hook forward priority 0; policy POLICY; jump egress; LAST }
}
";

pub fn forward_drops_are_passed_after_policy(world: &World) {
    let (node, pod, behind) = (&world.lab.nodes[0], &world.pods[0], &world.milan.behind);
    let [remote, _] = MILAN.addresses();
    let sound = holdings(node);
    let iptables = |policy, last| IPTABLES.replace("POLICY", policy).replace("LAST", last);
    let native = |policy, last| NATIVE.replace("POLICY", policy).replace("LAST", last);
    let reject = "-A FORWARD -j REJECT";
    for (load, cases, clear) in [
        (
            "iptables-nft-restore",
            [iptables("DROP", "#"), iptables("ACCEPT", reject)],
            "*filter\n:FORWARD ACCEPT [0:0]\nCOMMIT\n",
        ),
        (
            "iptables-legacy-restore",
            [iptables("DROP", "#"), iptables("ACCEPT", reject)],
            "*filter\n:FORWARD ACCEPT [0:0]\nCOMMIT\n",
        ),
        (
            "nft -f -",
            [native("drop", ""), native("accept", "reject;")],
            "table inet site\ndelete table inet site\n",
        ),
    ] {
        for rules in cases {
            Berth(node).stop();
            node.feed(load, clear);
            node.feed(load, &rules);
            pod.expect_nobody(Proto::Tcp, &remote, POD_PORT);
            Berth(node).start_in_cluster(&world.lab.config(&[MILAN]));
            eventually(|| pod.reaches(behind, Proto::Tcp, &remote, POD_PORT));
            behind.expect(pod, &pod.addresses[0], POD_PORT);
            pod.expect_nobody(Proto::Udp, &remote, POD_PORT);
        }
        node.feed(load, clear);
    }

    // A running agent follows a reload, and steps behind a policy engine that starts later.
    node.feed("iptables-nft-restore", &iptables("DROP", "#"));
    eventually(|| pod.reaches(behind, Proto::Tcp, &remote, POD_PORT));
    node.iptables("*filter\n:late - [0:0]\n-A late -p tcp -j DROP\n-A FORWARD -j late\nCOMMIT");
    eventually(|| {
        let rules = node.run("iptables-nft -S FORWARD");
        let after: Vec<_> = rules
            .lines()
            .skip_while(|rule| !rule.ends_with("-j late"))
            .collect();
        ensure!(
            after.len() == 3 && rules.matches("berth fabric").count() == 2,
            "{rules}"
        );
        Ok(())
    });
    pod.expect_nobody(Proto::Tcp, &remote, POD_PORT);
    node.run("iptables-nft -P FORWARD ACCEPT");
    node.run("iptables-nft -F late");
    node.run("iptables-nft -F egress");
    expect_holdings(node, &sound, "FORWARD has stopped dropping");
}

pub fn policy_after_a_site_chain_applies(world: &World) {
    let (node, pod, behind) = (&world.lab.nodes[0], &world.pods[0], &world.milan.behind);
    let [remote, _] = MILAN.addresses();
    let sound = holdings(node);
    let load = |rules: &str| {
        let rules = format!("*filter\n:FORWARD ACCEPT [0:0]\n{rules}\nCOMMIT\n");
        node.feed("iptables-nft-restore", &rules);
    };
    let expect_policy = || {
        eventually(|| pod.reaches(behind, Proto::Tcp, &remote, POD_PORT));
        behind.expect_nobody(Proto::Udp, &pod.addresses[0], POD_PORT);
    };
    let chains = ":site - [0:0]
:ingress - [0:0]
-A FORWARD -j site
-A FORWARD -j ingress
-A site -s 10.244.0.0/16 -j RETURN
-A site -j DROP
-A ingress -d 10.244.1.10 -p udp -j DROP";
    load(chains);
    expect_policy();

    load(&format!("{chains}\n-A INPUT -i none0 -j site"));
    expect_finding(node, "fabric-firewall", "chain FORWARD: -j site");
    assert!(!node.run("iptables-nft -S").contains("berth fabric"));
    node.run("iptables-nft -I site -i cniberth+ -j RETURN");
    node.run("iptables-nft -I site -o cniberth+ -j RETURN");
    expect_no_finding(node, "fabric-firewall");
    expect_policy();

    load("-A FORWARD -m conntrack --ctstate NEW -j REJECT");
    expect_finding(node, "fabric-firewall", "--ctstate NEW -j REJECT");
    load("#");

    node.nft(
        "table inet site {
            chain site { ip saddr 10.244.0.0/16 return; drop; }
            chain forward {
                type filter hook forward priority 0
                jump site
                ip daddr 10.244.1.10 meta l4proto udp drop
            }
        }",
    );
    expect_policy();
    expect_no_finding(node, "fabric-firewall");
    node.nft("delete table inet site");
    expect_holdings(node, &sound, "FORWARD has stopped dropping");
}

fn expect_no_finding(node: &Machine, code: &str) {
    eventually(|| {
        let findings = Berth(node).status()?["findings"].to_string();
        ensure!(!findings.contains(code), "{findings}");
        Ok(())
    });
}

/// A stand-in for its table.
pub fn firewalld_is_left_alone(world: &World) {
    let node = &world.lab.nodes[0];
    node.nft(
        "table inet firewalld {
            chain filter_FORWARD_ZONES { ip saddr 10.244.0.0/16 accept; }
            chain filter_FORWARD {
                type filter hook forward priority 10
                ct state established,related accept
                jump filter_FORWARD_ZONES
                reject with icmpx admin-prohibited
            }
        }",
    );
    let (table, link) = (node.run("nft list table inet firewalld"), tunnel(node));
    expect_finding(
        node,
        "fabric-firewalld",
        &format!("firewall-cmd --permanent --zone=trusted --add-interface={link}"),
    );
    assert_eq!(node.run("nft list table inet firewalld"), table);
    node.nft(&format!(
        "add rule inet firewalld filter_FORWARD_ZONES iifname {link} accept"
    ));
    expect_no_finding(node, "firewalld");
    expect_both_ways(&world.pods[0], &world.milan);
    node.nft("delete table inet firewalld");
}
