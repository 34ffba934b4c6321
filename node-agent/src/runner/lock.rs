//! One agent, or one `install` or `uninstall`, per node.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
use berth_dataplane::{STATE_DIR, store};

/// Held until dropped, or until the process ends in any way.
pub struct InstanceLock {
    file: File,
    path: PathBuf,
}

impl InstanceLock {
    /// Its name in the state folder.
    pub const FILE: &str = "agent.lock";

    pub fn take() -> anyhow::Result<Self> {
        let path = Path::new(STATE_DIR).join(Self::FILE);
        let failed = |error: io::Error| {
            let hint = match error.kind() {
                ErrorKind::PermissionDenied => " (berth-agent must run as root)",
                _ => "",
            };
            anyhow!(error).context(format!("cannot lock {}{hint}", path.display()))
        };
        loop {
            let file = store::file::open_lock(&path).map_err(failed)?;
            match file.try_lock() {
                Ok(()) if is_at(&file, &path) => return Ok(Self { file, path }),
                // The last holder removed the file between the open and the lock.
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => bail!(
                    "another berth-agent is running on this node (it holds {}); \
                     stop it first, or change its mode",
                    path.display()
                ),
                Err(TryLockError::Error(error)) => return Err(failed(error)),
            }
        }
    }

    /// Takes the lock again if someone has deleted its file.
    pub fn renew(&mut self) -> anyhow::Result<()> {
        if !is_at(&self.file, &self.path) {
            match Self::take() {
                // Where the file cannot be made, no rival can make it either.
                Err(error) if error.is::<io::Error>() => tracing::debug!("{error:#}"),
                taken => *self = taken?,
            }
        }
        Ok(())
    }
}

impl Drop for InstanceLock {
    fn drop(&mut self) {
        // A file that stays locks nothing, and the folder goes only if it is empty.
        if is_at(&self.file, &self.path) {
            let _ = fs::remove_file(&self.path);
            let _ = fs::remove_dir(STATE_DIR);
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    matches!(
        (file.metadata().map(identity), fs::metadata(path).map(identity)),
        (Ok(held), Ok(named)) if held == named
    )
}
