//! Records of wanted state, which die with the boot, and the lock that their writers share.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use berth_conflist::file::{self, remove_if_present};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The format of a record's file.
const VERSION: u32 = 1;
/// More than the largest call makes.
const MAX_RECORD_MIB: u64 = 2 * file::MAX_CALL_MIB;
/// Far longer than any writer needs, so the lock is given up on only if its holder is frozen.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);
/// Each of the two logs holds about 4,000 names.
const LOG_BYTES: u64 = 64 * 1024;

const RECORDS: &str = "attachments";
const LOCK: &str = "lock";
const LOGS: [&str; 2] = ["released", "released.old"];

#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub cause: io::Error,
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug)]
pub struct Store {
    folder: PathBuf,
}

/// The node lock, held until dropped or until the process dies.
pub struct Lock(#[expect(dead_code, reason = "closing the file releases the lock")] File);

/// Differs whenever a record has been written again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp(u64, i64, i64);

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    record: T,
}

impl Store {
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
        }
    }

    pub fn records_folder(&self) -> PathBuf {
        self.folder.join(RECORDS)
    }

    pub fn lock(&self) -> Result<Lock> {
        let path = self.folder.join(LOCK);
        let file = create(&path, OpenOptions::new().append(true))?;
        if file.try_lock().is_ok() {
            return Ok(Lock(file));
        }
        // flock has no time limit of its own, and polling would cost a burst its speed.
        let (sender, receiver) = mpsc::channel();
        let wait = move || sender.send(file.lock().map(|()| Lock(file)));
        let locked = thread::Builder::new().spawn(wait).and_then(|_| {
            let frozen = |_| io::Error::new(ErrorKind::TimedOut, "its holder does not let go");
            receiver.recv_timeout(LOCK_PATIENCE).map_err(frozen)?
        });
        locked.map_err(at(&path))
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.records_folder().join(name);
        let Some(bytes) = if_present(file::read(&path, MAX_RECORD_MIB)).map_err(at(&path))? else {
            return Ok(None);
        };
        let read = match serde_json::from_slice(&bytes) {
            Ok(Versioned {
                version: VERSION,
                record,
            }) => Ok(Some(record)),
            Ok(Versioned { version, .. }) => {
                Err(io::Error::other(format!("format {version} is unknown")))
            }
            Err(error) => Err(error.into()),
        };
        read.map_err(at(&path))
    }

    /// Atomic, and not synced: what a record describes would not outlive a power cut either.
    pub fn write<T: Serialize>(&self, name: &str, record: &T) -> Result<()> {
        let folder = self.records_folder();
        let (draft, path) = (folder.join(hidden(name)), folder.join(name));
        let mut file = create(&draft, OpenOptions::new().write(true).truncate(true))?;
        let written = serde_json::to_vec(&Versioned {
            version: VERSION,
            record,
        })
        .map_err(io::Error::from)
        .and_then(|bytes| file.write_all(&bytes))
        .and_then(|()| fs::rename(&draft, &path));
        if written.is_err() {
            let _ = fs::remove_file(&draft);
        }
        written.map_err(at(&path))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.records_folder().join(name);
        remove_if_present(&path).map_err(at(&path))
    }

    /// Takes a record out of the list, and keeps it for [`Self::read_retired`].
    pub fn retire(&self, name: &str) -> Result<()> {
        let path = self.records_folder().join(name);
        let renamed = fs::rename(&path, path.with_file_name(hidden(name)));
        if_present(renamed).map(drop).map_err(at(&path))
    }

    /// `None` too for the draft that a killed writer left in the same place.
    pub fn read_retired<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        self.read(&hidden(name)).ok()?
    }

    pub fn remove_retired(&self, name: &str) -> Result<()> {
        self.remove(&hidden(name))
    }

    pub fn list(&self) -> Result<Vec<(String, Stamp)>> {
        let folder = self.records_folder();
        let mut records = Vec::new();
        for entry in if_present(fs::read_dir(&folder))
            .map_err(at(&folder))?
            .into_iter()
            .flatten()
        {
            let entry = entry.map_err(at(&folder))?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if let Some(file) = entry.metadata().ok().filter(|_| !name.starts_with('.')) {
                records.push((name, Stamp(file.ino(), file.ctime(), file.ctime_nsec())));
            }
        }
        Ok(records)
    }

    /// Remembers a DEL. The runtime's cache lists the pod until the whole chain's DEL is done, and
    /// without this the agent would adopt it again. The logs are bounded, agent or no agent.
    pub fn note_released(&self, name: &str) -> Result<()> {
        let [path, old] = LOGS.map(|log| self.folder.join(log));
        let mut log = create(&path, OpenOptions::new().append(true))?;
        let noted = log
            .write_all(format!("{name}\n").as_bytes())
            .and_then(|()| match log.metadata()?.len() > LOG_BYTES {
                true => fs::rename(&path, old),
                false => Ok(()),
            });
        noted.map_err(at(&path))
    }

    pub fn released(&self) -> Result<HashSet<String>> {
        let mut names = HashSet::new();
        for path in LOGS.map(|log| self.folder.join(log)) {
            let log = if_present(fs::read(&path))
                .map_err(at(&path))?
                .unwrap_or_default();
            names.extend(String::from_utf8_lossy(&log).lines().map(str::to_owned));
        }
        Ok(names)
    }
}

fn hidden(name: &str) -> String {
    format!(".{name}")
}

/// Opens a file that only root can, so that nobody else can hold the lock.
fn create(path: &Path, options: &mut OpenOptions) -> Result<File> {
    let options = options.create(true).mode(0o600);
    let opened = match (options.open(path), path.parent()) {
        (Err(error), Some(folder)) if error.kind() == ErrorKind::NotFound => {
            (DirBuilder::new().recursive(true).mode(0o755).create(folder))
                .and_then(|()| options.open(path))
        }
        (opened, _) => opened,
    };
    opened.map_err(at(path))
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error {
        path: path.to_owned(),
        cause,
    }
}
