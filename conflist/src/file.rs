//! Files that other programs may own, change or remove.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::Path;

/// A config has room for the most routes that an entry takes.
pub const MAX_CONFIG_MIB: u64 = 2;
/// A call, and its record in a runtime's cache, has room for the most mappings that an entry takes.
pub const MAX_CALL_MIB: u64 = 16;

/// Reads a regular file of bounded size. Opening a pipe of the same name would block.
pub fn read(path: &Path, mebibytes: u64) -> io::Result<Vec<u8>> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    check_size(metadata.len(), mebibytes)?;
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    File::open(path)?
        .take((mebibytes << 20) + 1)
        .read_to_end(&mut bytes)?;
    check_size(bytes.len() as u64, mebibytes)?;
    Ok(bytes)
}

pub(crate) fn check_size(bytes: u64, mebibytes: u64) -> io::Result<()> {
    if bytes > mebibytes << 20 {
        let excess = format!("larger than the limit of {mebibytes} MiB");
        return Err(io::Error::new(ErrorKind::FileTooLarge, excess));
    }
    Ok(())
}

/// A config in a format that requires UTF-8.
pub fn read_text(path: &Path) -> io::Result<String> {
    String::from_utf8(read(path, MAX_CONFIG_MIB)?)
        .map_err(|error| io::Error::other(format!("not UTF-8 text ({error}); save it as UTF-8")))
}

/// Another program's settings, whose comments may be in any encoding. Empty if unreadable.
pub fn read_lossy(path: impl AsRef<Path>) -> String {
    let bytes = read(path.as_ref(), MAX_CONFIG_MIB).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    text.trim_start_matches('\u{feff}').to_owned()
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
