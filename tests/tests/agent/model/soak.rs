//! One agent under churn. What it holds must not grow. `make soak` runs this.

use std::thread::sleep;
use std::time::{Duration, Instant};

use berth_tests::*;
use serde_json::json;

use super::{World, setting};

/// Slow enough that no repair is taken for a fight.
const STEP: Duration = Duration::from_millis(200);
const STEPS_PER_SAMPLE: usize = 10;
/// Each gauge, and by how much its median may rise.
const GAUGES: [(&str, usize); 6] = [
    ("resident KiB", 1024),
    ("of which heap and stacks", 256),
    ("descriptors", 1),
    ("threads", 0),
    ("inotify watches", 0),
    ("files in /run/berth, less live pods' records", 2),
];

fn sample(agent: &Agent, pods: usize) -> [usize; GAUGES.len()] {
    let process = format!("/proc/{}", agent.pid());
    let status = files::read(format!("{process}/status"));
    let field = |name: &str| {
        let line = status.lines().find_map(|line| line.strip_prefix(name));
        line.unwrap().trim_end_matches("kB").trim().parse().unwrap()
    };
    let infos = files::tree(format!("{process}/fdinfo"));
    let watches =
        |info| std::fs::read_to_string(info).map_or(0, |text| text.matches("inotify wd:").count());
    [
        field("VmRSS:"),
        field("RssAnon:"),
        agent.descriptors(),
        field("Threads:"),
        infos.iter().map(watches).sum(),
        files::tree(files::STATE_DIR).len().saturating_sub(pods),
    ]
}

fn reconfigure(world: &mut World) {
    let (mtu, name) = (world.random.u16(1200..1400), world.random.u32(..));
    agent::configure(&json!({
        "routes": [{"dst": "10.71.0.0/16", "mtu": mtu}],
        "targets": [
            {"name": "gateway", "address": TARGET, "probe": format!("tcp:{TARGET_PORT}")},
            {"name": format!("passing-{name}"), "address": TARGET},
        ],
    }));
}

/// The agent reads this log, which grows for the first 8,000 pods and then turns over.
fn fill_the_log_of_dels() {
    for (log, first) in [("released.old", 0), ("released", 4_000)] {
        let names = (first..first + 3_800).map(|number| format!("{number:016x}\n"));
        files::write(
            format!("{}/{log}", files::STATE_DIR),
            names.collect::<String>(),
        );
    }
}

fn median(samples: &[[usize; GAUGES.len()]], gauge: usize) -> usize {
    let mut values: Vec<_> = samples.iter().map(|sample| sample[gauge]).collect();
    values.sort_unstable();
    values[values.len() / 2]
}

#[test]
#[ignore = "takes half an hour"]
fn nothing_grows() {
    let length = Duration::from_secs(setting("BERTH_SOAK_SECONDS", 1800));
    isolated_for(length + Duration::from_secs(180), || {
        let node = Cluster::boot();
        fill_the_log_of_dels();
        let mut world = World::new(&node, setting("BERTH_SEED", 1));
        let (started, mut samples) = (Instant::now(), Vec::new());
        while started.elapsed() < length || samples.len() < 4 {
            reconfigure(&mut world);
            for _ in 0..STEPS_PER_SAMPLE {
                let next = Instant::now() + STEP;
                world.step();
                sleep(next.saturating_duration_since(Instant::now()));
            }
            world.check();
            let agent = world.agent.as_ref().unwrap();
            for path in ["/healthz", "/readyz", "/status", "/metrics"] {
                eventually(|| agent.answers(path, 200));
            }
            samples.push(sample(agent, world.pods()));
        }

        // The first quarter fills the timeline and the allocator's pools.
        let quarters: Vec<_> = samples.chunks_exact(samples.len() / 4).take(4).collect();
        let steps = samples.len() * STEPS_PER_SAMPLE;
        eprintln!(
            "{steps} steps in {:.0?}; medians by quarter:",
            started.elapsed()
        );
        let mut grown = Vec::new();
        for (gauge, (name, slack)) in GAUGES.into_iter().enumerate() {
            let medians: Vec<_> = quarters.iter().map(|part| median(part, gauge)).collect();
            eprintln!("{name}: {medians:?}");
            grown.extend((medians[3] > medians[1] + slack).then_some(name));
        }
        assert_eq!(grown, [""; 0], "these grew");
        world.end();
    });
}
