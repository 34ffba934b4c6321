//! Files that other programs may own, change or remove.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::Path;

/// A config is a few KiB. A cache file also holds its pod's annotations, of up to 256 KiB.
const MAX_BYTES: u64 = 1 << 20;

/// Reads a regular UTF-8 file of bounded size. Opening a pipe of the same name would block.
pub fn read_text(path: &Path) -> io::Result<String> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    if metadata.len() > MAX_BYTES {
        return Err(io::Error::other("larger than 1 MiB"));
    }
    io::read_to_string(File::open(path)?.take(MAX_BYTES))
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
