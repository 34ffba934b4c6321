//! A machine's root file system: a folder that survives reboots, and the mounts of one boot.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_tests::files;
use berth_tests::isolate::{BIN, TOOLS, bind};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use nix::unistd::{chdir, pivot_root};

use super::SHARED;
use super::cgroup::Hierarchy;

/// Settings of the whole kernel, with the values that kubelet insists on. It sees plain files.
const MASKED: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

const DEVICES: [(&str, u64, u64); 7] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("kmsg", 1, 11),
    ("tty", 5, 0),
];

const NONE: Option<&str> = None;

pub(super) struct Root(pub PathBuf);

impl Root {
    /// Empties the folder and lays out a newly installed system.
    pub fn format(&self, hostname: &str) -> Result<()> {
        if self.0.exists() {
            fs::remove_dir_all(&self.0)?;
        }
        for folder in [
            "etc/cni/net.d",
            "opt/cni/bin",
            "var/lib",
            "var/log",
            "root",
            "tmp",
            "proc",
        ] {
            self.folder(folder)?;
        }
        for name in ["bin", "sbin", "lib", "lib64"] {
            symlink(format!("usr/{name}"), self.0.join(name))?;
        }
        symlink("../run", self.0.join("var/run"))?;
        for name in ["ld.so.cache", "protocols", "services", "os-release"] {
            fs::copy(Path::new("/etc").join(name), self.0.join("etc").join(name))
                .with_context(|| format!("copying /etc/{name}"))?;
        }
        for (name, text) in [
            ("passwd", "root:x:0:0::/root:/bin/sh\n".into()),
            ("group", "root:x:0:\n".into()),
            ("hosts", format!("127.0.0.1 localhost {hostname}\n")),
            ("resolv.conf", String::new()),
            ("machine-id", uuid()?.replace('-', "")),
        ] {
            files::write(self.0.join("etc").join(name), text);
        }
        Ok(())
    }

    /// Mounts what needs no process of the machine's. The caller is in its new namespaces.
    pub fn mount_early(&self) -> Result<()> {
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
        bind(&self.0, &self.0);
        self.mount("tmpfs", "run", MsFlags::empty(), "mode=755")?;
        self.mount("sysfs", "sys", MsFlags::MS_RDONLY, "")?;
        for folder in ["/usr", "/etc/alternatives", BIN, TOOLS, SHARED] {
            bind_read_only(Path::new(folder), &self.folder(&folder[1..])?)?;
        }
        self.mount_devices()
    }

    fn mount_devices(&self) -> Result<()> {
        let dev = self.mount("tmpfs", "dev", MsFlags::empty(), "mode=755")?;
        for (name, major, minor) in DEVICES {
            let path = dev.join(name);
            mknod(&path, SFlag::S_IFCHR, Mode::empty(), makedev(major, minor))?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o666))?;
        }
        self.mount(
            "devpts",
            "dev/pts",
            MsFlags::empty(),
            "newinstance,ptmxmode=666",
        )?;
        self.folder("dev/shm")?;
        for (name, target) in [
            ("ptmx", "pts/ptmx"),
            ("fd", "/proc/self/fd"),
            ("stdin", "fd/0"),
            ("stdout", "fd/1"),
            ("stderr", "fd/2"),
        ] {
            symlink(target, dev.join(name))?;
        }
        Ok(())
    }

    /// The caller is in the machine's cgroup namespace, so each mount shows only its own cgroups.
    pub fn mount_cgroups(&self, hierarchies: &[Hierarchy]) -> Result<()> {
        let top = self.mount("tmpfs", "sys/fs/cgroup", MsFlags::empty(), "mode=755")?;
        for hierarchy in hierarchies {
            let (folder, controllers) = (hierarchy.folder(), hierarchy.controllers.as_str());
            let kind = if controllers.is_empty() {
                "cgroup2"
            } else {
                "cgroup"
            };
            self.mount(
                kind,
                &format!("sys/fs/cgroup/{folder}"),
                MsFlags::empty(),
                controllers,
            )?;
            for name in folder.split(',').filter(|name| *name != folder) {
                symlink(folder, top.join(name))?;
            }
        }
        Ok(())
    }

    /// Keeps the machine from changing the real kernel's settings, and gives it a new boot id.
    pub fn mask_sysctls(&self) -> Result<()> {
        let sysctls = self.0.join("proc/sys");
        for part in ["fs", "kernel", "vm"] {
            bind_read_only(&sysctls.join(part), &sysctls.join(part))?;
        }
        let boot_id = uuid()?;
        for (key, value) in MASKED
            .into_iter()
            .chain([("kernel/random/boot_id", boot_id.trim())])
        {
            let mask = self.0.join("run/masks").join(key);
            files::write(&mask, format!("{value}\n"));
            bind(mask, sysctls.join(key));
        }
        Ok(())
    }

    /// Makes the folder the root of every process in the caller's mount namespace.
    pub fn pivot(&self) -> Result<()> {
        let old = File::open("/")?;
        chdir(&self.0)?;
        pivot_root(".", ".")?;
        nix::unistd::fchdir(old)?;
        umount2(".", MntFlags::MNT_DETACH)?;
        chdir("/")?;
        Ok(mount(
            NONE,
            "/",
            NONE,
            MsFlags::MS_REC | MsFlags::MS_SHARED,
            NONE,
        )?)
    }

    fn folder(&self, relative: &str) -> Result<PathBuf> {
        let path = self.0.join(relative);
        fs::create_dir_all(&path).with_context(|| format!("making {}", path.display()))?;
        Ok(path)
    }

    fn mount(&self, kind: &str, relative: &str, flags: MsFlags, options: &str) -> Result<PathBuf> {
        let target = self.folder(relative)?;
        mount(Some(kind), &target, Some(kind), flags, Some(options))
            .with_context(|| format!("mounting {kind} on /{relative}"))?;
        Ok(target)
    }
}

fn bind_read_only(source: &Path, target: &Path) -> Result<()> {
    mount(
        Some(source),
        target,
        NONE,
        MsFlags::MS_BIND | MsFlags::MS_REC,
        NONE,
    )?;
    let flags = MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY;
    Ok(mount(NONE, target, NONE, flags, NONE)?)
}

pub(crate) fn uuid() -> Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/uuid")?)
}
