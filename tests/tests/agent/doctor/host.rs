//! The kernel's settings, the host's other programs, and Liqo beside Calico.

use super::*;

#[test]
fn forwarding_that_is_off() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        for key in ["ipv4/ip_forward", "ipv4/conf/flannel.1/forwarding"] {
            node.sysctl(key, "0");
            node.web.expect_nobody(Proto::Tcp, TARGET, TARGET_PORT);
            let finding = expect_only("forwarding-off", "is 0");
            assert_eq!(finding.text("object"), format!("net/{key}"));
            finding.remedy();
        }
        node.bridge_netfilter(false);
        expect_clean();
        node.iptables("*nat\n:KUBE-SERVICES - [0:0]\nCOMMIT");
        expect_only("bridge-netfilter-off", "Service");
        node.bridge_netfilter(true);
        expect_clean();
    });
}

#[test]
fn strict_rp_filter_only_where_it_drops() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.sysctl("ipv4/conf/all/rp_filter", "1");
        expect_clean();
        node.client.ip("link add second master lan up type veth peer name eth1 netns node; addr add 192.0.2.77/32 dev lo");
        node.ip("link set eth1 up; addr add 192.0.2.2/24 dev eth1 metric 200");
        node.client.ip(&format!(
            "neigh replace {NODE_B} dev lan lladdr {}",
            node.show("link show eth1")[0]["address"].as_str().unwrap()
        ));
        node.client.expect_nobody(Proto::Tcp, NODE_B, 8080);
        expect_only("rp-filter-strict", "192.0.2.0/24 dev eth0").remedy();
        node.client.expect(&node.web, NODE_B, 8080);
    });
}

#[test]
fn an_mtu_that_does_not_fit() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.ip("link set eth0 mtu 1460");
        expect_only("mtu-too-large", "eth0 carries only 1460");
        node.ip("link set flannel.1 mtu 1410");
        assert_eq!(
            expect_only("mtu-too-large", "pod default/web has 1450").text("severity"),
            "info"
        );
        node.ip(&format!("link set {} mtu 1410", node.web.veth));
        expect_clean();
    });
}

#[test]
fn a_nearly_full_conntrack_table() {
    isolated(|| {
        let _node = Healthy::boot(Kind::Flannel);
        pretend("/proc/sys/net/netfilter/nf_conntrack_max", "1000");
        pretend("/proc/sys/net/netfilter/nf_conntrack_count", "899");
        expect_clean();
        pretend("/proc/sys/net/netfilter/nf_conntrack_count", "900");
        expect_only("conntrack-full", "900 of 1000");
    });
}

#[test]
fn a_module_that_is_absent_or_turned_off() {
    isolated(|| {
        let node = Healthy::boot(Kind::CalicoVxlan);
        let folder = format!("/lib/modules/{}", node.run("uname -r").trim());
        if std::path::Path::new("/proc/modules").exists() {
            pretend("/proc/modules", "");
        }
        files::write(
            format!("{folder}/modules.builtin"),
            "kernel/veth.ko\nkernel/nf_conntrack.ko\nkernel/nf_nat.ko\nkernel/nf_tables.ko\n",
        );
        files::write(format!("{folder}/modules.dep"), "");
        expect_only("module-missing", &folder);
        files::write(
            format!("{folder}/modules.dep"),
            "kernel/net/netfilter/ipset/ip_set.ko.xz: kernel/nfnetlink.ko.xz\n",
        );
        expect_clean();
        files::write(
            "/etc/modprobe.d/hardening.conf",
            "install ip_set /bin/true\r\n",
        );
        expect_only("module-missing", "hardening.conf turns it off");
        std::fs::remove_file(format!("{folder}/modules.dep")).unwrap();
        assert!(gap(&doctor(), "modules").contains("modules.dep"));
    });
}

#[test]
fn calico_taking_a_tunnel_for_the_node() {
    isolated(|| {
        let mut node = Healthy::boot(Kind::CalicoVxlan);
        node.ip(
            "link add cni-vpn up type vxlan id 7 dstport 7000; addr add 10.80.0.6/32 dev cni-vpn",
        );
        expect_clean();
        node.ip("link add vpn up type vxlan id 8 dstport 7000; addr add 10.80.0.5/32 dev vpn");
        expect_only(
            "calico-node-address",
            "will, at its next start, take this tunnel's 10.80.0.5",
        );
        files::write(
            "/etc/calico/confd/config/bird.cfg",
            "router id 10.80.0.5;\npassword \"s3cret\";\n",
        );
        assert_eq!(
            expect_only("calico-node-address", "has taken").text("severity"),
            "error"
        );
        node.daemon = daemon_with(
            "calico-node",
            &[("IP_AUTODETECTION_METHOD", "kubernetes-internal-ip")],
        );
        expect_clean();
    });
}

#[test]
fn network_managers_that_are_not_told_to_keep_off() {
    isolated(|| {
        let node = Healthy::boot(Kind::CalicoNoEncap);
        let run_remedy = |finding: Finding| {
            let script = finding
                .text("remedy")
                .split(" && systemctl")
                .next()
                .unwrap();
            node.try_run(&["sh", "-ec", script], "").text();
            expect_clean();
        };
        let _manager = daemon("/usr/sbin/NetworkManager --no-daemon");
        files::write(
            "/etc/NetworkManager/conf.d/00-other.conf",
            "[keyfile]\r\nunmanaged-devices=interface-name:docker*\r\n",
        );
        run_remedy(expect_only("network-manager", "cali*"));

        let _networkd = daemon("/lib/systemd/systemd-networkd");
        expect_clean();
        files::write(
            format!(
                "/run/systemd/netif/links/{}",
                node.show("link show eth0")[0]["ifindex"]
            ),
            "ADMIN_STATE=configured\n",
        );
        run_remedy(expect_only("network-manager", "10.244.1.0/26 via"));
    });
}

#[test]
fn liqo_beside_calico() {
    isolated(|| {
        let mut node = Healthy::boot(Kind::CalicoVxlan);
        node.daemon = daemon_with("calico-node", &[("IP", NODE)]);
        let _fabric = daemon("/usr/bin/liqo-component --nodename=node");
        node.ip(reset::LIQO);
        expect_clean();

        node.iptables("*filter\n-A FORWARD -o liqo.+ -j REJECT\nCOMMIT");
        expect_only("forward-drop", "Liqo's 10.71.0.0/16 over liqo.abcdefghij").remedy();

        node.feed(
            "ipset restore",
            "create cali40all-ipam-pools hash:net\nadd cali40all-ipam-pools 10.244.0.0/16\n",
        );
        node.iptables("*nat\n:cali-nat-outgoing - [0:0]\n-A cali-nat-outgoing -m set ! --match-set cali40all-ipam-pools dst -j MASQUERADE\nCOMMIT");
        assert!(
            expect_only("liqo-masqueraded", "10.71.0.0/16")
                .text("remedy")
                .contains("disabled: true")
        );
        node.run("ipset add cali40all-ipam-pools 10.71.0.0/16");

        let _bird = daemon("bird -R -c /etc/calico/confd/config/bird.cfg");
        expect_clean();
        node.ip("addr add 240.0.2.1/8 dev liqo.abcdefghij");
        expect_only("liqo-link-in-bird", "240.0.2.1/8");
    });
}
