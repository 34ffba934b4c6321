//! Records of wanted state, which die with the boot, and the lock that their writers share.

pub mod file;

use std::collections::HashSet;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use self::file::if_present;

/// The format of a record's file.
const VERSION: u32 = 1;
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
        let file = file::open_lock(&path).map_err(at(&path))?;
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
        let bytes = file::read(&path).transpose();
        (bytes.map(|bytes| parse(&bytes?)).transpose()).map_err(at(&path))
    }

    pub fn write<T: Serialize>(&self, name: &str, record: &T) -> Result<()> {
        let folder = self.records_folder();
        let (draft, path) = (folder.join(hidden(name)), folder.join(name));
        let version = VERSION;
        serde_json::to_vec(&Versioned { version, record })
            .map_err(io::Error::from)
            .and_then(|bytes| file::replace(&path, &draft, file::PRIVATE, &bytes))
            .map_err(at(&path))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.records_folder().join(name);
        file::remove(&path).map_err(at(&path))
    }

    /// Takes a record out of the list, and keeps it for [`Self::read_retired`].
    pub fn retire(&self, name: &str) -> Result<()> {
        let path = self.records_folder().join(name);
        let renamed = file::rename(&path, &path.with_file_name(hidden(name)));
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
        let mut options = OpenOptions::new();
        options.append(true).create(true).mode(file::PRIVATE);
        let mut log = file::open(&path, &options).map_err(at(&path))?;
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

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let cause = match serde_json::from_slice(bytes) {
        Ok(Versioned {
            version: VERSION,
            record,
        }) => return Ok(record),
        other => other.err(),
    };
    // Another format's record need not have this one's shape.
    let Versioned::<Option<IgnoredAny>> { version, .. } = serde_json::from_slice(bytes)?;
    Err(match cause.filter(|_| version == VERSION) {
        Some(cause) => cause.into(),
        None => io::Error::other(format!("format {version} is unknown")),
    })
}

fn hidden(name: &str) -> String {
    format!(".{name}")
}

fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error {
        path: path.to_owned(),
        cause,
    }
}
