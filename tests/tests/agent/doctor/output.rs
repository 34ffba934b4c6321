//! How doctor runs and what it prints.

use super::*;

#[test]
fn text_is_worst_first_plain_on_a_pipe_and_escapes_names() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.ip("link add weave type bridge; link add x\u{1b}[31m up type bridge; addr add 10.96.0.1/24 dev x\u{1b}[31m");
        let words = [&["doctor"], &RANGES[..]].concat();
        let text = run(&words).stdout;
        let position = |wanted| {
            text.find(wanted)
                .unwrap_or_else(|| panic!("no {wanted} in {text}"))
        };
        assert!(position("10.244.0.0/16, from --pod-cidr") < position("ERROR     cidr-overlap"));
        assert!(
            position("ERROR") < position("WARNING   leftovers: weave")
                && position("WARNING") < position("Not checked")
        );
        assert!(
            !text.contains('\u{1b}') && text.contains("1 error, 1 warning"),
            "{text}"
        );
        let coloured = Running::start(
            agent::bare_command(&words)
                .env("CLICOLOR_FORCE", "1")
                .env("KUBECONFIG", "/run/rig/none"),
            "",
        );
        assert!(coloured.wait().stdout.contains("\u{1b}[31mERROR"));
    });
}

#[test]
fn bad_arguments_are_refused_by_name() {
    isolated(|| {
        for (words, cause) in [
            (
                &["doctor", "--pod-cidr", "10.244.1.0/16"][..],
                "the range is 10.244.0.0/16",
            ),
            (&["doctor", "--port", "0"], "--port"),
            (
                &[
                    "reset",
                    "--cni",
                    "calico",
                    "--pod-cidr",
                    "0.0.0.0/0",
                    "--yes",
                ],
                "every address",
            ),
            (&["reset", "--cni", "antrea"], "calico, flannel"),
            (
                &["reset", "--cni", "Cilium", "--yes"],
                "post-uninstall-cleanup",
            ),
        ] {
            let outcome = run(words);
            assert!(
                !outcome.success() && outcome.stderr.contains(cause),
                "{outcome}"
            );
        }
    });
}

#[test]
fn without_root_it_says_what_it_could_not_check() {
    isolated(|| {
        let _node = Healthy::boot(Kind::Flannel);
        std::fs::copy(format!("{}/berth-agent", isolate::BIN), "/run/copied").unwrap();
        let mut command = Command::new("/run/copied");
        command
            .args(["doctor", "-o", "json"])
            .env("KUBECONFIG", "/run/rig/none")
            .uid(65534)
            .gid(65534);
        let report = Running::start(&mut command, "").wait().json();
        assert!(
            codes(&report).is_empty() && report["healthy"] == false,
            "{report:#}"
        );
        assert!(gap(&report, "firewall").contains("cannot"));
    });
}

/// A container as `kubectl debug node` makes it: its own root and processes, and the host at /host.
#[test]
fn from_a_debug_pod_it_sees_the_host_and_brings_the_tools_that_the_host_lacks() {
    isolated(|| {
        let node = Healthy::boot(Kind::Flannel);
        node.ip("link add weave type bridge");
        node.nft("table ip kindnet-network-policies {}");
        files::write("/var/lib/weave/data", "kept");
        let in_pod = |command: &str| {
            let script = format!(
                "mkdir -p /run/rig/pod; mount -t tmpfs none /run/rig/pod; cd /run/rig/pod; mkdir usr host proc dev
                 ln -s usr/lib usr/lib64 usr/sbin .; mount --bind /usr usr; mount --rbind /dev dev; mount --rbind / host; cp {}/berth-agent .
                 mount --bind /dev/null host/usr/sbin/nft
                 exec unshare --pid --fork --root . --mount-proc /berth-agent {command} -o json",
                isolate::BIN
            );
            let mut unshare = Command::new("unshare");
            unshare
                .args(["--mount", "sh", "-ec", &script])
                .env("KUBERNETES_SERVICE_HOST", "10.96.0.1");
            let _kubelet = daemon("/usr/bin/kubelet");
            Running::start(&mut unshare, "").wait()
        };
        let report = in_pod("doctor").json();
        assert_eq!(
            (codes(&report), &report["primary"]),
            (vec!["leftovers"; 2], &"flannel".into()),
            "{report:#}"
        );
        assert!(
            in_pod("reset --cni flannel --yes")
                .stdout
                .contains("flanneld (pid")
        );
        in_pod("reset --cni kindnet --yes").ok();
        let backup = in_pod("reset --cni weave --yes").ok()["backup"].clone();
        assert_eq!(
            files::read(format!("{}/var/lib/weave/data", backup.as_str().unwrap())),
            "kept"
        );
        expect_clean();
    });
}
