//! Primary CNIs as scenarios see them, whether a stand-in or the real program is behind one.

mod stand_in;

use std::fs;
use std::path::Path;

use berth_tests::Kind;
use berth_tests::files::BIN_DIR;
use berth_tests::isolate::REFERENCE;

pub use self::stand_in::Replayed;
use crate::kubernetes::ControlPlane;
use crate::machine::Machine;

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

/// Installs the reference plugins that every node has.
fn install_reference_plugins(machine: &Machine) {
    for name in ["bridge", "host-local", "loopback", "portmap", "ptp"] {
        install_plugin(machine, &Path::new(REFERENCE).join(name), name);
    }
}

/// Installs by rename, since the plugin may be running.
fn install_plugin(machine: &Machine, source: &Path, name: &str) {
    let target = machine.file(BIN_DIR).join(name);
    if !target.exists() {
        let temporary = target.with_extension("tmp");
        let copied = fs::copy(source, &temporary).and_then(|_| fs::rename(temporary, target));
        copied.unwrap_or_else(|error| panic!("installing {}: {error}", source.display()));
    }
}
