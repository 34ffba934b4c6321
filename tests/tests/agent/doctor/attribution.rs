//! Things that look like an old CNI's and are not, and the reverse.

use serde_json::json;

use super::reset::{expect_refusal, expect_same, reset};
use super::*;

fn write_config(name: &str, config: &Value) {
    files::write(format!("{}/{name}", files::CONF_DIR), config.to_string());
}

fn bridge_config(bridge: &str) -> Value {
    json!({"cniVersion": "0.4.0", "name": bridge, "type": "bridge", "bridge": bridge})
}

#[test]
fn routes_in_the_pod_range_stay_unless_all_speaks_for_the_old_cni() {
    isolated(|| {
        let node = Healthy::boot(Kind::Weave);
        node.ip(&format!(
            "route add blackhole 10.244.9.0/24 proto bird; route add 10.244.8.0/24 via {PEER}"
        ));
        files::write(
            "/etc/kubernetes/manifests/kube-controller-manager.yaml",
            "spec: {containers: [{command: [--cluster-cidr=10.244.0.0/16]}]}",
        );
        let before = inventory(&node);
        let undecided = run(&["reset", "--cni", "calico", "--yes"]);
        assert!(
            !undecided.success() && undecided.stdout.contains("may be calico's"),
            "{undecided}"
        );
        reset("kindnet", &["--yes"]).ok();
        let _bird = daemon("/usr/sbin/bird -f");
        files::write("/var/lib/calico/nodename", "node");
        assert!(
            reset("calico", &["--yes"]).ok()["spared"]
                .to_string()
                .contains("own BIRD runs")
        );
        expect_same(&node, &before);

        node.ip(&format!("route del 10.244.8.0/24; route add 10.244.20.0/24 via {ROUTER}; route add 10.244.0.0/16 via {PEER} metric 9"));
        let before = inventory(&node);
        node.ip(&format!(
            "link add flannel.1 type vxlan id 1 dstport 8472; route add 10.244.7.0/24 via {PEER}"
        ));
        reset("flannel", &["--yes"]).ok();
        expect_same(&node, &before);
    });
}

#[test]
fn other_programs_bridges_are_no_leftovers() {
    isolated(|| {
        let node = Node::boot();
        files::install_sample("flannel", files::CONF_DIR, files::BIN_DIR);
        for (file, bridge) in [
            ("05-kuberouter.conf", "kube-bridge"),
            ("db.conf", "cni-podman1"),
            ("lan.conf", "br0"),
        ] {
            write_config(file, &bridge_config(bridge));
            node.ip(&format!("link add {bridge} up type bridge"));
        }
        node.ip("addr add 172.20.0.1/24 dev br0; link add flannel.1 type vxlan id 1 dstport 8472");
        assert_eq!(codes(&doctor()), ["leftovers"; 2]);
        let removed = reset("bridge", &["--yes"]).ok()["removed"].clone();
        assert_eq!(
            removed,
            json!([{"kind": "config", "item": "/etc/cni/net.d/lan.conf"}])
        );
    });
}

#[test]
fn calico_is_cleared_from_under_canal_and_cilium() {
    isolated(|| {
        let node = Healthy::boot(Kind::Canal);
        let felix = daemon_of(Kind::CalicoVxlan);
        let calico = files::fixture("conflists/calico/10-calico.conflist");
        let leave_routes = || {
            node.ip(&format!("link add vxlan.calico type vxlan id 4096 dstport 4789; route add 10.244.7.0/26 via {PEER} proto bird"))
        };
        leave_routes();
        write_config("10-calico.conflist", &calico);
        expect_only("leftover-config-first", "vxlan.calico").remedy();

        node.web.stop();
        drop(felix);
        std::fs::remove_file(node.primary.conflist()).unwrap();
        files::install_sample("cilium", files::CONF_DIR, files::BIN_DIR);
        leave_routes();
        reset("calico", &["--yes"]).ok();
        assert_eq!(node.route_to("10.244.7.1")["dst"], "default");
    });
}

#[test]
fn neither_one_allowed_machine_nor_a_missing_default_route_hides_a_lockout() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.serve(NODE, 22);
        node.iptables("*filter\n:INPUT DROP [0:0]\n:cali-in - [0:0]\n-A INPUT -j cali-in\n-A cali-in -p tcp --dport 22 -j ACCEPT\n-A INPUT -s 10.9.9.9 -j ACCEPT\nCOMMIT");
        expect_refusal(&node, "calico", "port 22 would be closed");
        node.ip("route del default");
        expect_refusal(&node, "calico", "port 22 would be closed");
    });
}

#[test]
fn a_vpn_in_the_pod_range_is_not_taken_for_flannel() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.ip("link add vpn up type bridge; addr add 172.30.0.2/24 dev vpn; rule add pref 5270 lookup 52");
        expect_clean();
        for route in [
            "10.244.1.128/25 via 172.30.0.1",
            "blackhole 10.244.1.0/25",
            "10.244.0.0/16 dev vpn table 52",
        ] {
            node.ip(&format!("route add {route}"));
            expect_only("cidr-overlap", "overlaps the pod range").remedy();
        }
    });
}

#[test]
fn a_leftover_canal_config_does_not_make_the_live_primary_look_old() {
    isolated(|| {
        let node = Healthy::boot(Kind::CalicoVxlan);
        node.web.stop();
        write_config(
            "10-canal.conflist",
            &files::fixture("conflists/canal/10-canal.conflist"),
        );
        expect_refusal(&node, "calico", "calico-node (pid");
        expect_only("leftovers", "10-canal.conflist").remedy();
    });
}

#[test]
fn a_multus_config_that_still_embeds_the_old_cni() {
    isolated(|| {
        let _node = Healthy::boot(Kind::Flannel);
        let calico = files::fixture("conflists/calico/10-calico.conflist");
        write_config(
            "00-multus.conf",
            &json!({"cniVersion": "0.3.1", "name": "multus", "type": "multus", "delegates": [calico]}),
        );
        expect_only("leftover-config-first", "new pods get calico").remedy();
    });
}

#[test]
fn routes_that_wait_for_a_range_are_no_success() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.ip(&format!("link add vxlan.calico type vxlan id 4096 dstport 4789; route add 192.168.7.0/26 via {PEER} proto bird"));
        let words = ["reset", "--cni", "calico", "--yes"];
        let outcome = run(&words);
        assert!(
            !outcome.success() && outcome.stdout.contains("192.168.7.0/26"),
            "{outcome}"
        );
        run(&[&words[..], &["--pod-cidr", "192.168.0.0/16"]].concat()).text();
        assert_eq!(node.route_to("192.168.7.1")["dst"], "default");
    });
}
