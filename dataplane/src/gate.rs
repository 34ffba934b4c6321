//! The bounded wait for the primary, and the clock that ends a hold.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// The boot clock, which no change of the date moves.
pub fn since_boot() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::ZERO, Duration::from)
}
