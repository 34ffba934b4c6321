//! A machine's PID 1, which holds its namespaces, and the way into them.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use berth_tests::{Running, in_parallel};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::sethostname;

use super::cgroup::{Cgroups, Hierarchy};
use super::root::Root;

/// Dropping it ends every process of the machine, then removes its cgroups.
pub(super) struct Init {
    process: Running,
    cgroups: Cgroups,
}

impl Init {
    pub fn start(root: &Root, hostname: &str) -> Result<Self> {
        let hierarchies = Hierarchy::all()?;
        let cgroups = Cgroups::create(&hierarchies)?;
        let process = on_spare_thread(|| {
            unshare(
                CloneFlags::CLONE_NEWNS
                    | CloneFlags::CLONE_NEWNET
                    | CloneFlags::CLONE_NEWUTS
                    | CloneFlags::CLONE_NEWIPC
                    | CloneFlags::CLONE_NEWPID,
            )?;
            sethostname(hostname)?;
            root.mount_early()?;
            let process = first_process(root, &cgroups)?;
            setns(namespace(&process, "cgroup")?, CloneFlags::empty())?;
            root.mount_cgroups(&hierarchies)?;
            root.mask_sysctls()?;
            root.pivot()?;
            anyhow::Ok(process)
        })?;
        Ok(Self { process, cgroups })
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Kills everything in the machine at one instant, as a power cut does.
    pub fn cut_power(&mut self) {
        self.process.signal(Signal::SIGKILL);
    }

    /// Starts `command` in the machine. It must be waited for before this is dropped, since the
    /// kernel keeps PID 1 until every other process of its namespace is reaped.
    pub fn spawn(&self, mut command: Command) -> Result<Running> {
        let cgroups = self.cgroups.daemons()?;
        let others =
            ["cgroup", "ipc", "uts", "net", "mnt"].map(|kind| namespace(&self.process, kind));
        let others = others.into_iter().collect::<io::Result<Vec<_>>>()?;
        let enter = move || {
            join(&cgroups)?;
            Ok(others
                .iter()
                .try_for_each(|other| setns(other, CloneFlags::empty()))?)
        };
        // SAFETY: the closure only makes system calls, on descriptors that are already open.
        unsafe { command.pre_exec(enter) };
        on_spare_thread(|| {
            setns(namespace(&self.process, "pid")?, CloneFlags::empty())?;
            Ok(Running::start(&mut command, ""))
        })
    }
}

fn first_process(root: &Root, cgroups: &Cgroups) -> Result<Running> {
    let (top, daemons) = (cgroups.top()?, cgroups.daemons()?);
    let proc = CString::new(root.0.join("proc").into_os_string().into_vec())?;
    let prepare = move || {
        join(&top)?;
        unshare(CloneFlags::CLONE_NEWCGROUP)?;
        join(&daemons)?;
        mount(
            Some(c"proc"),
            proc.as_c_str(),
            Some(c"proc"),
            MsFlags::empty(),
            None::<&str>,
        )?;
        // The kernel then reaps orphans, which is all that the machine needs of its PID 1.
        // SAFETY: ignoring a signal installs no handler.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigIgn) }?;
        Ok(())
    };
    // busybox is static, so it needs no file while the root changes under it.
    let mut command = Command::new("busybox");
    command.args(["sleep", "1000d"]).current_dir("/");
    // SAFETY: the closure only makes system calls, on values that were prepared before the fork.
    unsafe { command.pre_exec(prepare) };
    Ok(Running::start(&mut command, ""))
}

fn join(cgroups: &[File]) -> io::Result<()> {
    cgroups
        .iter()
        .try_for_each(|mut procs| procs.write_all(b"0"))
}

fn namespace(process: &Running, kind: &str) -> io::Result<File> {
    File::open(format!("/proc/{}/ns/{kind}", process.pid()))
}

/// For work that leaves its thread in other namespaces.
fn on_spare_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    in_parallel([work], |work| work()).remove(0)
}
