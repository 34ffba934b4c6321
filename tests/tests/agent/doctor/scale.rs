//! A node ten times the usual size.

use std::fmt::Write;
use std::time::{Duration, Instant};

use super::reset::reset;
use super::*;

const PODS: usize = 2500;
const ROUTES: usize = 50_000;
const CHAINS: usize = 20_000;
const RULES_PER_CHAIN: usize = 5;

fn add_pods(node: &Host) {
    let mut outside = String::new();
    for pod in 0..PODS {
        let address = format!("10.244.{}.{}", 100 + pod / 250, 1 + pod % 250);
        let (host, link) = (Host::new(&format!("p{pod}")), format!("cali{pod:011}"));
        host.ip(&format!(
            "link add eth0 up type veth peer name {link} netns node; addr add {address}/32 dev eth0"
        ));
        // The last is left without its route.
        writeln!(outside, "link set {link} up").unwrap();
        if pod + 1 < PODS {
            writeln!(outside, "route add {address} dev {link}").unwrap();
        }
    }
    node.ip(&outside);
}

fn add_routes_and_rules(node: &Host) {
    let route = |at| format!("route add 100.64.{}.{} via {PEER}\n", at / 256, at % 256);
    node.ip(&(0..ROUTES).map(route).collect::<String>());
    let mut rules = String::from("*filter\n");
    for chain in 0..CHAINS {
        writeln!(rules, ":WEAVE-{chain} - [0:0]").unwrap();
        for port in 1..=RULES_PER_CHAIN {
            writeln!(rules, "-A WEAVE-{chain} -p tcp --dport {port} -j ACCEPT").unwrap();
        }
    }
    node.feed("iptables-legacy-restore", &(rules + "COMMIT\n"));
}

#[test]
#[ignore = "takes minutes; run it on demand"]
fn the_one_fault_and_the_leftovers_are_found() {
    isolated_for(Duration::from_secs(1200), || {
        let node = Healthy::boot(Kind::CalicoVxlan);
        add_pods(&node);
        add_routes_and_rules(&node);
        (1..=32).for_each(|port| node.serve_over(Proto::Tcp, NODE, port));

        let began = Instant::now();
        assert_eq!(codes(&doctor()), ["pod-route-missing", "leftovers"]);
        eprintln!("doctor took {:.1?}", began.elapsed());
        let began = Instant::now();
        let report = reset("weave", &[]).json();
        assert_eq!(report["remaining"].as_array().unwrap().len(), CHAINS);
        eprintln!("reset took {:.1?}", began.elapsed());
    });
}
