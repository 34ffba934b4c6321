//! Reboots and joins in a random order, on stand-ins. docs/boot-races.md has a long run.

use std::time::Duration;

use berth_integration::scenario::boot_race::{compare, racers};
use berth_integration::{Replayed, isolated_cluster};
use berth_tests::Kind;

/// Enough for a long run; each wait within has a limit of its own.
const LIMIT: Duration = Duration::from_secs(4 * 3600);

fn race(kind: Kind) {
    let primary = Replayed {
        kind,
        machines: 1 + racers(),
    };
    isolated_cluster(LIMIT, || compare(Box::new(primary), racers().into()));
}

#[test]
fn flannel_like() {
    race(Kind::Flannel);
}

#[test]
fn calico_like() {
    race(Kind::CalicoVxlan);
}
