//! The primary and its config.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use super::*;

#[test]
fn a_primary_is_named_with_the_step_that_it_is_stuck_at() {
    isolated(|| {
        let cluster = Cluster::boot();
        let mut flannel = cluster.primary(Kind::Flannel);
        expect_only("no-primary", "no config");
        for (step, awaited) in [
            (Step::Files, "subnet.env"),
            (Step::Link, "flannel.1 to come up"),
            (Step::Netfilter, "subnet.env"),
        ] {
            flannel.until(step);
            expect_only("primary-not-ready", awaited);
        }
        flannel.finish();
        expect_clean();
    });
}

#[test]
fn a_source_that_differs_from_the_published_one() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        agent::configure(&json!({"targets": [{"name": "gateway", "address": TARGET}]}));
        let agent = Agent::start();
        agent::run(&["wait", "--target", "gateway"]).text();
        agent.stop();
        expect_clean();
        node.ip("route del 10.244.1.0/24");
        expect_only(
            "source-changed",
            &format!(
                "10.244.0.0 is published as the source for {TARGET}, but the kernel would now use {NODE}"
            ),
        );
    });
}

#[test]
fn a_bridge_that_keeps_an_earlier_lease() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.ip("addr add 10.244.9.1/24 dev cni0");
        expect_only("bridge-address-stale", "10.244.9.1/24").remedy();
    });
}

#[test]
fn a_broken_config_matters_when_it_sorts_first() {
    isolated(|| {
        let _node = Healthy::boot(Kind::Flannel);
        for (name, text, severity, cause) in [
            (
                "05-it's $(here).conflist",
                "{\"token\": \"s3cret\"",
                "error",
                "not valid JSON",
            ),
            ("05-empty.conf", "", "error", "empty"),
            ("99-late.conflist", "\u{feff}{}", "info", "byte order mark"),
        ] {
            files::write(format!("{}/{name}", files::CONF_DIR), text);
            let finding = expect_only("config-broken", cause);
            assert_eq!(finding.text("severity"), severity);
            assert!(!finding.0.to_string().contains("s3cret"));
            finding.remedy();
        }
    });
}

#[test]
fn a_copy_that_its_source_has_left_behind() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        agent::run(&["install"]).text();
        expect_clean();
        files::write(
            node.primary.conflist(),
            files::read(node.primary.conflist()).replace("hairpinMode", "promiscMode"),
        );
        expect_only("config-stale", "10-flannel.conflist").remedy();
    });
}

#[test]
fn a_missing_plugin_even_one_that_is_only_delegated_to() {
    isolated(|| {
        let _node = Healthy::boot(Kind::Flannel);
        for name in ["portmap", "host-local"] {
            let set_mode = |mode| {
                fs::set_permissions(
                    format!("{}/{name}", files::BIN_DIR),
                    fs::Permissions::from_mode(mode),
                )
                .unwrap()
            };
            set_mode(0o644);
            assert_eq!(
                expect_only("plugin-missing", files::BIN_DIR).text("object"),
                format!("plugin {name}")
            );
            set_mode(0o755);
        }
        expect_clean();
    });
}

#[test]
fn a_version_too_new_for_containerd() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        let mut conf: Value = serde_json::from_str(&files::read(node.primary.conflist())).unwrap();
        conf["cniVersion"] = "1.1.0".into();
        files::write(node.primary.conflist(), conf.to_string());
        // A stand-in that prints what containerd does.
        let install = |version: &str| {
            files::write(
                "/usr/sbin/containerd",
                format!("#!/bin/sh\necho containerd github.com/containerd/containerd {version}\n"),
            );
            fs::set_permissions("/usr/sbin/containerd", fs::Permissions::from_mode(0o755)).unwrap();
        };
        install("1.6.20~ds1 1.6.20~ds1-1+b1");
        expect_only("cni-version-too-new", "needs containerd 2.0; with 1.6");
        install("v2.1.9 7a1b2c3");
        expect_clean();
        let _crio = daemon("/usr/bin/crio");
        assert!(gap(&doctor(), "cni-version").contains("crio"));
    });
}

#[test]
fn a_flannel_tunnel_that_a_network_restart_took() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.ip("link del flannel.1");
        expect_only("primary-not-ready", "its tunnel is gone");
    });
}

#[test]
fn a_broken_containerd_config_is_not_quoted() {
    isolated(|| {
        files::write(
            "/etc/containerd/config.toml",
            "version = 2\npassword = \"s3cret\\q\"\n",
        );
        let said = run(&["doctor"]).to_string();
        assert!(
            said.contains("config.toml") && said.contains("line 2") && !said.contains("s3cret"),
            "{said}"
        );
    });
}

#[test]
fn a_broken_containerd_config_is_a_finding_and_stops_a_reset() {
    isolated(|| {
        let _node = Healthy::boot(Kind::Flannel);
        files::write(
            "/etc/containerd/config.toml",
            "version = 2\npassword = s3cret\n",
        );
        expect_only("runtime-config-broken", "line 2");
        let report = doctor();
        assert!(gap(&report, "configs").contains("--cni-conf-dir"));
        assert!(!report.to_string().contains("s3cret"));
        let reset = run(&["reset", "--cni", "flannel", "--yes"]);
        assert!(
            !reset.success() && reset.stdout.contains("config.toml"),
            "{reset}"
        );

        let folders = [
            "--cni-conf-dir",
            files::CONF_DIR,
            "--cni-bin-dir",
            files::BIN_DIR,
        ];
        assert_eq!(doctor_with(&[RANGES, folders].concat())["healthy"], true);
    });
}

#[test]
fn flannels_lease_is_read_where_its_entry_says() {
    isolated(|| {
        let _node = Healthy::boot(Kind::Flannel);
        let (file, moved) = ("/etc/cni/net.d/10-flannel.conflist", "/run/snap.env");
        let mut config: Value = serde_json::from_str(&files::read(file)).unwrap();
        config["plugins"][0]["subnetFile"] = moved.into();
        files::write(file, config.to_string());
        fs::rename("/run/flannel/subnet.env", moved).unwrap();
        expect_clean();
        assert_eq!(
            doctor_with(&[])["cidrs"]["pods"],
            json!([{"cidr": primary::POD_CIDR, "source": moved}])
        );
    });
}
