//! Runs a test, or a whole program, as PID 1 of new namespaces, so that nothing outlives it.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::time::Duration;
use std::{env, thread};

use nix::mount::{MsFlags, mount};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::{prctl, signal::Signal};
use nix::unistd::geteuid;

use crate::process::Running;

/// Where an isolated process finds `berth` and `berth-agent`.
pub const BIN: &str = "/run/rig/bin";
/// Where it finds what `scripts/tools` unpacked.
pub const TOOLS: &str = "/run/rig/tools";
/// Where it finds the reference CNI plugins.
pub const REFERENCE: &str = "/run/rig/tools/cni";
/// Where it finds `tests/fixtures`.
pub const FIXTURES: &str = "/run/rig/fixtures";
/// The `PATH` of everything that runs there.
pub const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// Holds the caller's namespaces, so that the child can tell that it has left them.
const OUTER: &str = "BERTH_RIG_OUTER";
const LIMIT: Duration = Duration::from_secs(180);
const FINISHED: &str = "rig: the case ran to its end";

/// Runs the calling `#[test]` again, alone and isolated; `body` runs only there.
pub fn isolated(body: impl FnOnce()) {
    isolated_for(LIMIT, body);
}

/// As [`isolated`], for a case that counts as hung after `limit`.
pub fn isolated_for(limit: Duration, body: impl FnOnce()) {
    isolated_with(&[], limit, body);
}

/// As [`isolated`], with the powers that root has on a rootless node.
pub fn isolated_in_user_namespace(body: impl FnOnce()) {
    isolated_with(&["--map-root-user"], LIMIT, body);
}

fn isolated_with(options: &[&str], limit: Duration, body: impl FnOnce()) {
    if is_inside() {
        make_private();
        body();
        println!("{FINISHED}");
        return;
    }
    let thread = thread::current();
    let name = thread.name().expect("a test's thread bears its name");
    let mut command = again(options);
    command.args([name, "--exact", "--include-ignored", "--nocapture"]);
    let mut case = Running::start(&mut command, "");
    let hung = !case.ends_within(limit);
    let outcome = case.kill();
    print!("{}", outcome.stderr);
    assert!(!hung, "still running after {limit:?}\n{}", outcome.stdout);
    assert!(
        outcome.success() && outcome.stdout.contains(FINISHED),
        "failed in isolation\n{}",
        outcome.stdout
    );
}

/// For `main`: runs this program again, isolated, and returns only there.
pub fn enter() {
    if is_inside() {
        return make_private();
    }
    let status = again(&[]).args(env::args_os().skip(1)).status();
    process::exit(status.expect("running unshare").code().unwrap_or(1));
}

/// The folder of the binaries under test, as seen from outside.
pub fn bin_dir() -> PathBuf {
    env::var_os("BERTH_BIN_DIR").map_or_else(
        || {
            let program = env::current_exe().expect("this program's path");
            let mut folders = program.ancestors().skip(1);
            let profile = folders.find(|folder| !folder.ends_with("deps"));
            profile.expect("cargo's profile folder").to_owned()
        },
        PathBuf::from,
    )
}

/// The folder that `scripts/tools` fills, as seen from outside.
pub fn tools_dir() -> PathBuf {
    env::var_os("BERTH_TOOLS").map_or_else(|| repository().join("target/tools"), PathBuf::from)
}

/// The checkout that this was built from.
pub fn repository() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.parent().expect("a package lies in the workspace")
}

fn namespaces() -> [String; 2] {
    ["net", "mnt"].map(|kind| {
        let link = fs::read_link(format!("/proc/self/ns/{kind}")).expect("reading /proc/self/ns");
        link.display().to_string()
    })
}

fn is_inside() -> bool {
    let left = |outer: String| namespaces().iter().all(|own| !outer.contains(own));
    process::id() == 1 && env::var(OUTER).is_ok_and(left)
}

/// This program under `unshare`, which also gets `options`.
fn again(options: &[&str]) -> Command {
    assert!(
        geteuid().is_root(),
        "this makes network and mount namespaces, which needs root"
    );
    let tools = tools_dir();
    assert!(
        tools.join("base.done").exists() && tools.join("cni.done").exists(),
        "{} lacks the test tools: run `scripts/tools base cni`",
        tools.display()
    );
    let mut command = Command::new("unshare");
    command
        .args(["--net", "--mount", "--uts", "--ipc", "--pid"])
        .args(["--mount-proc", "--kill-child"])
        .args(options)
        .arg(env::current_exe().expect("this program's path"))
        .env(OUTER, namespaces().join(" "))
        .env("PATH", PATH)
        .env("TMPDIR", "/run/rig/tmp");
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    command
}

/// Covers every folder that a node writes to, making no mount point on the real machine.
fn make_private() {
    // Opened first, because they may lie under a folder that is about to be covered.
    let kept = [
        (bin_dir(), BIN),
        (tools_dir(), TOOLS),
        (repository().join("tests/fixtures"), FIXTURES),
    ]
    .map(|(source, target)| match File::open(&source) {
        Ok(folder) => (folder, target),
        Err(error) => panic!("{}: {error}", source.display()),
    });
    mount_new("tmpfs", "/run", "mode=755");
    for (folder, target) in &kept {
        make_folder(target);
        bind(format!("/proc/self/fd/{}", folder.as_raw_fd()), target);
    }
    overlay("/usr", &format!("{TOOLS}/root/usr:/usr"));
    overlay("/etc", &format!("/etc:{TOOLS}/root/etc"));
    overlay("/opt", "/opt");
    overlay("/var", "/var");
    mount_new("tmpfs", "/var/lib", "mode=755");
    show_own_links();
    for folder in ["/etc/cni", "/opt/cni", "/etc/containerd", "/etc/rancher"] {
        if Path::new(folder).exists() {
            mount_new("tmpfs", folder, "mode=755");
        }
    }
    for folder in ["/run/netns", "/run/rig/tmp", "/var/lib/cni"] {
        make_folder(folder);
    }
    // Every pod of a full node listens in this one process.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).expect("reading the limit on files");
    setrlimit(Resource::RLIMIT_NOFILE, most, most).expect("raising the limit on files");
}

/// Makes `/sys/class/net` describe this network namespace, and leaves the cgroups in view.
fn show_own_links() {
    make_folder("/run/rig/sys");
    mount_new("sysfs", "/run/rig/sys", "");
    for folder in ["class/net", "devices/virtual/net"] {
        bind(format!("/run/rig/sys/{folder}"), format!("/sys/{folder}"));
    }
}

fn overlay(target: &str, lower: &str) {
    let [upper, work] = ["upper", "work"].map(|part| format!("/run/rig/{part}{target}"));
    make_folder(&upper);
    make_folder(&work);
    let options = format!("lowerdir={lower},upperdir={upper},workdir={work}");
    mount_new("overlay", target, &options);
}

fn make_folder(path: &str) {
    fs::create_dir_all(path).unwrap_or_else(|error| panic!("making {path}: {error}"));
}

/// Mounts a new file system of this `kind`.
pub fn mount_new(kind: &str, target: &str, options: &str) {
    let flags = MsFlags::empty();
    mount(Some(kind), target, Some(kind), flags, Some(options))
        .unwrap_or_else(|error| panic!("mounting {kind} on {target}: {error}"));
}

/// Makes `source` visible at `target`, which must exist.
pub fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>) {
    let (source, target, none) = (source.as_ref(), target.as_ref(), None::<&str>);
    mount(Some(source), target, none, MsFlags::MS_BIND, none)
        .unwrap_or_else(|error| panic!("binding {source:?} on {target:?}: {error}"));
}
