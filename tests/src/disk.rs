//! A folder on a file system of its own, which can be made to refuse writes.

use nix::mount::{MsFlags, mount};
use nix::sys::statvfs::statvfs;

use crate::poll::eventually;
use crate::{files, isolate};

const ROOMY: &str = "size=1g,nr_inodes=100k";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskFault {
    NoBytes,
    NoInodes,
    ReadOnly,
}

impl DiskFault {
    pub const ALL: [Self; 3] = [Self::NoBytes, Self::NoInodes, Self::ReadOnly];

    /// How the system words it.
    pub fn cause(self) -> &'static str {
        match self {
            Self::NoBytes | Self::NoInodes => "No space left on device",
            Self::ReadOnly => "Read-only file system",
        }
    }
}

pub struct Disk(&'static str);

impl Disk {
    pub fn mount(folder: &'static str) -> Self {
        std::fs::create_dir_all(folder).expect("making a mount point");
        isolate::mount_new("tmpfs", folder, ROOMY);
        // To tmpfs a size of nothing means no limit.
        files::write(format!("{folder}/.ballast"), "ballast");
        Self(folder)
    }

    /// A full disk shrinks to what it holds, so whatever is then deleted makes room.
    #[track_caller]
    pub fn fail(&self, fault: DiskFault) {
        println!("{} fails: {fault:?}", self.0);
        // The kernel refuses while a write is under way.
        eventually(|| {
            let used = statvfs(self.0)?;
            let (flags, options) = match fault {
                DiskFault::NoBytes => {
                    let blocks = used.blocks() - used.blocks_free();
                    (MsFlags::empty(), format!("nr_blocks={blocks}"))
                }
                DiskFault::NoInodes => {
                    let inodes = used.files() - used.files_free();
                    (MsFlags::empty(), format!("nr_inodes={inodes}"))
                }
                DiskFault::ReadOnly => (MsFlags::MS_RDONLY, String::new()),
            };
            Ok(self.remount(flags, &options)?)
        });
    }

    /// Ends the fault, which raises no event.
    pub fn mend(&self) {
        (self.remount(MsFlags::empty(), ROOMY)).expect("mending a disk");
    }

    fn remount(&self, flags: MsFlags, options: &str) -> nix::Result<()> {
        let (none, flags) = (None::<&str>, flags | MsFlags::MS_REMOUNT);
        mount(none, self.0, none, flags, Some(options))
    }
}
