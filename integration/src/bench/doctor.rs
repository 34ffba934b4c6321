//! What the commands that read every rule take, on a full node of a large cluster.

use std::time::Instant;

use berth_tests::{Cluster, Runtime, agent, files, tcp};

use crate::Size;
use crate::load::{add_routes, service_rules};
use crate::report::{Report, milliseconds, timed};

const FIRST_PORT: u16 = 20_000;
const MOST: f64 = 2000.0;

pub fn measure(node: &Cluster, size: &Size, report: &mut Report) {
    // The agent's case leaves its pods.
    if files::names(files::CACHE_DIR).is_empty() {
        for port in FIRST_PORT..FIRST_PORT + size.pods {
            Runtime::default().run(node.pod(&format!("p{port}")).ports([tcp(port)]));
        }
    }
    // Four fifths of the rules are kube-proxy's. The rest, and the routes, are a former Calico's.
    let (rules, calicos) = (size.foreign_rules * 5, size.foreign_rules);
    node.run("iptables -t nat -F PREROUTING");
    node.iptables(&service_rules((rules - calicos) / 8));
    // After the agent's case the ports are berth's, and portmap has no chain.
    let enter = "iptables -t nat -A PREROUTING -j CNI-HOSTPORT-DNAT";
    node.try_run(&Vec::from_iter(enter.split(' ')), "");
    let chains = (0..calicos / 10).map(|chain| {
        let rule = |port| {
            format!(
                "-A cali-{chain} -m comment --comment cali:{port} -p tcp --dport {port} -j RETURN\n"
            )
        };
        format!(
            ":cali-{chain} - [0:0]\n{}",
            (1..=10).map(rule).collect::<String>()
        )
    });
    node.iptables(&format!("*filter\n{}COMMIT", chains.collect::<String>()));
    node.ip("link add vxlan.calico up type vxlan id 4096 dstport 4789");
    add_routes(node, size.routes);

    let started = Instant::now();
    node.run("iptables-save");
    let listing = milliseconds(started.elapsed());
    report.limit(
        &format!(
            "{} pods, {} routes, {rules} rules: iptables-save",
            size.pods, size.routes
        ),
        listing,
        "ms",
        None,
    );
    // Removal lists the rules a second time, to see what remains.
    for (command, listings, says) in [
        ("doctor", 1.0, "leftovers"),
        ("reset --cni calico", 1.0, "Add --yes"),
        (
            "reset --cni calico --yes",
            2.0,
            "Nothing of calico's is left",
        ),
    ] {
        let started = Instant::now();
        let outcome = agent::run(&Vec::from_iter(command.split(' ')));
        let beyond = milliseconds(started.elapsed()) - listing * listings;
        assert!(outcome.stdout.contains(says), "{outcome}");
        report.limit(
            &format!("  {command}, beyond listing"),
            beyond,
            "ms",
            Some(MOST),
        );
    }

    // So that the ports are berth's, whichever cases came before.
    agent::run(&["install"]).text();
    for (command, label) in [
        ("uninstall", "  uninstall, to portmap"),
        ("install", "  install, from portmap"),
    ] {
        let (_, elapsed) = timed(|| agent::run(&[command]).text());
        report.limit(label, elapsed, "ms", None);
    }
}
