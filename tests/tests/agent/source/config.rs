//! The config file: reloading, and refusing.

use std::fs;
use std::os::unix::fs::symlink;

use berth_tests::agent::CONFIG;
use berth_tests::isolated;

use super::*;

fn named(name: &str) -> String {
    format!("targets:\n  - name: {name}\n    address: {TARGET}\n")
}

#[test]
fn a_bad_config_leaves_the_last_good_one_in_force() {
    isolated(|| {
        let (_cluster, _, agent) = proven_node(Kind::Flannel);
        for (bytes, cause) in [
            (
                named("new").replace(TARGET, "10.244.1.999").into_bytes(),
                "line 3",
            ),
            (b"mode: manage\ntarget: []\n".to_vec(), "line 2"),
            (b"# caf\xe9\n".to_vec(), "UTF-8"),
            (vec![b'#'; 3 << 20], "2 MiB"),
            (Vec::new(), "empty"),
        ] {
            files::write(CONFIG, bytes);
            eventually(|| {
                let evidence = finding(&agent, "config-refused")?;
                ensure!(
                    evidence.contains(CONFIG) && evidence.contains(cause),
                    "{evidence}"
                );
                Ok(())
            });
            proven(&agent, "gateway", TUNNEL, "flannel.1").unwrap();
        }
        fs::remove_file(CONFIG).unwrap();
        eventually(|| {
            finding(&agent, "config-refused")?
                .find("No such file")
                .context("not yet")
        });
        assert!(agent.log().contains("10.244.1.999"));

        files::write(
            CONFIG,
            format!("\u{feff}{}", named("new").replace('\n', "\r\n")),
        );
        eventually(|| proven(&agent, "new", TUNNEL, "flannel.1"));
        assert!(finding(&agent, "config-refused").is_err());
        assert!(path_has(&agent, "gateway", &json!({})).is_err());
    });
}

#[test]
fn a_bad_config_at_the_start_changes_nothing() {
    isolated(|| {
        let cluster = Cluster::boot();
        cluster.primary(Kind::Flannel).finish();
        files::write(CONFIG, "mode: obsrve\n");
        let refused = agent::run(&["run"]);
        let named = [CONFIG, "line 1", "obsrve"].map(|word| refused.stderr.contains(word));
        assert!(!refused.success() && named == [true; 3], "{refused}");
        assert!(entry().is_err() && !fs::exists(files::STATE_DIR).unwrap());
    });
}

#[test]
fn a_config_map_update_is_followed() {
    isolated(|| {
        let cluster = Cluster::boot();
        cluster.primary(Kind::Flannel).finish();
        let publish = |name: &str| {
            files::write(format!("/run/map/..{name}/config.yaml"), named(name));
            symlink(format!("..{name}"), "/run/map/..data_tmp").unwrap();
            fs::rename("/run/map/..data_tmp", "/run/map/..data").unwrap();
        };
        publish("first");
        symlink("..data/config.yaml", "/run/map/config.yaml").unwrap();
        let agent = Agent::start_with(&mut agent::command(&[
            "run",
            "--config",
            "/run/map/config.yaml",
        ]));
        for [old, new] in [["first", "second"], ["second", "third"]] {
            eventually(|| proven(&agent, old, TUNNEL, "flannel.1"));
            publish(new);
            fs::remove_dir_all(format!("/run/map/..{old}")).unwrap();
        }
        eventually(|| proven(&agent, "third", TUNNEL, "flannel.1"));
    });
}

#[test]
fn a_pod_target_without_kubernetes_is_listed_and_explained() {
    isolated(|| {
        let (_cluster, _, agent) = proven_node(Kind::Flannel);
        let pods = json!({"namespace": "vpn", "selector": "app=gateway"});
        agent::configure(&json!({"targets": [{"name": "gateway", "pods": pods}]}));
        eventually(|| broken(&agent, None, "no running pod"));
    });
}
