//! Waiting for things. The limits tell right from wrong on a busy machine; they measure nothing.

use std::env;
use std::panic::resume_unwind;
use std::sync::LazyLock;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::Result;

/// For something that should happen at once, or that only a periodic look can find.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// Spent watching something that must not change.
pub const STEADY: Duration = Duration::from_millis(700);
const PAUSE: Duration = Duration::from_millis(40);

/// The variable that holds the factor of [`stretched`].
pub const SLOWDOWN: &str = "BERTH_SLOWDOWN";

/// A limit, or the pause between two looks, made longer where the processor is emulated.
pub fn stretched(time: Duration) -> Duration {
    static FACTOR: LazyLock<u32> = LazyLock::new(|| setting(SLOWDOWN, 1));
    time * *FACTOR
}

/// The number in the environment variable `name`, if that is set.
pub fn setting<T: std::str::FromStr>(name: &str, default: T) -> T {
    let parse = |text: String| {
        text.parse()
            .unwrap_or_else(|_| panic!("{name} is not a number"))
    };
    env::var(name).map_or(default, parse)
}

/// Retries `check` until it passes, and returns its value.
#[track_caller]
pub fn eventually<T>(check: impl FnMut() -> Result<T>) -> T {
    eventually_within(PATIENCE, check)
}

#[track_caller]
pub fn eventually_within<T>(limit: Duration, mut check: impl FnMut() -> Result<T>) -> T {
    let limit = stretched(limit);
    let deadline = Instant::now() + limit;
    loop {
        match check() {
            Ok(value) => return value,
            Err(error) if Instant::now() > deadline => panic!("after {limit:?}: {error:#}"),
            Err(_) => sleep(stretched(PAUSE)),
        }
    }
}

/// Requires that `check` keeps passing for a while.
#[track_caller]
pub fn steadily<T>(mut check: impl FnMut() -> Result<T>) {
    let deadline = Instant::now() + STEADY;
    loop {
        match check() {
            Err(error) => panic!("did not hold: {error:#}"),
            Ok(_) if Instant::now() > deadline => return,
            Ok(_) => sleep(PAUSE),
        }
    }
}

/// Requires that `check` comes to pass, and then keeps passing.
#[track_caller]
pub fn settles<T>(mut check: impl FnMut() -> Result<T>) {
    eventually(&mut check);
    steadily(check);
}

/// Maps `items` with a thread for each.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let start = |item| scope.spawn(|| work(item));
        let threads: Vec<_> = items.into_iter().map(start).collect();
        let ended = threads.into_iter().map(|thread| thread.join());
        ended
            .map(|result| result.unwrap_or_else(|panic| resume_unwind(panic)))
            .collect()
    })
}
