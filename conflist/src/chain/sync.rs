//! The only code that changes the config folder.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;

use super::derive::Settings;
use super::draft::Edit;
use super::folder::{self, Folder};
use super::mark::{self, DerivedFrom};
use super::plan::plan;
use super::{DERIVED, TEMPORARY};
use crate::file::{self, remove_if_present};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error("another process holds the lock on {}", .0.display())]
    Busy(PathBuf),
    /// Read the folder again, and plan again.
    #[error("{} changed while berth was editing it", .0.display())]
    Changed(PathBuf),
}

impl Error {
    pub(super) fn io(action: &'static str, path: &Path, cause: io::Error) -> Self {
        Self::Io {
            action,
            path: path.to_owned(),
            cause,
        }
    }
}

/// The right to change a config folder. The lock is on the folder itself, so it leaves no file and
/// holds between an agent and a plugin that see the folder under different paths.
pub struct Writer {
    path: PathBuf,
    folder: File,
}

impl Writer {
    pub fn lock(path: &Path, patience: Duration) -> Result<Self, Error> {
        let folder = File::open(path).map_err(|error| Error::io("open", path, error))?;
        let started = Instant::now();
        loop {
            match folder.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(Error::io("lock", path, error)),
                Err(TryLockError::WouldBlock) if started.elapsed() >= patience => {
                    return Err(Error::Busy(path.to_owned()));
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
            }
        }
        Ok(Self {
            path: path.to_owned(),
            folder,
        })
    }

    /// Makes the edits in order. Each is atomic, and on disk before the next begins.
    pub fn apply(&self, edits: &[Edit]) -> Result<(), Error> {
        for edit in edits {
            let outcome = self.apply_one(edit);
            if outcome.is_err() {
                // If this fails too, the next write or the removal takes the file.
                let _ = fs::remove_file(self.path.join(TEMPORARY));
            }
            outcome?;
        }
        Ok(())
    }

    fn apply_one(&self, edit: &Edit) -> Result<(), Error> {
        let path = self.path.join(&edit.file);
        let temporary = self.path.join(TEMPORARY);
        let action = edit.after.as_ref().map_or("remove", |_| "write");
        let failed = |error| Error::io(action, &path, error);
        if let Some(text) = &edit.after {
            match stage(&temporary, text, &self.path.join(&edit.like)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    return Err(Error::Changed(self.path.join(&edit.like)));
                }
                staged => staged.map_err(failed)?,
            }
        }
        // Other programs take no lock. Looking just before the rename keeps the window tiny.
        if edit.file != TEMPORARY && file::read_text(&path).ok() != edit.before {
            return Err(Error::Changed(path));
        }
        match edit.after {
            Some(_) => fs::rename(&temporary, &path),
            None => remove_if_present(&path),
        }
        .and_then(|()| self.folder.sync_all())
        .map_err(failed)
    }
}

/// Writes `text` to disk at `path`, with the owner and mode of the file `like`.
fn stage(path: &Path, text: &str, like: &Path) -> io::Result<()> {
    let like = fs::metadata(like)?;
    remove_if_present(path)?;
    let mut options = OpenOptions::new();
    let mut file = options
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    file.write_all(text.as_bytes())?;
    file.set_permissions(like.permissions())?;
    // Without CAP_CHOWN the file stays root's, and runtimes read it as root.
    let _ = fchown(&file, Some(like.uid()), Some(like.gid()));
    file.sync_all()
}

/// Brings berth's file up to date if the `derivedFrom` of a running plugin shows that it is not.
///
/// When it is, this lists the folder and reads the source. It never waits and never fails: the
/// next call or the agent tries again. It never brings back a file that was removed.
pub fn refresh(derived_from: &Value) {
    if let Ok(note) = DerivedFrom::deserialize(derived_from)
        && note.version == mark::VERSION
        && note.file.is_absolute()
        && !is_fresh(&note)
    {
        resync(note.folder());
    }
}

fn is_fresh(note: &DerivedFrom) -> bool {
    let names = folder::names(note.folder()).unwrap_or_default();
    let source = names.iter().find(|name| {
        folder::is_config(name) && *name != DERIVED && !name.starts_with("00-multus.")
    });
    source.is_some_and(|name| name == note.source())
        && file::read_text(&note.file)
            .ok()
            .and_then(|text| serde_json::from_str(&text).ok())
            .is_some_and(|source| mark::digest(&source) == note.digest)
}

fn resync(path: &Path) -> Option<()> {
    let writer = Writer::lock(path, Duration::ZERO).ok()?;
    let folder = Folder::read(path).ok()?;
    // The file, not the caller's entry, which a runtime may have cached long ago.
    let settings = Settings::of(folder.ours()?.network())?;
    writer.apply(&plan(&folder, &settings).edits).ok()
}
