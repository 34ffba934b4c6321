//! `berth-agent`, as a daemon and as a command.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::files::{self, BIN_DIR, CONF_DIR};
use crate::isolate::{BIN, PATH};
use crate::poll::{PATIENCE, eventually};
use crate::process::{Outcome, Running};

pub const CONFIG: &str = "/run/rig/agent/config.yaml";
pub const LISTEN: &str = "127.0.0.1:19780";

/// Writes the configuration that the agent and its commands get from now on. JSON is YAML.
pub fn configure(config: &Value) {
    files::replace(CONFIG, format!("{config:#}"));
}

/// `berth-agent WORDS`, given the standard CNI folders unless `words` name others, and
/// [`CONFIG`] if that exists.
pub fn command(words: &[&str]) -> Command {
    let mut command = bare_command(words);
    for (flag, path) in [
        ("--cni-conf-dir", CONF_DIR),
        ("--cni-bin-dir", BIN_DIR),
        ("--config", CONFIG),
    ] {
        if !words.contains(&flag) && (path != CONFIG || Path::new(CONFIG).exists()) {
            command.args([flag, path]);
        }
    }
    command
}

/// `berth-agent WORDS` and nothing more.
pub fn bare_command(words: &[&str]) -> Command {
    let mut command = Command::new(format!("{BIN}/berth-agent"));
    command.args(words).env_clear().env("PATH", PATH);
    command
}

/// Starts [`command`] in the background.
#[track_caller]
pub fn spawn(words: &[&str]) -> Running {
    Running::start(&mut command(words), "")
}

/// Runs [`command`] to its end.
#[track_caller]
pub fn run(words: &[&str]) -> Outcome {
    spawn(words).wait()
}

/// The status code and body of an HTTP GET, from the calling thread's network namespace.
pub fn http_get(address: &str, path: &str) -> Result<(u16, String)> {
    http(address, "GET", path, None)
}

/// The same for any method. `content` is a media type and a body.
pub fn http(
    address: &str,
    method: &str,
    path: &str,
    content: Option<(&str, &str)>,
) -> Result<(u16, String)> {
    let mut stream = TcpStream::connect(address).with_context(|| format!("{method} {path}"))?;
    let rest = content.map_or("\r\n".to_owned(), |(kind, body)| {
        format!(
            "Content-Type: {kind}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
    });
    stream.set_read_timeout(Some(PATIENCE))?;
    stream
        .write_all(format!("{method} {path} HTTP/1.0\r\nHost: {address}\r\n{rest}").as_bytes())?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    let (head, body) = response
        .split_once("\r\n\r\n")
        .context("no HTTP response")?;
    let code = head.split(' ').nth(1).context("no status code")?.parse()?;
    Ok((code, body.to_owned()))
}

/// A running `berth-agent run`. Dropping it kills the agent; a failing test prints its log.
pub struct Agent {
    process: Running,
}

impl Agent {
    /// Starts the agent and waits for `/healthz`.
    #[track_caller]
    pub fn start() -> Self {
        Self::start_with(&mut command(&["run"]))
    }

    #[track_caller]
    pub fn start_with(command: &mut Command) -> Self {
        let mut agent = Self {
            process: Running::start(command, ""),
        };
        eventually(|| {
            assert!(agent.is_running(), "the agent ended");
            agent.answers("/healthz", 200)
        });
        agent
    }

    pub fn get(&self, path: &str) -> Result<(u16, String)> {
        http_get(LISTEN, path)
    }

    /// The body at `path`, if it comes with the code `wanted`.
    pub fn answers(&self, path: &str, wanted: u16) -> Result<String> {
        let (code, body) = self.get(path)?;
        ensure!(code == wanted, "{path} gave {code}, not {wanted}: {body}");
        Ok(body)
    }

    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.answers("/status", 200)?)?)
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn descriptors(&self) -> usize {
        files::names(format!("/proc/{}/fd", self.pid())).len()
    }

    pub fn is_running(&mut self) -> bool {
        self.process.is_running()
    }

    pub fn signal(&mut self, signal: Signal) {
        self.process.signal(signal);
    }

    /// Sends SIGTERM and waits for the end.
    #[track_caller]
    pub fn stop(mut self) {
        self.signal(Signal::SIGTERM);
        let ended = self.process.ends_within(PATIENCE);
        assert!(ended, "the agent ignores SIGTERM");
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if thread::panicking() {
            let threads = format!("/proc/{}/task", self.pid());
            for thread in files::names(&threads) {
                let stack = std::fs::read_to_string(format!("{threads}/{thread}/stack"));
                eprintln!(
                    "the agent's thread {thread} is in:\n{}",
                    stack.unwrap_or_default()
                );
            }
            eprintln!("the agent's log:\n{}", self.log());
        }
    }
}
