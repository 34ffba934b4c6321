//! Measures the release binaries against their targets, and the plugin beside portmap.

mod agent;
mod contender;
mod doctor;
mod fabric;
mod latency;
mod plugin;
mod report;

use berth_tests::{Cluster, Host, Kind, Step, isolate};
use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Case {
    /// A pod with no mappings
    None,
    /// One TCP mapping
    Tcp,
    /// One UDP mapping
    Udp,
    /// A pod with many mappings
    Many,
    /// One mapping on a node full of pods
    Pods,
    /// One mapping beside kube-proxy's rules
    Foreign,
    /// Many calls at once
    Burst,
    /// One UDP mapping with a full conntrack table
    Flows,
    /// The plugin's peak memory and size
    Memory,
    /// From the gate's last signal to the end of a held ADD
    Gate,
    /// From a peer's route to a published source
    Source,
    /// The agent on a full node: adoption, idling, rule churn and healing
    Agent,
    /// `doctor` and `reset` on a full node of a large cluster
    Doctor,
    /// A fabric: throughput, convergence, and a gateway with many peers
    Fabric,
}

/// Measures berth in throwaway namespaces. Needs root and an otherwise idle machine.
#[derive(Parser)]
struct Arguments {
    /// Run only these cases
    #[arg(long, value_delimiter = ',', value_name = "CASE,...")]
    only: Vec<Case>,
    /// Use smaller nodes and fewer rounds; the targets are set for the full sizes
    #[arg(long)]
    quick: bool,
}

struct Size {
    rounds: usize,
    /// For the cases in which portmap takes seconds.
    slow_rounds: usize,
    mappings: u16,
    pods: u16,
    burst: u16,
    foreign_rules: usize,
    flows: usize,
    idle_seconds: u64,
    routes: usize,
    peers: usize,
}

const FULL: Size = Size {
    rounds: 15,
    slow_rounds: 3,
    mappings: 100,
    pods: 250,
    burst: 100,
    foreign_rules: 10_000,
    flows: 100_000,
    idle_seconds: 30,
    routes: 5_000,
    peers: 1_000,
};

const QUICK: Size = Size {
    rounds: 3,
    slow_rounds: 1,
    mappings: 10,
    pods: 25,
    burst: 15,
    foreign_rules: 2_000,
    flows: 20_000,
    idle_seconds: 10,
    routes: 500,
    peers: 100,
};

fn main() {
    let Arguments { only, quick } = Arguments::parse();
    isolate::enter();
    let size = if quick { &QUICK } else { &FULL };
    let chosen = |case: &Case| only.is_empty() || only.contains(case);

    let mut report = report::Report::begin();
    for case in Case::value_variants().iter().filter(|case| chosen(case)) {
        plugin::measure(*case, size, &mut report);
    }

    if chosen(&Case::Fabric) {
        Host::new("fabric-lab").enter(|| fabric::measure(size, &mut report));
    }

    let node = Cluster::boot();
    let mut flannel = node.primary(Kind::Flannel);
    flannel.until(Step::Address);
    if chosen(&Case::Gate) {
        latency::gate(&node, &mut flannel, size, &mut report);
    }
    flannel.finish();
    if chosen(&Case::Source) {
        latency::source(&node, size, &mut report);
    }
    if chosen(&Case::Agent) {
        agent::measure(&node, size, &mut report);
    }
    if chosen(&Case::Doctor) {
        doctor::measure(&node, size, &mut report);
    }
    report.end();
}

/// Each case starts on a node that berth has never seen.
fn forget_records() {
    // There are none before the first case.
    let _ = std::fs::remove_dir_all(berth_tests::files::STATE_DIR);
}
