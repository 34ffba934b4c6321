//! Measures the release binaries against their targets, and the plugin beside portmap.

mod agent;
mod chart;
mod commands;
mod connections;
mod contender;
mod doctor;
mod fabric;
mod lane;
mod latency;
mod load;
mod plugin;
mod report;
mod sandbox;
mod wide;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use berth_tests::{Cluster, Host, Kind, Step, isolate};
use clap::{Parser, ValueEnum};

use crate::report::Report;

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
    /// `doctor`, `reset`, `uninstall` and `install` on a full node of a large cluster
    Doctor,
    /// A fabric: throughput, convergence, and a gateway with many peers
    Fabric,
    /// A sandbox's whole start and stop through containerd
    Sandbox,
    /// New connections a second to the last of many hostPorts
    Connections,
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
    /// Instead, time every verb, command and endpoint on a small node and at ten times the size
    #[arg(long, conflicts_with = "only")]
    wide: bool,
    /// Also draw the comparisons with portmap, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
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
    host_ports: u16,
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
    host_ports: 5_000,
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
    host_ports: 500,
};

fn main() {
    let arguments = Arguments::parse();
    // Opened first, because it may lie under a folder that isolation covers.
    let chart = arguments
        .chart
        .map(File::create)
        .transpose()
        .expect("making the chart's file");
    isolate::enter();
    let size = if arguments.quick { &QUICK } else { &FULL };
    let mut report = Report::begin();
    if arguments.wide {
        wide::measure(size, &mut report);
    } else {
        measure(&arguments.only, size, &mut report);
    }
    if let Some(mut file) = chart {
        file.write_all(chart::draw(&report.compared).as_bytes())
            .expect("writing the chart");
    }
    report.end();
}

fn measure(only: &[Case], size: &Size, report: &mut Report) {
    let chosen = |case: &Case| only.is_empty() || only.contains(case);
    for case in Case::value_variants().iter().filter(|case| chosen(case)) {
        plugin::measure(*case, size, report);
    }

    if chosen(&Case::Connections) {
        connections::measure(size, report);
    }
    if chosen(&Case::Sandbox) {
        Host::new("sandbox-lab").enter(|| sandbox::measure(size, report));
    }
    if chosen(&Case::Fabric) {
        Host::new("fabric-lab").enter(|| fabric::measure(size, report));
    }

    let node = Cluster::boot();
    let mut flannel = node.primary(Kind::Flannel);
    flannel.until(Step::Address);
    if chosen(&Case::Gate) {
        latency::gate(&node, &mut flannel, size, report);
    }
    flannel.finish();
    if chosen(&Case::Source) {
        latency::source(&node, size, report);
    }
    if chosen(&Case::Agent) {
        agent::measure(&node, size, report);
    }
    if chosen(&Case::Doctor) {
        doctor::measure(&node, size, report);
    }
}

/// Each case starts on a node that berth has never seen.
fn forget_records() {
    // There are none before the first case.
    let _ = std::fs::remove_dir_all(berth_tests::files::STATE_DIR);
}
