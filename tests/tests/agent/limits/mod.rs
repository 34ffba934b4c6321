//! Each limit of `docs/limits.md`: what is at it works, and what is past it is refused by name and
//! changes nothing. Every program runs under a cap on its memory and its CPU time.

mod config;
mod folders;
mod plugin;

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use berth_tests::files::{BIN_DIR, CONF_DIR};
use berth_tests::*;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::stat::Mode;
use serde_json::{Value, json};

const MIB: usize = 1 << 20;
const ROUTES: usize = 4096;

/// MiB of memory and seconds of CPU time, with room for a debug build.
#[derive(Clone, Copy)]
struct Cap(u64, u64);

const TO_REFUSE: Cap = Cap(256, 20);
const TO_WORK: Cap = Cap(1024, 120);

fn capped(mut command: Command, Cap(mebibytes, seconds): Cap) -> Command {
    let cap = move || {
        setrlimit(Resource::RLIMIT_DATA, mebibytes << 20, mebibytes << 20)?;
        Ok(setrlimit(Resource::RLIMIT_CPU, seconds, seconds)?)
    };
    // SAFETY: the closure makes two system calls, which is safe between fork and exec.
    unsafe { command.pre_exec(cap) };
    command
}

fn run(command: Command, cap: Cap) -> Outcome {
    Running::start(&mut capped(command, cap), "").wait()
}

/// Requires an orderly failure, not one by a cap, that says `words`.
#[track_caller]
fn expect_refusal(outcome: &Outcome, words: &str) {
    let said = [&*outcome.stdout, &outcome.stderr].concat();
    let is_orderly = outcome.status.code() == Some(1) && said.len() < 10_000;
    assert!(
        is_orderly && said.contains(words),
        "no {words:?}: {}: {said:.2000}",
        outcome.status
    );
}

/// Puts each thing that has no end, or nearly none, at `path`, and gives `check` its refusal.
fn each_endless_file(path: impl AsRef<Path>, limit: &str, check: impl Fn(&str)) {
    let path = path.as_ref();
    files::write(path, "");
    File::create(path).unwrap().set_len(1 << 40).unwrap();
    check(limit);
    fs::remove_file(path).unwrap();
    nix::unistd::mkfifo(path, Mode::S_IRWXU).unwrap();
    check("not a regular file");
    fs::remove_file(path).unwrap();
    symlink("/dev/zero", path).unwrap();
    check("not a regular file");
    fs::remove_file(path).unwrap();
}

/// `text`, with spaces after it up to `size` bytes.
fn padded(text: impl ToString, size: usize) -> String {
    let text = text.to_string();
    let spaces = " ".repeat(size - text.len());
    text + &spaces
}

/// Lists within lists.
fn nested(depth: usize) -> String {
    "[".repeat(depth) + &"]".repeat(depth)
}

fn network(index: usize) -> String {
    format!("100.{}.{}.0/24", 64 + index / 256, index % 256)
}

fn routes(count: usize) -> Value {
    (0..count)
        .map(|index| json!({"dst": network(index), "mtu": 1340}))
        .collect()
}

/// The configs and the plugins, by name and size.
fn cni_files() -> Vec<(PathBuf, u64)> {
    let paths = [CONF_DIR, BIN_DIR].into_iter().flat_map(files::tree);
    paths
        .map(|path| (path.clone(), path.symlink_metadata().unwrap().len()))
        .collect()
}
