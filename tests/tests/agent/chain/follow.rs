//! Joining a primary's chain, and following it.

use std::os::unix::fs::MetadataExt;

use berth_tests::isolate::bind;
use serde_json::json;

use super::*;

fn generation(number: u32) -> String {
    let mut list = files::fixture("conflists/flannel/10-flannel.conflist");
    list["plugins"][0]["generation"] = number.into();
    format!("{list:#}")
}

fn follows(number: u32) -> Result<()> {
    let seen = &chains("flannel berth")?["plugins"][0]["generation"];
    ensure!(*seen == number, "the chain is of generation {seen}");
    Ok(())
}

#[test]
fn every_sample_is_joined_once_and_given_back() {
    isolated(|| {
        Node::boot();
        for (name, chain) in [
            ("bridge", "bridge berth"),
            ("calico", "calico berth"),
            ("canal", "calico berth bandwidth"),
            ("cilium", "cilium-cni berth"),
            ("flannel", "flannel berth"),
            ("k3s-flannel", "flannel berth bandwidth"),
            ("kindnet", "ptp berth"),
            ("multus-thick", "flannel berth"),
            ("multus-thin", "flannel berth"),
            ("weave", "weave-net berth"),
        ] {
            let source = json_in(sample(name)).unwrap();
            let before = cni_files();
            agent::run(&["install"]).text();
            let once = cni_files();
            agent::run(&["install"]).text();
            assert_eq!(cni_files(), once, "{name}");
            let joined = chains(chain).unwrap();
            for key in ["name", "cniVersion"] {
                assert_eq!(joined[key], source[key], "{name}");
            }
            agent::run(&["uninstall"]).text();
            assert_eq!(cni_files(), before, "{name}");
            fs::remove_dir_all(CONF_DIR).unwrap();
        }
    });
}

#[test]
fn pods_start_on_an_old_single_plugin_file() {
    isolated(|| {
        let node = Node::boot();
        edit(sample("bridge"), |conf| conf["cniVersion"] = "0.3.0".into());
        agent::configure(&json!({"hostPorts": true}));
        agent::run(&["install"]).text();
        let chain = chains("bridge berth").unwrap();
        assert_eq!([&chain["name"], &chain["cniVersion"]], ["bridge", "0.3.0"]);
        let web = Runtime::default().run(node.pod("web").ports([tcp(8080)]));
        node.client.expect(&web, NODE, 8080);
    });
}

#[test]
fn without_a_primary_the_agent_waits_and_install_fails() {
    isolated(|| {
        Node::boot();
        let outcome = agent::run(&["install", "--output", "json"]);
        assert!(!outcome.success());
        finding(&outcome.json(), "no-primary").unwrap();

        let _agent = Agent::start();
        assert!(!Path::new(CONF_DIR).exists());
        sample("flannel");
        eventually(|| chains("flannel berth"));
    });
}

#[test]
fn no_kind_of_rewrite_leaves_a_moment_without_berth() {
    isolated(|| {
        Node::boot();
        sample("flannel");
        files::write(
            "/etc/cni/net.d/99-other.conf",
            files::fixture("conflists/bridge/10-bridge.conf").to_string(),
        );
        let agent = Agent::start();
        eventually(|| chains("flannel berth"));
        let reports = |code| eventually(|| finding(&agent.status()?, code));
        meanwhile(
            || drop(chains("flannel berth").unwrap()),
            || {
                files::replace(FLANNEL, generation(1));
                eventually(|| follows(1));

                let inode = fs::metadata(FLANNEL).unwrap().ino();
                files::write(FLANNEL, "");
                assert!(reports("config-broken").contains("is empty"));
                files::write(FLANNEL, &generation(2)[..90]);
                steadily(|| follows(1));
                files::write(FLANNEL, generation(2));
                assert_eq!(fs::metadata(FLANNEL).unwrap().ino(), inode);
                eventually(|| follows(2));

                fs::remove_file(FLANNEL).unwrap();
                reports("source-gone");
                files::write(FLANNEL, generation(3));
                eventually(|| follows(3));
            },
        );
    });
}

#[test]
fn the_copy_goes_with_its_source() {
    isolated(|| {
        Node::boot();
        sample("flannel");
        let _agent = Agent::start();
        eventually(|| chains("flannel berth"));
        fs::remove_file(FLANNEL).unwrap();
        eventually(|| {
            ensure!(files::names(CONF_DIR).is_empty(), "the copy is still there");
            Ok(())
        });
    });
}

/// The agent sees the folder as a pod would, under a path that the plugin does not have.
#[test]
fn with_no_agent_the_plugin_follows_a_rewrite() {
    isolated(|| {
        let node = flannel_node();
        let (root, mounted) = ("/run/pod", "/run/pod/etc/cni/net.d");
        fs::create_dir_all(mounted).unwrap();
        bind(CONF_DIR, mounted);
        agent::run(&["install", "--host-root", root, "--cni-conf-dir", mounted]).text();
        nix::mount::umount(mounted).unwrap();

        files::write(FLANNEL, generation(1));
        let web = Runtime::default().run(node.pod("web").ports([tcp(8080)]));
        node.client.expect(&web, NODE, 8080);
        follows(1).unwrap();

        files::write(FLANNEL, "{");
        Runtime::default().run(node.pod("during")).stop();
        follows(1).unwrap();

        files::replace(FLANNEL, generation(2));
        web.stop();
        follows(2).unwrap();
    });
}

