//! Kills a plugin at a chosen instant. Only a system call changes anything outside a process, so
//! stopping before each one in turn covers every instant that matters.

use std::io;
use std::os::unix::process::CommandExt;
use std::ptr::null_mut;

use nix::libc::{self, c_void};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use crate::cni::Call;
use crate::process::Running;

impl Call {
    /// Kills the plugin once it has made `calls` system calls. False if it ended first.
    pub fn killed_after(&self, calls: usize) -> bool {
        let mut command = self.command();
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| trace(libc::PTRACE_TRACEME, 0)) };
        let plugin = Running::start(&mut command, self.conf.to_string());
        let pid = Pid::from_raw(plugin.pid().cast_signed());
        // It stops once at exec, then on the way into each call and on the way out.
        for _ in 0..2 * calls {
            if !stops(pid) {
                return false;
            }
            trace(libc::PTRACE_SYSCALL, pid.as_raw()).expect("resuming the plugin");
        }
        let alive = stops(pid);
        drop(plugin);
        alive
    }
}

/// Waits for the next stop or the end, and leaves the exit status to be collected.
fn stops(pid: Pid) -> bool {
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WSTOPPED | WaitPidFlag::WNOWAIT;
    let status = waitid(Id::Pid(pid), flags).expect("waiting for the plugin");
    let ended = matches!(status, WaitStatus::Exited(..) | WaitStatus::Signaled(..));
    if !ended {
        waitid(Id::Pid(pid), WaitPidFlag::WSTOPPED).expect("collecting a stop");
    }
    !ended
}

fn trace(request: libc::c_uint, pid: libc::pid_t) -> io::Result<()> {
    // SAFETY: neither request that is made here reads or writes through the pointers.
    match unsafe { libc::ptrace(request, pid, null_mut::<c_void>(), null_mut::<c_void>()) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
