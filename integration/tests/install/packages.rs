//! The two ways to get the programs, each judged outside the checkout.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use berth_tests::isolate::{bin_dir, repository};
use berth_tests::*;

use crate::run;

/// Runs [`the_programs_install_themselves_and_serve_a_port`] on the programs in `folder`.
fn expect_main_job(folder: &Path) {
    let mut case = Command::new(env::current_exe().unwrap());
    case.args([
        "--exact",
        "packages::the_programs_install_themselves_and_serve_a_port",
    ]);
    case.env("BERTH_BIN_DIR", folder).current_dir("/");
    let report = Running::start(&mut case, "").wait().text();
    assert!(report.contains(" 1 passed"), "{report}");
}

#[test]
fn the_programs_install_themselves_and_serve_a_port() {
    isolated(|| {
        let node = Cluster::boot();
        node.primary(Kind::Flannel).finish();
        let mut install = agent::bare_command(&["install"]);
        Running::start(install.current_dir("/"), "").wait().text();

        let web = Runtime::default().run(node.pod("web").ports(tcp_and_udp(8080)));
        assert!(node.run("nft list table inet berth").contains("8080"));
        assert_eq!(node.client.expect_both(&web, NODE, 8080), ROUTER);
        web.stop();
        node.client.expect_nobody(Proto::Tcp, NODE, 8080);
    });
}

#[test]
fn the_archive_holds_programs_that_work_and_what_goes_with_them() {
    let folder = tempfile::tempdir().unwrap();
    let (binaries, at) = (bin_dir(), folder.path().display());
    let archive = run(&format!("install/dist.sh {} {at}", binaries.display())).text();
    run(&format!(
        "tar --extract --strip-components=1 -C {at} -f {archive}"
    ))
    .text();
    for file in [
        "berth-agent.service",
        "LICENSE",
        "docs/install.md",
        "completions/berth-agent.bash",
        "completions/_berth-agent",
        "completions/berth-agent.fish",
        "licenses/rust/COPYRIGHT-library.html",
        "licenses/glibc/copyright",
    ] {
        let size = fs::metadata(folder.path().join(file)).expect(file).len();
        assert!(size > 0, "{file}");
    }
    let crates = files::read(folder.path().join("licenses/crates.txt"));
    assert!(
        crates.contains("\ntokio ") && !crates.contains("berth"),
        "{crates}"
    );
    let notices = files::tree(folder.path().join("licenses/crates"));
    let of_ring = |file: &Path| file.to_string_lossy().contains("/ring-");
    assert!(notices.iter().any(|file| of_ring(file)), "{notices:?}");
    expect_main_job(folder.path());
}

#[test]
#[ignore = "a release build of its own: `make test-install`"]
fn cargo_installs_programs_that_work() {
    let folder = tempfile::tempdir().unwrap();
    let documented = "cargo install --locked --git URL berth berth-agent";
    assert!(crate::read("docs/install.md").contains(documented));
    let line = documented.replace("URL", &format!("file://{}", repository().display()));
    let mut cargo = Command::new("sh");
    cargo.args(["-c", &line]).current_dir(folder.path());
    cargo.env("CARGO_INSTALL_ROOT", folder.path());
    cargo.env("CARGO_TARGET_DIR", folder.path().join("target"));
    Running::start(&mut cargo, "").wait().text();
    expect_main_job(&folder.path().join("bin"));
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let script = r#"
        source <("$0" completions bash)
        read -ra specification < <(complete -p berth-agent)
        COMP_WORDS=(berth-agent "$@") COMP_CWORD=$#
        for ((at = 0; at < ${#specification[@]}; at++)); do
            [[ ${specification[at]} == -F ]] && function=${specification[at + 1]}
        done
        "$function" berth-agent "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[*]}""#;
    for (typed, offered) in [
        ("doc", "doctor"),
        ("wait --tar", "--target"),
        ("reset --cni ca", "calico canal"),
        ("status --output j", "json"),
    ] {
        let mut bash = Command::new("bash");
        bash.args(["-c", script]).arg(bin_dir().join("berth-agent"));
        let outcome = Running::start(bash.args(typed.split(' ')), "").wait();
        assert_eq!(outcome.text().trim(), offered, "{typed}");
    }
}