/// Stands in for a power cut, which also needs the data synced before the rename.
#[test]
fn a_full_disk_or_a_kill_leaves_the_old_chain_or_the_new() {
    isolated(|| {
        Node::boot();
        fs::create_dir_all(CONF_DIR).unwrap();
        isolate::mount_new("tmpfs", CONF_DIR, "size=256k");
        sample("flannel");
        files::write(FLANNEL, generation(0));
        agent::run(&["install"]).text();

        files::write(FLANNEL, generation(1));
        let filler = Path::new(CONF_DIR).join("filler");
        fs::write(&filler, vec![0; 256 << 10]).unwrap_err();
        let outcome = agent::run(&["install"]);
        assert!(
            !outcome.success() && outcome.stdout.contains("No space left"),
            "{outcome}"
        );
        follows(0).unwrap();

        let agent = Agent::start();
        eventually(|| finding(&agent.status()?, "reconcile-failed"));
        steadily(|| follows(0));
        let metrics = agent.answers("/metrics", 200).unwrap();
        let counter = r#"reconciles_total{reconciler="chain"} "#;
        let passes = metrics
            .split(counter)
            .nth(1)
            .and_then(|rest| rest.lines().next());
        let passes: f64 = passes.unwrap().parse().unwrap();
        assert!(passes < 30.0, "each failed write starts another: {passes}");
        fs::remove_file(filler).unwrap();
        eventually(|| follows(1));
        agent.stop();

        let mut rng = fastrand::Rng::with_seed(1);
        for number in 1..25 {
            files::write(FLANNEL, generation(number));
            let install = agent::spawn(&["install"]);
            thread::sleep(Duration::from_micros(rng.u64(..40_000)));
            install.kill();
            chains("flannel berth").unwrap();
        }
        agent::run(&["install"]).text();
        follows(24).unwrap();
    });
}

#[test]
fn observe_mode_shows_the_diff_and_changes_nothing() {
    isolated(|| {
        let node = Node::boot();
        edit(sample("calico"), |list| {
            list["plugins"][0]["token"] = "s3cret".into()
        });
        let before = cni_files();
        let printed = agent::run(&["install", "--dry-run"]).text();
        agent::configure(&json!({"mode": "observe"}));
        let agent = Agent::start();
        let status = eventually(|| {
            agent
                .status()
                .and_then(|status| finding(&status, "change-pending").map(|_| status))
        });
        for diff in [&printed, status["chain"]["diff"].as_str().unwrap()] {
            assert!(
                diff.contains("-      \"type\": \"portmap\",\n+      \"type\": \"berth\","),
                "{diff}"
            );
            assert!(!diff.contains("s3cret"));
        }
        assert_eq!(cni_files(), before);
        assert!(!node.ruleset().contains("berth"));

        agent::configure(&json!({"mode": "manage"}));
        eventually(|| chains("calico berth"));
    });
}

#[test]
fn portmap_stays_where_berth_cannot_do_its_job() {
    isolated(|| {
        let node = flannel_node();
        edit(FLANNEL, |list| {
            list["plugins"][1]["conditionsV4"] = json!(["-m", "ttl", "--ttl-gt", "1"]);
        });
        agent::configure(&json!({"routes": [{"dst": "10.71.0.0/16"}]}));
        let agent = Agent::start();
        let why = eventually(|| finding(&agent.status()?, "portmap-kept"));
        assert!(why.contains("conditionsV4"), "{why}");
        chains("flannel portmap berth").unwrap();

        let web = Runtime::default().run(node.pod("web").ports([tcp(8080)]));
        assert_eq!(web.route_to(REMOTE)["dst"], "10.71.0.0/16");
        steadily(|| node.client.reaches(&web, Proto::Tcp, NODE, 8080));
        assert!(node.run("iptables-save").contains("--ttl-gt"));
    });
}

#[test]
fn k3s_is_found_without_flags() {
    isolated(|| {
        Node::boot();
        let k3s = Path::new("/var/lib/rancher/k3s");
        let (conf, bin) = (k3s.join("agent/etc/cni/net.d"), k3s.join("data/cni"));
        files::install_sample("k3s-flannel", &conf, &bin);
        Running::start(&mut agent::bare_command(&["install"]), "")
            .wait()
            .text();
        assert!(conf.join("01-berth.conflist").exists() && bin.join("berth").exists());
    });
}

#[test]
fn a_read_only_folder_is_named() {
    isolated(|| {
        let node = Node::boot();
        sample("flannel");
        for (folder, path) in [(BIN_DIR, INSTALLED), (CONF_DIR, DERIVED)] {
            node.run(&format!("mount -o bind,ro {folder} {folder}"));
            let outcome = agent::run(&["install"]);
            let named = format!("cannot write {path}: Read-only file system");
            assert!(
                !outcome.success() && outcome.stdout.contains(&named),
                "{outcome}"
            );
            chains("flannel portmap").unwrap();
            nix::mount::umount(folder).unwrap();
        }
    });
}
