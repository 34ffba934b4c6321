//! The kernel's modules, and the settings that pod traffic depends on.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::files_in;

#[derive(Clone, Debug, PartialEq)]
pub enum Module {
    /// Loaded or built in.
    Present,
    /// The kernel loads it when it is first needed.
    Loadable,
    /// Why it cannot be loaded.
    Missing(String),
}

#[derive(Debug, Default)]
pub struct Modules {
    /// The running kernel's folder of modules.
    folder: PathBuf,
    present: HashSet<String>,
    installed: HashSet<String>,
    /// Modules that a modprobe rule turns off, with its file.
    blocked: BTreeMap<String, PathBuf>,
    locked: bool,
}

impl Modules {
    pub fn read() -> io::Result<Self> {
        let release = nix::sys::utsname::uname()?.release().to_owned();
        let folder = Path::new("/lib/modules").join(release);
        let names = |file: &str| {
            let path = folder.join(file);
            let list = fs::read_to_string(&path).map_err(|error| {
                io::Error::new(
                    error.kind(),
                    format!("cannot read {}: {error}", path.display()),
                )
            })?;
            io::Result::Ok(list.lines().filter_map(module_name).collect::<HashSet<_>>())
        };
        let (mut present, installed) = (names("modules.builtin")?, names("modules.dep")?);
        // A kernel built without module support has no such file.
        let loaded = fs::read_to_string("/proc/modules").unwrap_or_default();
        present.extend(
            loaded
                .lines()
                .filter_map(|line| line.split(' ').next())
                .map(str::to_owned),
        );
        let mut blocked = BTreeMap::new();
        for file in ["/lib", "/run", "/etc"]
            .iter()
            .flat_map(|top| files_in(format!("{top}/modprobe.d"), "conf"))
        {
            let rules = berth_conflist::file::read_lossy(&file);
            blocked.extend(
                rules
                    .lines()
                    .filter_map(blocks)
                    .map(|name| (name, file.clone())),
            );
        }
        Ok(Self {
            folder,
            present,
            installed,
            blocked,
            locked: setting("kernel/modules_disabled") == Some(1),
        })
    }

    pub fn get(&self, name: &str) -> Module {
        if self.present.contains(name) {
            Module::Present
        } else if !self.installed.contains(name) {
            Module::Missing(format!("it is not in {}", self.folder.display()))
        } else if let Some(file) = self.blocked.get(name) {
            Module::Missing(format!("{} turns it off", file.display()))
        } else if self.locked {
            Module::Missing("it is not loaded, and kernel.modules_disabled is 1".to_owned())
        } else {
            Module::Loadable
        }
    }
}

/// Whether asking the kernel about something that the module `name` provides would load it.
pub fn would_load(name: &str) -> bool {
    Modules::read().is_ok_and(|modules| modules.get(name) == Module::Loadable)
}

/// `nf_nat` from `kernel/net/netfilter/nf_nat.ko.xz: its dependencies`.
fn module_name(line: &str) -> Option<String> {
    let file = line.split(':').next()?.rsplit('/').next()?;
    Some(file.split_once(".ko")?.0.replace('-', "_"))
}

/// The module that a line such as `install sctp /bin/false` keeps from loading.
fn blocks(line: &str) -> Option<String> {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["install", name, command, ..]
            if command.ends_with("/true") || command.ends_with("/false") =>
        {
            Some(name.replace('-', "_"))
        }
        _ => None,
    }
}

/// A numeric sysctl, by its path under `/proc/sys`; `None` if this kernel does not have it.
pub fn setting(path: &str) -> Option<u64> {
    fs::read_to_string(Path::new("/proc/sys").join(path))
        .ok()?
        .trim()
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_module_lists() {
        assert_eq!(
            module_name("kernel/net/a/nf-nat.ko.zst: kernel/b.ko").as_deref(),
            Some("nf_nat")
        );
        assert_eq!(
            blocks("install  ip-tables /bin/false").as_deref(),
            Some("ip_tables")
        );
        assert_eq!(blocks("# install vxlan /bin/true"), None);
        assert_eq!(
            blocks("install vxlan /sbin/modprobe --ignore-install vxlan"),
            None
        );
    }
}
