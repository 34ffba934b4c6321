//! What doctor says of other CNIs.

use super::*;

#[test]
fn leftovers_are_untidy_until_they_get_in_the_way() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        std::fs::create_dir_all("/var/lib/weave").unwrap();
        expect_clean();
        files::write("/var/lib/weave/weave-netdata.db", "");
        assert_eq!(expect_only("leftovers", "1 file").text("severity"), "info");
        node.ip("link add weave up type bridge; addr add 10.32.0.1/12 dev weave");
        assert_eq!(
            expect_only("leftovers", "weave (bridge) 10.32.0.1/12").text("severity"),
            "warning"
        );
        node.ip("addr add 10.244.1.130/25 dev weave");
        expect_only(
            "leftovers-harmful",
            "10.244.1.130/25 dev weave takes traffic from the pod range",
        )
        .remedy();

        node.iptables("*filter\n:cali-FORWARD - [0:0]\n-I FORWARD -j cali-FORWARD\n-A cali-FORWARD -j DROP\nCOMMIT");
        expect_only(
            "leftovers-harmful",
            "chain cali-FORWARD: -j DROP drops traffic from pods",
        )
        .remedy();
        node.web.expect(&node.target, TARGET, TARGET_PORT);
    });
}

#[test]
fn each_owner_gets_one_finding() {
    isolated(|| {
        let node = Healthy::boot(Kind::CalicoVxlan);
        node.ip("link add cni0 type bridge; link add cilium_host type veth peer name cilium_net");
        node.iptables("*nat\n:KIND-MASQ-AGENT - [0:0]\nCOMMIT");
        let owners = || {
            Vec::from_iter(
                doctor()["findings"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|finding| finding["object"].as_str().unwrap().to_owned()),
            )
        };
        assert_eq!(owners(), ["kindnet", "cilium", "bridge"]);
        node.ip("link add flannel.1 type vxlan id 1 dstport 8472");
        assert_eq!(owners(), ["flannel", "kindnet", "cilium"]);
    });
}

#[test]
fn a_leftover_config_that_sorts_first_and_then_two_cnis() {
    isolated(|| {
        let _node = Healthy::boot(Kind::Flannel);
        let podman = r#"{"cniVersion": "0.4.0", "name": "podman", "plugins": [{"type": "bridge", "bridge": "cni-podman0"}]}"#;
        files::write(
            format!("{}/87-podman-bridge.conflist", files::CONF_DIR),
            podman,
        );
        expect_clean();
        let leave_calico = || {
            files::write(
                format!("{}/10-calico.conflist", files::CONF_DIR),
                files::fixture("conflists/calico/10-calico.conflist").to_string(),
            );
            files::write("/var/lib/calico/nodename", "node");
        };
        leave_calico();
        expect_only("leftover-config-first", "new pods get calico").remedy();

        files::install_sample("weave", files::CONF_DIR, files::BIN_DIR);
        let _weaver = daemon_of(Kind::Weave);
        assert_eq!(
            expect_only("two-cnis", "weaver (pid").text("object"),
            "flannel and weave"
        );
    });
}
