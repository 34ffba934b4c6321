//! Changes to the files directly inside some folders, which need not exist.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use nix::poll::{PollFd, PollFlags};

/// A write in place counts when it is closed, so that readers rarely meet half a file.
const EVENTS: WatchMask = WatchMask::CREATE
    .union(WatchMask::CLOSE_WRITE)
    .union(WatchMask::ATTRIB)
    .union(WatchMask::MOVE)
    .union(WatchMask::DELETE)
    .union(WatchMask::DELETE_SELF)
    .union(WatchMask::MOVE_SELF)
    .union(WatchMask::ONLYDIR);

/// Reads per drain, so that a storm cannot keep the caller here.
const MAX_READS: usize = 64;

struct Watch {
    descriptor: WatchDescriptor,
    /// Set when this is the nearest ancestor of a missing folder: the next name on the way.
    awaited: Option<OsString>,
}

/// Watches folders, or the nearest ancestor of each that is missing.
#[derive(Default)]
pub struct Folders {
    inotify: Option<Inotify>,
    watches: Vec<Watch>,
}

impl Folders {
    /// Watches exactly `folders`, as they are now. Call it before every look at them.
    ///
    /// Returns whether a watch is new, in which case earlier changes there went unseen. After an
    /// error, such as exhausted inotify limits, the caller must poll.
    pub fn watch(&mut self, folders: &[PathBuf]) -> io::Result<bool> {
        let inotify = match &mut self.inotify {
            Some(inotify) => inotify,
            None if folders.is_empty() => return Ok(false),
            none => none.insert(Inotify::init()?),
        };
        let mut failure = None;
        let mut watches = Vec::new();
        for folder in folders {
            match nearest(inotify, folder) {
                Ok(watch) => watches.push(watch),
                Err(error) => failure = Some(error),
            }
        }
        let holds = |list: &[Watch], watch: &Watch| {
            list.iter().any(|held| held.descriptor == watch.descriptor)
        };
        let fresh = watches.iter().any(|watch| !holds(&self.watches, watch));
        for stale in self.watches.iter().filter(|old| !holds(&watches, old)) {
            // The kernel has already dropped the watch of a deleted folder.
            let _ = inotify.watches().remove(stale.descriptor.clone());
        }
        self.watches = watches;
        failure.map_or(Ok(fresh), Err)
    }

    pub fn descriptor(&self) -> Option<PollFd<'_>> {
        let inotify = self.inotify.as_ref()?;
        Some(PollFd::new(inotify.as_fd(), PollFlags::POLLIN))
    }

    /// Empties the queue, and says whether to look again.
    pub fn drain(&mut self) -> bool {
        let Some(inotify) = &mut self.inotify else {
            return false;
        };
        let mut buffer = [0; 4096];
        let mut changed = false;
        for _ in 0..MAX_READS {
            let events = match inotify.read_events(&mut buffer) {
                Ok(events) => events,
                Err(error) => return changed || error.kind() != ErrorKind::WouldBlock,
            };
            for event in events {
                let concerns = |watch: &Watch| match (&watch.awaited, event.name) {
                    _ if watch.descriptor != event.wd => false,
                    (Some(awaited), Some(name)) => awaited == name,
                    _ => true,
                };
                changed |=
                    event.mask.contains(EventMask::Q_OVERFLOW) || self.watches.iter().any(concerns);
            }
        }
        changed
    }
}

fn nearest(inotify: &Inotify, folder: &Path) -> io::Result<Watch> {
    let folder = std::path::absolute(folder)?;
    let mut child: Option<&Path> = None;
    for ancestor in folder.ancestors() {
        match inotify.watches().add(ancestor, EVENTS) {
            // The child appeared before its parent was watched.
            Ok(_) if child.is_some_and(Path::is_dir) => return nearest(inotify, &folder),
            Ok(descriptor) => {
                return Ok(Watch {
                    descriptor,
                    awaited: child.and_then(Path::file_name).map(ToOwned::to_owned),
                });
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                child = Some(ancestor);
            }
            Err(error) => return Err(error),
        }
    }
    Err(ErrorKind::NotFound.into())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn follows_a_folder_that_appears_goes_and_returns() {
        let root = tempfile::tempdir().unwrap();
        let wanted = [root.path().join("cni/net.d")];
        let mut folders = Folders::default();
        for _ in 0..2 {
            assert!(folders.watch(&wanted).unwrap());
            fs::write(root.path().join("unrelated"), "").unwrap();
            assert!(!folders.drain());

            fs::create_dir_all(&wanted[0]).unwrap();
            assert!(folders.drain());
            assert!(folders.watch(&wanted).unwrap());
            assert!(!folders.watch(&wanted).unwrap());
            fs::write(wanted[0].join("10-a.conflist"), "{}").unwrap();
            assert!(folders.drain());
            assert!(!folders.drain());

            fs::remove_dir_all(root.path().join("cni")).unwrap();
            assert!(folders.drain());
        }
    }
}
