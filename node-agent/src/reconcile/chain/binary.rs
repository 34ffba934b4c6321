//! The plugin's binary in the runtime's folder.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use berth_conflist::chain::BERTH;
use berth_conflist::file::remove_if_present;
use berth_dataplane::finding::{Finding, Severity};

use super::report;
use crate::host::folders::{Folders, is_executable};
use crate::reconcile::retry::Retry;
use crate::reconcile::{Pass, Patience};
use crate::status::Event;

/// The instance lock makes one name enough.
const TEMPORARY: &str = ".berth.tmp";
const PATIENCE: Patience = Patience {
    repairs: 10,
    within: Duration::from_secs(30),
};
const TRIAL_LIMIT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

/// Changes whenever a file's content or mode does.
#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: (u64, u64),
    changed: (i64, i64),
    length: u64,
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().map(|file| Self {
            inode: (file.dev(), file.ino()),
            changed: (file.ctime(), file.ctime_nsec()),
            length: file.len(),
        })
    }
}

pub struct Binary {
    source: PathBuf,
    /// The source and the installed file when they were last found equal.
    equal_at: Option<(Stamp, Stamp)>,
    retry: Retry,
}

impl Binary {
    pub fn beside_agent() -> anyhow::Result<Self> {
        let agent = std::env::current_exe().context("cannot find the agent's own executable")?;
        Ok(Self {
            source: agent.with_file_name(BERTH),
            equal_at: None,
            retry: Retry::default(),
        })
    }

    pub fn source(&self) -> &Path {
        &self.source
    }

    fn is_current(&mut self, target: &Path) -> bool {
        let stamps = Stamp::of(&self.source).zip(Stamp::of(target));
        let same = |(source, installed): (Stamp, Stamp)| {
            source.length == installed.length
                && is_executable(target)
                && same_content(&self.source, target).unwrap_or(false)
        };
        if stamps != self.equal_at {
            self.equal_at = stamps.filter(|stamps| same(*stamps));
        }
        self.equal_at.is_some()
    }

    pub fn observe(&mut self, pass: &mut Pass<'_>, folders: &Folders) {
        let target = folders.bin.join(BERTH);
        if !self.is_current(&target) {
            let change = format!("would install {} here", self.source.display());
            pass.finding(report::would(&target, change));
        }
    }

    /// Puts the binary in place. A failure is a finding, as an older binary may serve meanwhile.
    pub fn install(&mut self, pass: &mut Pass<'_>, folders: &Folders) {
        let target = folders.bin.join(BERTH);
        if self.is_current(&target) {
            return;
        }
        if let Err(error) = self.replace(pass, folders) {
            let serves = is_executable(&target);
            pass.finding(Finding::new(
                "binary-not-installed",
                if serves {
                    Severity::Warning
                } else {
                    Severity::Error
                },
                target.to_string_lossy(),
                format!("{error:#}"),
                "remove the cause; a running agent keeps trying",
            ));
        }
    }

    fn replace(&mut self, pass: &mut Pass<'_>, folders: &Folders) -> anyhow::Result<()> {
        let (source, target) = (&self.source, folders.bin.join(BERTH));
        let tried = Stamp::of(source);
        try_out(source).with_context(|| {
            format!(
                "{}, beside the agent, is not a working plugin",
                source.display()
            )
        })?;
        if !self.retry.is_failing() && !pass.may_repair(&target.to_string_lossy(), PATIENCE) {
            return Ok(());
        }
        self.retry.attempt(pass, |pass| {
            let staged = folders.bin.join(TEMPORARY);
            let copy = || {
                fs::create_dir_all(&folders.bin)?;
                stage(source, &staged)?;
                if Stamp::of(source) != tried {
                    return Err(io::Error::other("its source changed during the copy"));
                }
                fs::rename(&staged, &target)?;
                File::open(&folders.bin)?.sync_all()
            };
            copy().map_err(|error| {
                // If this fails too, the next attempt or the removal takes the file.
                let _ = fs::remove_file(&staged);
                denied(&target, &error)
            })?;
            pass.event(Event::normal(
                "BinaryInstalled",
                format!("installed {}", target.display()),
            ));
            Ok(())
        })
    }

    /// Removes the installed binary, unless it is the very file that came with the agent.
    pub fn remove(&self, folders: &Folders) -> anyhow::Result<bool> {
        let own_folder = self.source.parent().and_then(Stamp::of);
        let inode = |folder: Stamp| folder.inode;
        if own_folder.map(inode) == Stamp::of(&folders.bin).map(inode) {
            return Ok(false);
        }
        let mut removed = false;
        for path in [TEMPORARY, BERTH].map(|name| folders.bin.join(name)) {
            // On a read-only mount even removing nothing fails.
            if path.symlink_metadata().is_ok() {
                remove_if_present(&path).map_err(|error| denied(&path, &error))?;
                removed = true;
            }
        }
        Ok(removed)
    }
}

fn stage(source: &Path, staged: &Path) -> io::Result<()> {
    remove_if_present(staged)?;
    let mut file = File::create_new(staged)?;
    io::copy(&mut File::open(source)?, &mut file)?;
    file.set_permissions(Permissions::from_mode(0o755))?;
    file.sync_all()
}

fn denied(path: &Path, error: &io::Error) -> anyhow::Error {
    let hint = report::hint(error, "hostPaths.cniBin");
    anyhow::anyhow!("cannot write {}: {error}{hint}", path.display())
}

/// Asks a plugin for its versions, which one that is cut short or still being written cannot tell.
fn try_out(plugin: &Path) -> anyhow::Result<()> {
    let mut child = Command::new(plugin)
        .env_clear()
        .env("CNI_COMMAND", "VERSION")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    if !poll(TRIAL_LIMIT, || !matches!(child.try_wait(), Ok(None))) {
        child.kill()?;
    }
    let answer = child.wait_with_output()?;
    ensure!(
        answer.status.success() && !answer.stdout.is_empty(),
        "it does not answer VERSION ({})",
        answer.status
    );
    Ok(())
}

/// Waits until no process runs `plugin`: until then the kernel refuses to open it for writing.
pub fn wait_until_idle(plugin: &Path, limit: Duration) {
    poll(limit, || {
        let opened = OpenOptions::new().write(true).open(plugin);
        !opened.is_err_and(|error| error.kind() == ErrorKind::ExecutableFileBusy)
    });
}

fn poll(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !done() {
        if started.elapsed() > limit {
            return false;
        }
        std::thread::sleep(POLL);
    }
    true
}

/// Compares piece by piece, to keep the agent small.
fn same_content(one: &Path, other: &Path) -> io::Result<bool> {
    let open = |path| File::open(path).map(|file| BufReader::with_capacity(1 << 16, file));
    let (mut one, mut other) = (open(one)?, open(other)?);
    loop {
        let (left, right) = (one.fill_buf()?, other.fill_buf()?);
        let length = left.len().min(right.len());
        if length == 0 || left[..length] != right[..length] {
            return Ok(left.is_empty() && right.is_empty());
        }
        one.consume(length);
        other.consume(length);
    }
}
