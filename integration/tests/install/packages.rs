//! The release's tarball.

use berth_tests::isolate::bin_dir;

use crate::run;

#[test]
fn the_tarball_holds_programs_that_run() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().display();
    let tarball = run(&format!("install/dist.sh {} {folder}", bin_dir().display())).text();
    let listed = run(&format!(
        "tar --extract --verbose --strip-components=1 -C {folder} -f {tarball}"
    ))
    .text();
    for file in ["berth", "berth-agent", "berth-agent.service"] {
        assert!(listed.contains(&format!("/{file}\n")), "{listed}");
    }
    let version = run(&format!("{folder}/berth-agent --version")).text();
    assert!(version.contains(env!("CARGO_PKG_VERSION")), "{version}");
}
