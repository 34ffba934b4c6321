//! Runs the host's firewall tools.

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;

use nix::unistd::{AccessFlags, access};

use super::Error;

/// Searched after `PATH`, which under systemd or sudo may lack them. k3s brings its own tools.
const FOLDERS: [&str; 4] = [
    "/usr/sbin",
    "/sbin",
    "/var/lib/rancher/k3s/data/current/bin/aux",
    "/var/lib/rancher/k3s/data/current/bin",
];

/// Runs the first of `names` that is installed, and returns its output followed by its warnings.
pub fn run(names: &[&'static str], args: &[&str], input: &str) -> Result<String, Error> {
    let program = names
        .iter()
        .find_map(|name| find(name))
        .ok_or_else(|| Error::NoTool(names.join(" or ")))?;
    let failed = |cause: String| Error::Tool {
        command: format!("{} {}", program.display(), args.join(" ")),
        cause,
    };
    let mut child = Command::new(&program)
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

/// Where tools are looked for, in order.
pub fn folders() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .filter(|folder| folder.is_absolute())
        .chain(FOLDERS.map(PathBuf::from))
        .collect()
}

pub fn find(name: &str) -> Option<PathBuf> {
    folders()
        .into_iter()
        .map(|folder| folder.join(name))
        .find(|path| path.is_file() && access(path, AccessFlags::X_OK).is_ok())
}
