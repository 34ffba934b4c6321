//! Runs another CNI plugin, as a runtime would.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use serde_json::Value;

/// Set for the plugin, which may be a copy of berth under another name.
pub const NESTED: &str = "BERTH_NESTED";

/// portmap waits for the iptables lock without a limit of its own.
const PATIENCE: Duration = Duration::from_secs(20);
/// portmap starts iptables several times for each mapping.
const PATIENCE_PER_MAPPING: Duration = Duration::from_millis(100);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it cannot be run: {0}")]
    Start(#[from] io::Error),
    #[error("it did not finish in {} s", .0.as_secs())]
    Stuck(Duration),
    #[error("it failed: {0}")]
    Refused(String),
}

/// `variables` are added to this process's own.
pub fn plugin(
    binary: &Path,
    variables: &[(&str, &OsStr)],
    config: &Value,
    mappings: usize,
) -> Result<(), Error> {
    let mut command = Command::new(binary);
    command.envs(variables.iter().copied()).env(NESTED, "1");
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let (pipes, config) = (
        child.stdin.take().zip(child.stdout.take()),
        config.to_string(),
    );
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let mut output = Vec::new();
        if let Some((mut stdin, stdout)) = pipes {
            // A plugin that stops reading says why in its output and its exit status.
            let _ = stdin.write_all(config.as_bytes());
            drop(stdin);
            let _ = stdout.take(MAX_OUTPUT_BYTES).read_to_end(&mut output);
        }
        sender.send(output)
    })?;
    let patience = PATIENCE + PATIENCE_PER_MAPPING * mappings as u32;
    let Ok(output) = receiver.recv_timeout(patience) else {
        child.kill()?;
        child.wait()?;
        return Err(Error::Stuck(patience));
    };
    let status = child.wait()?;
    if status.success() {
        return Ok(());
    }
    let error: Value = serde_json::from_slice(&output).unwrap_or_default();
    Err(Error::Refused(
        error["msg"]
            .as_str()
            .map_or_else(|| status.to_string(), str::to_owned),
    ))
}
