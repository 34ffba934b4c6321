//! Moves files aside instead of deleting them.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Context;

use super::Cni;

const FOLDER: &str = "/var/lib/berth/backup";

/// A folder under which files keep their paths. It is made with the first of them.
pub struct Backup {
    pub folder: PathBuf,
}

impl Backup {
    pub fn new(cni: Cni) -> Self {
        let now = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        Self {
            folder: Path::new(FOLDER).join(format!("{cni}-{}", now.replace(':', ""))),
        }
    }

    /// Moves a file, or the files below a folder. The folder stays, as a pod may have it mounted.
    pub fn take(&self, path: &Path) -> anyhow::Result<()> {
        let (files, folders) =
            contents(path).with_context(|| format!("cannot read {}", path.display()))?;
        for file in files {
            self.take_file(&file).with_context(|| {
                format!(
                    "cannot move {} to {}",
                    file.display(),
                    self.folder.display()
                )
            })?;
        }
        // One that holds a mount point stays.
        folders
            .iter()
            .skip(1)
            .rev()
            .for_each(|folder| _ = fs::remove_dir(folder));
        Ok(())
    }

    fn take_file(&self, file: &Path) -> io::Result<()> {
        let copy = self.folder.join(file.strip_prefix("/").unwrap_or(file));
        // Some of these files are credentials.
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(copy.parent().unwrap_or(&self.folder))?;
        match fs::rename(file, &copy) {
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
            moved => return moved,
        }
        let kind = fs::symlink_metadata(file)?.file_type();
        if kind.is_symlink() {
            symlink(fs::read_link(file)?, &copy)?;
        } else if kind.is_file() {
            fs::copy(file, &copy)?;
            File::open(&copy)?.sync_all()?;
        }
        // A dead daemon's socket or pipe holds nothing to keep.
        fs::remove_file(file)
    }
}

/// The files at or below `top`, and the folders, parents first. Links are not followed, nor are
/// mounts: Calico mounts the whole cgroup tree below its own folder.
pub fn contents(top: &Path) -> io::Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let device = match fs::symlink_metadata(top) {
        Ok(found) if found.is_dir() => found.dev(),
        Ok(_) => return Ok((vec![top.to_owned()], Vec::new())),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Default::default()),
        Err(error) => return Err(error),
    };
    let mounts = fs::read_to_string("/proc/thread-self/mounts")?;
    let is_mounted = |path: &Path| {
        mounts
            .lines()
            .any(|line| line.split(' ').nth(1).map(Path::new) == Some(path))
    };
    let (mut files, mut folders, mut next) = (Vec::new(), vec![top.to_owned()], 0);
    while let Some(folder) = folders.get(next) {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if !entry.file_type()?.is_dir() {
                files.push(entry.path());
            } else if entry.metadata()?.dev() == device && !is_mounted(&entry.path()) {
                folders.push(entry.path());
            }
        }
        next += 1;
    }
    Ok((files, folders))
}
