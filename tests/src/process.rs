//! Programs that the rig runs, and what became of them.

use std::fmt;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::poll::{PATIENCE, STEADY};

/// A finished program.
#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn success(&self) -> bool {
        self.status.success()
    }

    /// Requires success, and returns what was printed.
    #[track_caller]
    pub fn text(self) -> String {
        assert!(self.success(), "{self}");
        self.stdout
    }

    /// Requires success, and returns the JSON that was printed: null if nothing was.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert!(self.success(), "{self}");
        self.json()
    }

    /// The JSON that was printed, whatever the exit status: null if nothing was.
    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(_) if self.stdout.is_empty() => Value::Null,
            Err(error) => panic!("stdout is not JSON ({error}); {self}"),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stdout, stderr) = (self.stdout.trim(), self.stderr.trim());
        write!(f, "{}\nstdout: {stdout}\nstderr: {stderr}", self.status)
    }
}

/// A program in the background. Dropping it kills the program.
pub struct Running {
    child: Child,
    stdout: File,
    stderr: File,
}

impl Running {
    /// Starts `command`. Its streams are files, so neither side ever blocks on the other.
    #[track_caller]
    pub fn start(command: &mut Command, stdin: impl AsRef<[u8]>) -> Self {
        let [mut input, stdout, stderr] =
            [(); 3].map(|()| tempfile::tempfile().expect("making a temporary file"));
        input.write_all(stdin.as_ref()).expect("writing stdin");
        input.rewind().expect("rewinding stdin");
        let share = |file: &File| file.try_clone().expect("duplicating a descriptor");
        command.stdin(input);
        command.stdout(share(&stdout)).stderr(share(&stderr));
        match command.spawn() {
            Ok(child) => Self {
                child,
                stdout,
                stderr,
            },
            Err(error) => panic!("starting {:?}: {error}", command.get_program()),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("polling a child").is_none()
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill(Pid::from_raw(self.pid().cast_signed()), signal).expect("signalling a child");
        }
    }

    /// Everything printed so far, stdout first.
    pub fn log(&self) -> String {
        contents(&self.stdout) + &contents(&self.stderr)
    }

    pub fn ends_within(&mut self, limit: Duration) -> bool {
        let deadline = Instant::now() + limit;
        while self.is_running() && Instant::now() < deadline {
            sleep(Duration::from_millis(10));
        }
        !self.is_running()
    }

    /// Requires that the program keeps waiting for a while.
    #[track_caller]
    pub fn expect_blocked(&mut self, when: &str) {
        assert!(!self.ends_within(STEADY), "no wait {when}: {}", self.log());
    }

    /// Requires that the program ends soon.
    #[track_caller]
    pub fn expect_end(mut self) -> Outcome {
        assert!(self.ends_within(PATIENCE), "still running: {}", self.log());
        self.wait()
    }

    pub fn wait(mut self) -> Outcome {
        Outcome {
            status: self.child.wait().expect("waiting for a child"),
            stdout: contents(&self.stdout),
            stderr: contents(&self.stderr),
        }
    }

    pub fn kill(mut self) -> Outcome {
        self.signal(Signal::SIGKILL);
        self.wait()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Both fail only if the program has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Reads without moving the offset, which the child shares.
fn contents(file: &File) -> String {
    let size = file.metadata().expect("sizing an output file").len();
    let mut bytes = vec![0; usize::try_from(size).expect("output that fits in memory")];
    file.read_exact_at(&mut bytes, 0).expect("reading output");
    String::from_utf8_lossy(&bytes).into_owned()
}
