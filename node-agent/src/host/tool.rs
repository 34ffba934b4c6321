//! Runs the host's programs.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::{env, thread};

use nix::fcntl::AtFlags;
use nix::unistd::{AccessFlags, access, chroot, faccessat, fchdir};

/// Searched after `PATH`, which under systemd or sudo may lack them. k3s brings its own tools.
const FOLDERS: [&str; 5] = [
    "/usr/sbin",
    "/sbin",
    "/usr/local/bin",
    "/var/lib/rancher/k3s/data/current/bin/aux",
    "/var/lib/rancher/k3s/data/current/bin",
];

/// The container's root, once the process has left it for the host's, and where the host is in it.
static OWN_ROOT: OnceLock<(File, PathBuf)> = OnceLock::new();

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is not installed")]
    Absent(String),
    #[error("`{command}` failed: {cause}")]
    Failed { command: String, cause: String },
}

/// Keeps the image's tools within reach, for a host at `host` that lacks them.
pub(super) fn keep_own_root(host: &Path) -> io::Result<()> {
    let root = File::open("/")?;
    OWN_ROOT.get_or_init(|| (root, host.to_owned()));
    Ok(())
}

/// Runs the first of `names` that is installed, and returns its output followed by its warnings.
pub fn run(names: &[&str], args: &[&str], input: &str) -> Result<String, Error> {
    let mut command = names
        .iter()
        .find_map(|name| find(name))
        .map(Command::new)
        .or_else(|| in_image(names))
        .ok_or_else(|| Error::Absent(names.join(" or ")))?;
    let shown = format!("{} {}", command.get_program().display(), args.join(" "));
    let failed = |cause: String| Error::Failed {
        command: shown.clone(),
        cause,
    };
    let mut child = command
        .args(args)
        .env("LC_ALL", "C")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| failed(error.to_string()))?;
    let stdin = child.stdin.take();
    let output: io::Result<_> = thread::scope(|scope| {
        // A tool that stops reading has failed, and says why itself.
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
        child.wait_with_output()
    });
    let mut output = output.map_err(|error| failed(error.to_string()))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(failed(format!("{}: {}", output.status, said.trim())));
    }
    output.stdout.append(&mut output.stderr);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Where programs are looked for, in order.
pub fn folders() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .filter(|folder| folder.is_absolute())
        .chain(FOLDERS.map(PathBuf::from))
        .collect()
}

fn candidates(name: &str) -> impl Iterator<Item = PathBuf> {
    folders().into_iter().map(move |folder| folder.join(name))
}

pub fn find(name: &str) -> Option<PathBuf> {
    candidates(name).find(|path| path.is_file() && access(path, AccessFlags::X_OK).is_ok())
}

fn in_image(names: &[&str]) -> Option<Command> {
    let (root, host) = OWN_ROOT.get()?;
    let runnable = |path: &PathBuf| {
        path.strip_prefix("/")
            .is_ok_and(|path| faccessat(root, path, AccessFlags::X_OK, AtFlags::empty()).is_ok())
    };
    let mut command = Command::new(
        names
            .iter()
            .flat_map(|name| candidates(name))
            .find(runnable)?,
    );
    command.env("XTABLES_LOCKFILE", host.join("run/xtables.lock"));
    // SAFETY: the closure makes two system calls and allocates nothing, which is safe between fork and exec.
    unsafe { command.pre_exec(move || Ok(fchdir(root).and_then(|()| chroot("."))?)) };
    Some(command)
}
