//! A file in the state folder, which may be full or read-only, and may hold anything.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use berth_conflist::file::{self, MAX_CALL_MIB};
use nix::libc::{O_CREAT, O_NONBLOCK};

/// More than the record of the largest call.
const MAX_MIB: u64 = 2 * MAX_CALL_MIB;
/// For a file that only root may open.
pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

pub fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    if_present(file::read(path, MAX_MIB))
}

/// Writes `draft` and renames it. Not synced: what it describes would not outlive a power cut either.
pub fn replace(path: &Path, draft: &Path, mode: u32, bytes: &[u8]) -> io::Result<()> {
    let mut options = OpenOptions::new();
    options.write(true).create_new(true).mode(mode);
    let written = displacing(draft, || open(draft, &options))
        .and_then(|mut file| file.write_all(bytes))
        .and_then(|()| rename(draft, path));
    if written.is_err() {
        let _ = remove(draft);
    }
    written
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    displacing(to, || fs::rename(from, to))
}

/// Removes whatever is there.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::IsADirectory => fs::remove_dir_all(path),
        // On a read-only mount even removing nothing fails.
        Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem && !path.exists() => Ok(()),
        removed => if_present(removed).map(drop),
    }
}

/// Opens a file to lock. Not for writing, which a read-only mount would refuse.
pub fn open_lock(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).custom_flags(O_CREAT | O_NONBLOCK);
    open(path, options.mode(PRIVATE))
}

/// Makes the file's folder if need be.
pub(super) fn open(path: &Path, options: &OpenOptions) -> io::Result<File> {
    match (options.open(path), path.parent()) {
        (Err(error), Some(folder)) if error.kind() == ErrorKind::NotFound => {
            (DirBuilder::new().recursive(true).mode(0o755).create(folder))
                .and_then(|()| options.open(path))
        }
        (opened, _) => opened,
    }
}

pub(super) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Runs `make` again, if what was at `path` stood in its way.
fn displacing<T>(path: &Path, make: impl Fn() -> io::Result<T>) -> io::Result<T> {
    make().or_else(|error| match error.kind() {
        ErrorKind::AlreadyExists | ErrorKind::IsADirectory => remove(path).and_then(|()| make()),
        _ => Err(error),
    })
}
