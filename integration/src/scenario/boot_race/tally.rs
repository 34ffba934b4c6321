//! What is counted.

use std::fmt;
use std::ops::Add;
use std::time::Duration;

/// The faults in some boots.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub boots: u32,
    /// A program that asked once got another address than the one that the gateway sees.
    pub wrong_sources: u32,
    /// The pod ran before the primary was ready.
    pub early_pods: u32,
    /// berth's agent found the primary ready before it was.
    pub early_gates: u32,
    /// The pod's hostPort did not answer once everything had started.
    pub dead_ports: u32,
    /// The pod's first packet to the gateway went unanswered.
    pub first_calls_lost: u32,
    /// The longest time from the later of kubelet's start and the primary's readiness to the pod's.
    pub slowest_start: Duration,
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            boots: self.boots + other.boots,
            wrong_sources: self.wrong_sources + other.wrong_sources,
            early_pods: self.early_pods + other.early_pods,
            early_gates: self.early_gates + other.early_gates,
            dead_ports: self.dead_ports + other.dead_ports,
            first_calls_lost: self.first_calls_lost + other.first_calls_lost,
            slowest_start: self.slowest_start.max(other.slowest_start),
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} boots: {} wrong sources, {} early pods, {} early gates, {} dead hostPorts, \
             {} first calls lost, slowest start {:.1?}",
            self.boots,
            self.wrong_sources,
            self.early_pods,
            self.early_gates,
            self.dead_ports,
            self.first_calls_lost,
            self.slowest_start
        )
    }
}
