//! A machine's cgroups: one in each hierarchy, below the caller's own so that its limits still apply.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const MOUNTS: &str = "/sys/fs/cgroup";
const NODE_PREFIX: &str = "berth-node-";
/// Where the caller's processes move to under cgroup v2, in which only leaves may hold processes.
const CALLERS: &str = "berth-callers";
/// A process can fork between being listed and being moved.
const EVACUATIONS: usize = 10;

/// One line of `/proc/self/cgroup`.
pub(super) struct Hierarchy {
    /// The options that mount it, such as `cpu,cpuacct`; empty for cgroup v2.
    pub controllers: String,
    own: PathBuf,
}

impl Hierarchy {
    /// The v1 hierarchies, or the unified one on a machine that has no others.
    pub fn all() -> Result<Vec<Self>> {
        let listed = fs::read_to_string("/proc/self/cgroup")?;
        let unified = Path::new(MOUNTS).join("cgroup.controllers").exists();
        let parse = |line: &str| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let mut hierarchy = Self {
                controllers: controllers.into(),
                own: MOUNTS.into(),
            };
            let path = path.trim_start_matches('/').trim_end_matches(CALLERS);
            hierarchy.own = hierarchy.own.join(hierarchy.folder()).join(path);
            (controllers.is_empty() == unified && hierarchy.own.exists()).then_some(hierarchy)
        };
        Ok(listed.lines().filter_map(parse).collect())
    }

    /// Its mount point's name within `/sys/fs/cgroup`.
    pub fn folder(&self) -> &str {
        self.controllers.trim_start_matches("name=")
    }
}

/// Under cgroup v2, makes the caller's controllers available to nodes, as kubelet requires.
pub(crate) fn delegate() -> Result<()> {
    for hierarchy in Hierarchy::all()?
        .iter()
        .filter(|found| found.controllers.is_empty())
    {
        enable_controllers(&hierarchy.own)?;
    }
    Ok(())
}

fn enable_controllers(cgroup: &Path) -> Result<()> {
    let available = fs::read_to_string(cgroup.join("cgroup.controllers"))?;
    let available: Vec<_> = available.split_whitespace().collect();
    for needed in ["cpu", "memory", "pids"] {
        ensure!(
            available.contains(&needed),
            "{} has no {needed} controller: run this under `systemd-run --scope -p Delegate=yes`",
            cgroup.display()
        );
    }
    let request = format!("+{}", available.join(" +"));
    let enable = || fs::write(cgroup.join("cgroup.subtree_control"), &request);
    for _ in 0..EVACUATIONS {
        if !enable().is_err_and(|error| error.kind() == ErrorKind::ResourceBusy) {
            break;
        }
        let leaf = cgroup.join(CALLERS);
        fs::create_dir_all(&leaf)?;
        for pid in fs::read_to_string(cgroup.join("cgroup.procs"))?.lines() {
            // A process may have ended since it was listed.
            let _ = fs::write(leaf.join("cgroup.procs"), pid);
        }
    }
    enable().with_context(|| format!("enabling the controllers of {}", cgroup.display()))
}

/// The cgroups of one boot of one node. Dropping removes them, once their processes are gone.
pub(super) struct Cgroups(Vec<Cgroup>);

struct Cgroup {
    path: PathBuf,
    /// Where the node's own daemons run.
    leaf: PathBuf,
    /// Locked while in use, so that a later run can tell what a killed one left.
    _claim: File,
}

impl Cgroups {
    pub fn create(hierarchies: &[Hierarchy]) -> Result<Self> {
        let name = format!("{NODE_PREFIX}{:016x}", fastrand::u64(..));
        let create = |hierarchy: &Hierarchy| {
            Cgroup::create(hierarchy, &name)
                .with_context(|| format!("making a cgroup in {}", hierarchy.own.display()))
        };
        hierarchies
            .iter()
            .map(create)
            .collect::<Result<_>>()
            .map(Self)
    }

    /// The files that a process writes `0` to in order to stand at the top of the node's cgroups.
    pub fn top(&self) -> Result<Vec<File>> {
        self.0
            .iter()
            .map(|cgroup| open_procs(&cgroup.path))
            .collect()
    }

    /// The same for the cgroups in which the node's daemons run.
    pub fn daemons(&self) -> Result<Vec<File>> {
        self.0
            .iter()
            .map(|cgroup| open_procs(&cgroup.leaf))
            .collect()
    }
}

impl Cgroup {
    fn create(hierarchy: &Hierarchy, name: &str) -> Result<Self> {
        let parent = File::open(&hierarchy.own)?;
        parent.lock()?;
        sweep(&hierarchy.own)?;
        let path = hierarchy.own.join(name);
        fs::create_dir(&path)?;
        let claim = File::open(&path)?;
        claim.lock()?;
        // Closing would not unlock while a child forked by another thread still shares the file.
        parent.unlock()?;

        let mut cgroup = Self {
            leaf: path.clone(),
            path,
            _claim: claim,
        };
        if hierarchy.controllers.is_empty() {
            cgroup.leaf.push("system");
            fs::create_dir(&cgroup.leaf)?;
        } else if hierarchy
            .controllers
            .split(',')
            .any(|name| name == "cpuset")
        {
            for file in ["cpuset.cpus", "cpuset.mems"] {
                fs::write(cgroup.path.join(file), fs::read(hierarchy.own.join(file))?)?;
            }
        }
        Ok(cgroup)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        remove_tree(&self.path);
    }
}

fn open_procs(cgroup: &Path) -> Result<File> {
    Ok(File::options()
        .write(true)
        .open(cgroup.join("cgroup.procs"))?)
}

/// Removes the cgroups of nodes whose owner was killed.
fn sweep(parent: &Path) -> Result<()> {
    for entry in fs::read_dir(parent)?.flatten() {
        let is_node = entry.file_name().to_string_lossy().starts_with(NODE_PREFIX);
        if is_node && File::open(entry.path()).is_ok_and(|claim| claim.try_lock().is_ok()) {
            remove_tree(&entry.path());
        }
    }
    Ok(())
}

/// A cgroup that is still busy stays for the next sweep.
fn remove_tree(cgroup: &Path) {
    for entry in fs::read_dir(cgroup).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove_tree(&entry.path());
        }
    }
    let _ = fs::remove_dir(cgroup);
}
