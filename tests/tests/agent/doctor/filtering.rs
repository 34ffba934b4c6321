//! Rules on the pods' path. What doctor says is compared with what packets do.

use super::*;
use crate::firewall::hide;

/// What kube-proxy and Docker keep in `filter`, none of which accepts a pod's new connection.
const USUAL: &str = "*filter
    :KUBE-FORWARD - [0:0]
    :KUBE-FIREWALL - [0:0]
    -A FORWARD -j KUBE-FORWARD
    -A FORWARD -i docker0 ! -o docker0 -j ACCEPT
    -A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
    -A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
    -A KUBE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
    -A INPUT -j KUBE-FIREWALL
    -A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
    COMMIT";

/// The shape of firewalld's table, as a stand-in for it.
const FIREWALLD: &str = r#"table inet firewalld {
    chain filter_FWD_trusted { accept; }
    chain filter_FWD_public { reject with icmpx admin-prohibited; }
    chain filter_FORWARD_ZONES { iifname "eth0" goto filter_FWD_public; goto filter_FWD_public; }
    chain filter_FORWARD {
        type filter hook forward priority filter + 10; policy accept;
        ct state vmap { established : accept, related : accept, invalid : drop }
        ct status dnat accept
        iifname "lo" accept
        jump filter_FORWARD_ZONES
        reject with icmpx admin-prohibited
    }
}"#;

#[test]
fn a_forward_drop_is_named_and_its_remedy_lets_packets_pass() {
    isolated(|| {
        let cluster = Cluster::boot();
        cluster
            .primary(Kind::Flannel)
            .without(Step::Netfilter)
            .finish();
        cluster.iptables(USUAL);
        let pod = start_pod(&cluster, "caller", 8080);
        expect_clean();
        for (damage, named) in [
            (
                "iptables -P FORWARD DROP",
                "iptables-nft filter, chain FORWARD: policy drop",
            ),
            (
                "iptables -t mangle -A FORWARD -m conntrack --ctstate NEW -j DROP",
                "mangle, chain FORWARD: -m conntrack --ctstate NEW -j DROP",
            ),
            (
                "nft add table inet host ; add chain inet host out { type filter hook forward priority 5 ; } ; add rule inet host out ct state new reject",
                "nft inet host, chain out: ct state new reject",
            ),
        ] {
            pod.expect(&cluster.target, TARGET, TARGET_PORT);
            cluster.run(damage);
            pod.expect_nobody(Proto::Tcp, TARGET, TARGET_PORT);
            expect_only("forward-drop", named).remedy();
            cluster.client.expect(&pod, NODE, 8080);
        }
        pod.expect(&cluster.target, TARGET, TARGET_PORT);
    });
}

#[test]
fn a_drop_policy_behind_the_primarys_accepts_is_no_fault() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.iptables(USUAL);
        node.run("iptables -P FORWARD DROP");
        node.web.expect(&node.target, TARGET, TARGET_PORT);
        expect_clean();
    });
}

#[test]
fn network_policy_is_not_judged() {
    isolated(|| {
        let node = Healthy::boot(Kind::CalicoVxlan);
        node.run("ipset create cali40s:allowed hash:net");
        node.iptables(
            "*filter
             :FORWARD DROP [0:0]
             -A cali-FORWARD -j MARK --set-xmark 0x0/0x1e0000
             -A cali-FORWARD -m set --match-set cali40s:allowed src -j MARK --set-xmark 0x10000/0x10000
             -A cali-FORWARD -m mark --mark 0x0/0x10000 -j DROP
             -A FORWARD -m comment --comment cali:last -m mark --mark 0x10000/0x10000 -j ACCEPT
             COMMIT",
        );
        expect_clean();
        assert!(
            doctor()["passed"]
                .as_array()
                .unwrap()
                .contains(&"firewall".into())
        );
    });
}

#[test]
fn input_drops_of_pods_and_of_the_tunnel() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.serve(NODE, 10250);
        node.iptables("*filter\n-A INPUT -p tcp --dport 23 -j DROP\n-A INPUT -s 203.0.113.0/24 -p tcp -j DROP\nCOMMIT");
        expect_clean();
        node.iptables("*filter\n-A INPUT -i cni+ -m comment --comment hardening -j REJECT\nCOMMIT");
        node.web.expect_nobody(Proto::Tcp, NODE, 10250);
        expect_only("input-drop", "--comment hardening -j REJECT").remedy();
        node.web.expect(&node, NODE, 10250);

        node.nft("table inet host { chain in { type filter hook input priority 0; policy drop; ct state established accept; iifname != eth0 accept; tcp dport 22 accept; }; }");
        node.web.expect_nobody(Proto::Tcp, TARGET, TARGET_PORT);
        expect_only(
            "input-drop",
            "flannel.1's packets from other nodes, on port 8472/udp",
        )
        .remedy();
        node.web.expect(&node.target, TARGET, TARGET_PORT);
    });
}

#[test]
fn firewalld_is_told_in_its_own_terms() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.nft(FIREWALLD);
        node.web.expect_nobody(Proto::Tcp, TARGET, TARGET_PORT);
        let finding = expect_only(
            "forward-drop",
            "nft inet firewalld, chain filter_FWD_public: reject",
        );
        assert_eq!(
            finding.text("remedy"),
            "firewall-cmd --permanent --zone=trusted --add-source=10.244.0.0/16\nfirewall-cmd --reload"
        );
        node.nft("insert rule inet firewalld filter_FORWARD_ZONES ip saddr 10.244.0.0/16 goto filter_FWD_trusted");
        node.web.expect(&node.target, TARGET, TARGET_PORT);
        expect_clean();
    });
}

#[test]
fn rules_in_both_backends() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.run("iptables-legacy -S");
        expect_clean();
        node.run("iptables-legacy -A INPUT -p tcp --dport 22 -j ACCEPT");
        expect_only("iptables-split", "iptables-legacy filter has 1 rule");
        node.run("iptables-legacy -P FORWARD DROP");
        assert_eq!(codes(&doctor()), ["forward-drop", "iptables-split"]);
    });
}

#[test]
fn what_cannot_be_read_or_decided_does_not_pass() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.nft("table ip host { set known { type ipv4_addr; }; chain out { type filter hook forward priority 0; policy drop; ip saddr @known accept; }; }");
        assert!(gap(&doctor(), "firewall").contains("ip saddr @known accept"));
        hide("xtables-nft-multi");
        let report = doctor();
        assert!(
            codes(&report).is_empty() && report["healthy"] == false,
            "{report:#}"
        );
        assert!(gap(&report, "hostports").contains("xtables-nft-multi is not installed"));
    });
}

#[test]
fn a_closed_tunnel_port_shows_behind_other_sources_and_with_no_default_route() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.ip("route del default");
        expect_clean();
        node.iptables("*filter\n:INPUT DROP [0:0]\n-A INPUT -s 10.244.0.0/16 -j ACCEPT\n-A INPUT -s 10.9.9.9 -j ACCEPT\nCOMMIT");
        node.web.expect_nobody(Proto::Tcp, TARGET, TARGET_PORT);
        expect_only("input-drop", "8472/udp").remedy();
        node.web.expect(&node.target, TARGET, TARGET_PORT);
    });
}
