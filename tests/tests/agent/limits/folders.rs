//! The CNI config folder, the runtime's cache, and containerd's config.

use super::*;

const DERIVED: &str = "/etc/cni/net.d/01-berth.conflist";
const SOURCE: &str = "/etc/cni/net.d/10-bridge.conflist";

fn node() -> Node {
    let node = Node::boot();
    fs::remove_file(files::install_sample("bridge", CONF_DIR, BIN_DIR)).unwrap();
    node
}

fn conflist(plugins: usize) -> Value {
    json!({"cniVersion": "1.0.0", "name": "net", "plugins": vec![json!({"type": "bridge"}); plugins]})
}

/// `install` fails, and leaves the configs as they were.
#[track_caller]
fn refuses(words: &str) {
    let configs = || {
        Vec::from_iter(
            cni_files()
                .into_iter()
                .filter(|(path, _)| path.starts_with(CONF_DIR)),
        )
    };
    let before = configs();
    expect_refusal(&run(agent::command(&["install"]), TO_REFUSE), words);
    assert_eq!(configs(), before);
}

#[test]
fn a_conflist_past_a_limit_is_left_alone() {
    isolated(|| {
        let _node = node();
        each_endless_file(SOURCE, "limit of 2 MiB", refuses);
        for (text, words) in [
            (padded(conflist(1), 2 * MIB + 1), "limit of 2 MiB"),
            (conflist(257).to_string(), "limit of 256 plugins"),
            (nested(100_000), "recursion limit"),
        ] {
            files::write(SOURCE, text);
            refuses(words);
        }
    });
}

#[test]
fn a_conflist_that_berths_entry_would_take_past_a_limit_is_left_alone() {
    isolated(|| {
        let _node = node();
        let (mut large, mut deep) = (conflist(1), conflist(2));
        large["note"] = "x".repeat(2 * MIB - 100).into();
        deep["plugins"][1] = json!({"type": "portmap", "note": serde_json::from_str::<Value>(&nested(124)).unwrap()});
        for (name, config, words) in [
            (SOURCE, &large, "limit of 2 MiB"),
            ("/etc/cni/net.d/00-first.conflist", &large, "limit of 2 MiB"),
            (SOURCE, &conflist(256), "limit of 256 plugins"),
            (SOURCE, &deep, "recursion limit"),
        ] {
            files::write(name, config.to_string());
            refuses(words);
            fs::remove_file(name).unwrap();
        }
    });
}

#[test]
fn a_folder_works_up_to_its_limits() {
    isolated(|| {
        let _node = node();
        files::write(SOURCE, padded(conflist(255), 2 * MIB));
        let spare = |index| {
            files::write(
                format!("{CONF_DIR}/20-{index}.conflist"),
                conflist(1).to_string(),
            )
        };
        (0..254).for_each(spare);
        run(agent::command(&["install"]), TO_WORK).text();
        assert!(Path::new(DERIVED).exists());
        spare(254);
        refuses("limit of 256 configs");
        fs::remove_file(format!("{CONF_DIR}/20-254.conflist")).unwrap();
        run(agent::command(&["uninstall"]), TO_WORK).text();
        assert!(!Path::new(DERIVED).exists());
    });
}

fn doctor() -> String {
    let mut command = agent::bare_command(&["doctor", "--output", "json"]);
    command.env("KUBECONFIG", "/run/rig/none");
    let report = run(command, TO_REFUSE).json();
    assert!(report["passed"].is_array(), "{report}");
    report.to_string()
}

#[track_caller]
fn doctor_says(words: &str) {
    let report = doctor();
    assert!(report.contains(words), "no {words:?}: {report:.4000}");
}

#[test]
fn doctor_names_what_is_too_large_to_read() {
    isolated(|| {
        let _node = node();
        let cached = |name: &str| Path::new(files::CACHE_DIR).join(name);
        each_endless_file(cached("net-pod-eth0"), "limit of 16 MiB", doctor_says);
        let containerd = "/etc/containerd/config.toml";
        each_endless_file(containerd, "limit of 2 MiB", doctor_says);

        files::write(containerd, "imports = ['conf.d/*.toml']");
        let import = |index| files::write(format!("/etc/containerd/conf.d/{index}.toml"), "");
        (1..256).for_each(import);
        assert!(!doctor().contains("runtime-config-broken"));
        import(256);
        doctor_says("limit of 256 files");

        (0..=65_536).for_each(|index| drop(File::create(cached(&index.to_string())).unwrap()));
        doctor_says("limit of 65536 records");
    });
}
