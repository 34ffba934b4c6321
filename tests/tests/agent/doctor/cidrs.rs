//! Where the ranges come from, and what overlaps them.

use std::fs;

use super::*;

/// The ranges that doctor finds by itself, as `kind cidr source`.
fn found() -> Vec<String> {
    let report = doctor_with(&[]);
    let ranges = |kind| {
        report["cidrs"][kind]
            .as_array()
            .unwrap()
            .iter()
            .map(move |range| {
                format!(
                    "{kind} {} {}",
                    range["cidr"].as_str().unwrap(),
                    range["source"].as_str().unwrap()
                )
            })
    };
    assert!(!report.to_string().contains("s3cret"));
    ranges("pods").chain(ranges("services")).collect()
}

#[test]
fn each_distribution_has_its_place_and_nothing_is_guessed() {
    isolated(|| {
        let _node = Node::boot();
        let _agent = daemon("/usr/local/bin/k3s agent --token s3cret");
        assert_eq!(found(), [""; 0]);
        assert!(gap(&doctor_with(&[]), "overlaps").contains("--pod-cidr"));

        for folder in [
            "/etc/kubernetes/manifests",
            "/var/lib/rancher/rke2/agent/pod-manifests",
        ] {
            let path = format!("{folder}/kube-controller-manager.yaml");
            files::write(
                &path,
                b"# caf\xe9\r\nspec:\r\n  containers:\r\n  - command:\r\n    - --cluster-cidr\r\n    - 10.1.0.0/16,fd01::/48 # was --cluster-cidr=10.9.0.0/16\r\n    args: [\"--service-cluster-ip-range=10.2.0.0/16\"]\r\n",
            );
            assert_eq!(
                found(),
                ["pods 10.1.0.0/16", "pods fd01::/48", "services 10.2.0.0/16"]
                    .map(|range| format!("{range} {path}"))
            );
            fs::remove_file(path).unwrap();
        }

        files::write(
            "/var/lib/kube-proxy/config.conf",
            "kind: KubeProxyConfiguration\nclusterCIDR: 10.3.0.0/16\n",
        );
        let kubeadm_worker =
            daemon("/usr/local/bin/kube-proxy --config=/var/lib/kube-proxy/config.conf");
        assert_eq!(found(), ["pods 10.3.0.0/16 kube-proxy's config"]);
        drop(kubeadm_worker);

        let rke = [
            daemon("kube-proxy --cluster-cidr=10.42.0.0/16"),
            daemon("kube-apiserver --token=s3cret --service-cluster-ip-range 10.43.0.0/16"),
        ];
        assert_eq!(
            found(),
            [
                "pods 10.42.0.0/16 kube-proxy's arguments",
                "services 10.43.0.0/16 kube-apiserver's arguments"
            ]
        );
        drop(rke);

        let _server = daemon("/usr/local/bin/k3s server");
        files::write(
            "/etc/rancher/k3s/config.yaml",
            "\u{feff}token: s3cret\ncluster-cidr: 10.4.0.0/16\n",
        );
        files::write(
            "/etc/rancher/k3s/config.yaml.d/later.yaml",
            "cluster-cidr:\n- 10.5.0.0/16\n",
        );
        let [pods, services] = &found()[..] else {
            panic!("{:?}", found())
        };
        assert!(
            pods.starts_with("pods 10.5.0.0/16")
                && services.starts_with("services 10.43.0.0/16 the default"),
            "{pods}; {services}"
        );
        assert_eq!(
            doctor()["cidrs"]["pods"],
            serde_json::json!([{"cidr": "10.244.0.0/16", "source": "--pod-cidr"}])
        );

        files::write(
            "/etc/systemd/system/k3s.service",
            "#ExecStart=k3s server --cluster-cidr=10.9.0.0/16\n",
        );
        let last = "/etc/rancher/k3s/config.yaml.d/more.yaml";
        files::write(
            last,
            b"# caf\xe9\ndisable: a\ndisable: b\ncluster-cidr+: fd05::/48\n",
        );
        let ranges = found();
        assert!(
            ranges[0].starts_with("pods 10.5.0.0/16") && ranges[1].starts_with("pods fd05::/48"),
            "{ranges:?}"
        );
        files::write(last, "service-cidr: [10.6.0.0/16\n");
        assert_eq!(
            found(),
            [""; 0],
            "a broken file is no reason to take the defaults"
        );
    });
}

#[test]
fn only_the_live_primary_is_asked() {
    isolated(|| {
        let mut node = Healthy::boot(Kind::CalicoVxlan);
        files::write("/run/flannel/subnet.env", "FLANNEL_NETWORK=10.9.0.0/16\n");
        node.daemon = daemon_with(
            "calico-node",
            &[
                ("CALICO_IPV4POOL_CIDR", "10.244.0.0/16"),
                ("ETCD_KEY", "s3cret"),
            ],
        );
        assert_eq!(
            found(),
            ["pods 10.244.0.0/16 calico-node's CALICO_IPV4POOL_CIDR"]
        );
    });
}

#[test]
fn routes_and_addresses_in_the_clusters_ranges() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.ip(&format!(
            "link add docker0 up type bridge; addr add 172.17.0.1/16 dev docker0; route add 172.20.0.0/16 via {ROUTER}
             link add kube-ipvs0 type bridge; addr add 10.96.0.10/32 dev kube-ipvs0"
        ));
        expect_clean();
        for (damage, evidence) in [
            (
                "addr add 10.244.7.1/24 dev docker0".to_owned(),
                "address 10.244.7.1/24 dev docker0 overlaps the pod range 10.244.0.0/16 (from --pod-cidr)",
            ),
            (
                format!("route add 10.244.1.0/25 via {ROUTER}"),
                "route 10.244.1.0/25 via",
            ),
            (
                "route add blackhole 10.96.3.0/24".to_owned(),
                "the service range",
            ),
        ] {
            node.ip(&damage);
            expect_only("cidr-overlap", evidence).remedy();
        }
        node.ip(&format!("route add 10.0.0.0/8 via {ROUTER}"));
        assert_eq!(
            expect_only("cidr-overlap", "10.0.0.0/8").text("severity"),
            "info"
        );
    });
}
