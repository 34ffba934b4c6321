//! berth as an operator installs it: the real image, through the real chart.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use berth_tests::isolate::{BIN, repository};
use berth_tests::{Running, in_parallel};

use super::Kubernetes;
use crate::machine::SHARED;

/// Where the agents run.
pub const NAMESPACE: &str = "berth-system";

/// berth's image, at a path that machines see too.
pub static ARCHIVE: LazyLock<PathBuf> = LazyLock::new(|| {
    let archive = Path::new(SHARED).join("berth.tar");
    let mut build = Command::new(repository().join("install/image/build.sh"));
    Running::start(build.arg(BIN).arg(&archive), "")
        .wait()
        .text();
    archive
});

impl Kubernetes {
    /// Loads berth's image on every worker.
    pub fn import_berth(&self) {
        in_parallel(&self.workers, |worker| worker.import(&ARCHIVE));
    }

    /// Installs or upgrades the release `berth`, with more flags for Helm.
    #[track_caller]
    pub fn install_berth(&self, flags: &str) -> String {
        let chart = repository().join("install/chart");
        self.api.helm(&format!(
            "upgrade --install berth {} --namespace kube-system {flags}",
            chart.display()
        ))
    }
}
