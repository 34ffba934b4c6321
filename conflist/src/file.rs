//! Files that other programs may own, change or remove.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::Path;

/// A config is a few KiB.
const MAX_CONFIG_MIB: u64 = 1;
/// A call, and its record in a runtime's cache, has room for the most mappings that an entry takes.
pub const MAX_CALL_MIB: u64 = 16;

/// Reads a regular UTF-8 file of bounded size. Opening a pipe of the same name would block.
pub fn read_text(path: &Path) -> io::Result<String> {
    read_text_up_to(path, MAX_CONFIG_MIB)
}

pub fn read_text_up_to(path: &Path, mebibytes: u64) -> io::Result<String> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    if metadata.len() > mebibytes << 20 {
        return Err(io::Error::other(format!("larger than {mebibytes} MiB")));
    }
    io::read_to_string(File::open(path)?.take(mebibytes << 20))
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
