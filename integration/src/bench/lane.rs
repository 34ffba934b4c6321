//! A contender, its node and its pods. Lanes take turns, and packets check the work of every call.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::Duration;

use berth_tests::{NODE, NODE6, Node, Pod, Proto};

use crate::contender::{Contender, time};
use crate::report::median;

/// Keeps one call's deferred work in the kernel off the next call's bill.
pub const SETTLE: Duration = Duration::from_millis(30);

pub struct Lane {
    pub contender: Contender,
    pub node: Arc<Node>,
    /// All are called at once.
    pub pods: Vec<Arc<Pod>>,
    /// A mapping of the first pod, on every address.
    pub probe: Option<(Proto, u16)>,
}

/// Namespaces stay until the end, as removing them keeps the kernel busy for a while.
pub fn unique_name() -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    format!("n{}", COUNT.fetch_add(1, Ordering::Relaxed))
}

/// Gives `rounds` turns to each entrant, and returns the median of each figure of its turns.
pub fn take_turns<T>(
    entrants: &[T],
    rounds: usize,
    mut turn: impl FnMut(&T) -> Vec<f64>,
) -> Vec<Vec<f64>> {
    let mut turns = vec![Vec::new(); entrants.len()];
    for round in 0..rounds {
        for index in (round..round + entrants.len()).map(|index| index % entrants.len()) {
            turns[index].push(turn(&entrants[index]));
        }
    }
    let medians = |figure: usize| {
        let of = |turns: &Vec<Vec<f64>>| median(turns.iter().map(|turn| turn[figure]).collect());
        turns.iter().map(of).collect()
    };
    (0..turns[0][0].len()).map(medians).collect()
}

/// For each verb, each lane's median in ms.
pub fn race(lanes: &[Lane], verbs: &[&str], rounds: usize) -> Vec<Vec<f64>> {
    take_turns(lanes, rounds, |lane| {
        verbs.iter().map(|verb| lane.take(verb)).collect()
    })
}

impl Lane {
    /// The first ADD on a node makes the shared chains.
    pub fn warmed(self) -> Self {
        for verb in ["ADD", "DEL"] {
            self.node
                .enter(|| self.contender.call(verb, &self.pods[0]).ok());
        }
        self
    }

    fn take(&self, verb: &str) -> f64 {
        let calls = self.pods.iter().map(|pod| self.contender.call(verb, pod));
        sleep(SETTLE);
        let elapsed = self.node.enter(|| time(calls));
        let Some((proto, port)) = self.probe else {
            return elapsed;
        };
        let families = self.pods[0].result["ips"].as_array().map_or(1, Vec::len);
        for address in [NODE, NODE6].into_iter().take(families) {
            if verb == "DEL" {
                self.node.expect_nobody(proto, address, port);
            } else {
                (self.node.client).expect_over(&self.pods[0], proto, address, port);
            }
        }
        elapsed
    }
}
