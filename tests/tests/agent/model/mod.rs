//! Random histories of a node, against the real kernel. The model is one line long: each port
//! reaches the newest live pod that asked for it.
//!
//! `BERTH_SEED` and `BERTH_STEPS` choose another or a longer history.

mod soak;
mod world;

use std::time::Duration;

use berth_tests::poll::setting;
use berth_tests::*;

use world::World;

#[test]
fn every_port_reaches_its_newest_live_owner() {
    let (seed, steps) = (setting("BERTH_SEED", 1), setting("BERTH_STEPS", 150));
    isolated_for(Duration::from_secs(180 + 2 * steps), || {
        let node = Cluster::boot();
        let mut world = World::new(&node, seed);
        for _ in 0..steps {
            match world.random.u8(..10) {
                0 => world.toggle_agent(),
                _ => world.step(),
            }
            if world.random.u8(..4) == 0 {
                world.check();
            }
        }
        world.check();
        world.end();
    });
}
