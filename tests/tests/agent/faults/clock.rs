//! Steps of the wall clock.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_gettime, clock_settime};

use super::*;

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// What a step back leaves: a cache file that is newer than now.
#[test]
fn a_pod_from_the_future_is_adopted_and_takes_no_port_from_a_newer_one() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        let old = run_pod(&node, "old", 8080);
        let cached = File::open(old.cache_file()).unwrap();
        cached.set_modified(SystemTime::now() + YEAR).unwrap();
        let new = node.pod("new").network("cbr0").ports([tcp(8080)]).start();
        let _agent = join();
        eventually(|| has_route(&old));
        settles(|| serves(&node, &new, 8080));
    });
}

fn step_clock(years: i64) {
    let is_in_vm = files::read("/proc/cmdline")
        .split_whitespace()
        .any(|word| word == "berth.vm");
    assert!(
        is_in_vm,
        "this sets the clock, so only scripts/vm may run it"
    );
    let now = clock_gettime(ClockId::CLOCK_REALTIME).unwrap();
    let step = TimeSpec::new(years * YEAR.as_secs().cast_signed(), 0);
    clock_settime(ClockId::CLOCK_REALTIME, now + step).unwrap();
}

#[test]
#[ignore = "needs a VM to itself"]
fn steps_of_the_clock_change_nothing_in_own_vm() {
    isolated_for(Duration::from_secs(600), || {
        let node = node_with(Kind::CalicoVxlan);
        let early = Runtime::default().run(node.pod("early"));
        step_clock(1);
        let agent = join();
        eventually(|| has_route(&early));
        let held = node
            .pod("held")
            .wiring(Wiring::Calico)
            .key("waitFor", ["vpn0"]);
        let held = held.key("holdSeconds", 3600).key("waitSeconds", 0).wire();
        let mut pods = vec![run_pod(&node, "first", 8080)];
        for (years, mtu) in [(-2, 1400), (2, 1401)] {
            held.call("ADD").refused();
            step_clock(years);
            assert_eq!(held.call("ADD").refused().code, 11);

            // The newest claim still wins, also when the table is made anew.
            pods.push(run_pod(&node, &format!("web{mtu}"), 8080));
            node.flush_ruleset();
            settles(|| serves(&node, pods.last().unwrap(), 8080));
            rewrite_source(mtu);
            eventually(|| chain_has_mtu(mtu).and(is_well(&agent)));
        }
        // The copy outlives its source for some seconds, not until the clock has caught up.
        fs::remove_file(format!("{}/10-calico.conflist", files::CONF_DIR)).unwrap();
        step_clock(-1);
        eventually(|| {
            ensure!(Runtime::default().configs().is_empty());
            Ok(())
        });
    });
}
