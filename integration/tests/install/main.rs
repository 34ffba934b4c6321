//! What is shipped: `install/`, the packages and the manual, checked without a cluster.

#[path = "chart.rs"]
mod kubernetes_chart;
#[path = "values.rs"]
mod kubernetes_values;
mod manual;
mod monitoring;
mod packages;

use std::process::Command;

use berth_tests::isolate::{repository, tools_dir};
use berth_tests::{Outcome, Running};

/// Runs a command line, split at spaces, in the repository, with the test tools on its path.
fn run(line: &str) -> Outcome {
    let mut command = Command::new(repository().join("scripts/with-tools"));
    command
        .current_dir(repository())
        .env("BERTH_TOOLS", tools_dir());
    Running::start(command.args(line.split_whitespace()), "").wait()
}

fn read(path: &str) -> String {
    std::fs::read_to_string(repository().join(path)).expect(path)
}
