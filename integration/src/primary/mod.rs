//! Primary CNIs as scenarios see them, whether a stand-in or the real program is behind one.

mod real;
mod stand_in;

use std::fs;
use std::path::Path;

use berth_tests::Kind;
use berth_tests::files::{self, BIN_DIR};
use berth_tests::isolate::REFERENCE;
use serde_json::Value;

pub use self::real::Real;
pub use self::stand_in::Replayed;
use crate::kubernetes::ControlPlane;
use crate::machine::Machine;

/// Where a machine has the lab's own scripts.
pub const SCRIPTS: &str = "/opt/lab";

/// A part of a primary's start-up, after which a scenario may pause.
pub type Stage<'a> = Box<dyn FnOnce() + Send + 'a>;

pub trait Primary: Send + Sync {
    fn kind(&self) -> Kind;

    /// Makes what it needs in the API, before any node starts.
    fn prepare(&self, _api: &ControlPlane) {}

    /// Its start-up on a machine, in order. The first stage writes its binaries and conflist.
    fn stages<'a>(&'a self, machine: &'a Machine) -> Vec<Stage<'a>>;

    /// Takes every stage.
    fn start(&self, machine: &Machine) {
        self.stages(machine).into_iter().for_each(|stage| stage());
    }
}

/// The name and the contents of the conflist that its manifest installs.
fn sample_conflist(kind: Kind) -> (String, Value) {
    let file = format!("10-{}.conflist", kind.name());
    let conflist = files::fixture(&format!("conflists/{}/{file}", kind.name()));
    (file, conflist)
}

/// Installs the reference plugins that every node has.
fn install_reference_plugins(machine: &Machine) {
    for name in [
        "bandwidth",
        "bridge",
        "host-local",
        "loopback",
        "portmap",
        "ptp",
    ] {
        install_plugin(machine, &Path::new(REFERENCE).join(name), name);
    }
}

fn install_plugin(machine: &Machine, source: &Path, name: &str) {
    install_program(machine, source, &format!("{BIN_DIR}/{name}"));
}

pub(crate) fn install_script(machine: &Machine, script: &str, target: &str) {
    files::write(machine.file("/tmp/script"), script);
    install_program(machine, Path::new("/tmp/script"), target);
}

/// Installs by rename, since the program may be running. A child does the writing: a file that the
/// caller had open could still be open in another thread's fork, and so refuse to run.
fn install_program(machine: &Machine, source: &Path, target: &str) {
    let temporary = format!("{target}.tmp");
    machine
        .exec(&format!("install -D {} {temporary}", source.display()))
        .text();
    fs::rename(machine.file(&temporary), machine.file(target)).expect("renaming a program");
}
