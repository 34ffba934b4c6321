//! The order of one boot.

use std::time::Duration;

use berth_tests::Kind;

const LONGEST_PAUSE_MS: u64 = 600;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// The primary takes its next stage.
    Primary,
    Agent,
    /// containerd, kubelet and kube-proxy start.
    Kubelet,
    /// A program that needs its source address toward the gateway starts.
    Lookup,
    /// Nothing else happens until the pod has been started, held or refused.
    Linger,
}

/// The moves of one boot, each after a pause. Round 0 takes the worst order, so that even a short
/// run meets the faults: everything else comes before the primary's daemon, and the agent last.
pub fn plan(kind: Kind, stages: usize, round: u32, seed: u64) -> Vec<(Duration, Move)> {
    let mut random = fastrand::Rng::with_seed(seed << 32 | u64::from(round));
    let before_daemon = if kind.name() == "flannel" { 1 } else { 2 };
    let mut moves = vec![Move::Primary; stages];
    let others = [Move::Kubelet, Move::Lookup, Move::Linger, Move::Agent];
    moves.splice(before_daemon..before_daemon, others);
    if round > 0 {
        random.shuffle(&mut moves);
    }
    let pause = |next| (Duration::from_millis(random.u64(..LONGEST_PAUSE_MS)), next);
    moves.into_iter().map(pause).collect()
}
