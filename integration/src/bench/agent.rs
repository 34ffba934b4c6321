//! What the agent costs on a full node, and how fast it mends one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use berth_tests::{
    Agent, Cluster, Host, NODE, Node, Proto, REMOTE, Runtime, TARGET, agent, files, tcp,
};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use serde_json::json;

use crate::Size;
use crate::latency::time_until;
use crate::load::service_rules;
use crate::report::{Report, milliseconds, timed};

const FIRST_PORT: u16 = 20_000;
const ROUTE: &str = "10.71.0.0/16";
const CHURN: u32 = 100;
/// For the agent to finish with what went before.
pub const REST: Duration = Duration::from_secs(2);

pub fn measure(node: &Cluster, size: &Size, report: &mut Report) {
    let runtime = Runtime::default();
    agent::configure(
        &json!({"targets": [{"name": "peer", "address": TARGET}], "routes": [{"dst": ROUTE}]}),
    );
    assert_eq!(runtime.configs(), ["10-flannel.conflist"]);
    let start = |port| runtime.run(node.pod(&format!("p{port}")).ports([tcp(port)]));
    let pods: Vec<_> = (FIRST_PORT..FIRST_PORT + size.pods).map(start).collect();
    let label = |what: &str| format!("{} pods: {what}", size.pods);
    sleep(REST);

    let started = Instant::now();
    let agent = Agent::start();
    let adopted = time_until(started, || {
        sleep(Duration::from_millis(10));
        metric(&agent, "berth_pods ") == f64::from(size.pods)
    });
    for pod in &pods {
        assert_eq!(pod.route_to(REMOTE)["dst"], ROUTE);
    }
    report.limit(
        &label("adoption from portmap, with the agent's start"),
        adopted,
        "ms",
        Some(1000.0),
    );

    sleep(REST);
    report.limit(
        &label("idle, share of one core"),
        idle_percent(&agent, size),
        "%",
        Some(0.1),
    );
    report.limit(&label("idle RSS"), resident_mib(&agent), "MiB", Some(20.0));

    churn(node, &agent, size, report);

    let first = label(&format!(
        "outage after a flush that takes {} foreign rules too",
        size.foreign_rules
    ));
    let outage = || {
        let ports = || (FIRST_PORT..).zip(&pods);
        let (port, pod) = ports().last().expect("a pod");
        let times = outage(node, pod, port, "flush ruleset");
        for (port, pod) in ports() {
            node.client.expect(pod, NODE, port);
        }
        times
    };
    let [longest, flushing] = outage();
    report.limit(&first, longest, "ms", Some(100.0));
    report.limit("  `nft flush ruleset` itself", flushing, "ms", None);
    let outages = (0..size.slow_rounds + 2).map(|_| outage()[0]).collect();
    report.latency(&label("outage after `nft flush ruleset`"), outages, 100.0);
}

/// Changes another program's rules as kube-proxy does, and counts what that makes the agent do.
fn churn(node: &Cluster, agent: &Agent, size: &Size, report: &mut Report) {
    node.iptables(&service_rules(size.foreign_rules / 8));
    sleep(REST);
    let passes = || metric(agent, "berth_reconciles_total{reconciler=\"pods\"}");
    let (passes_before, before) = (passes(), processor_time(agent));
    for number in 0..CHURN {
        node.iptables(&format!(
            "*nat\n:KUBE-SEP-0-100 - [0:0]\n\
             -A KUBE-SEP-0-100 -p tcp -j DNAT --to-destination 10.100.0.{number}:8443\nCOMMIT"
        ));
    }
    let used = processor_time(agent) - before;

    let label = format!("{CHURN} foreign rule changes:");
    report.limit(
        &format!("{label} passes over the pods"),
        passes() - passes_before,
        "",
        Some(0.0),
    );
    report.limit(
        &format!("{label} processor time"),
        milliseconds(used),
        "ms",
        None,
    );
}

/// The longest time, around a flush, in which a client that keeps trying got no new connection;
/// and the time that the flush took.
pub fn outage(node: &Node, pod: &Host, port: u16, flush: &str) -> [f64; 2] {
    let flushed = AtomicBool::new(false);
    sleep(REST);
    thread::scope(|scope| {
        let flusher = scope.spawn(|| {
            sleep(Duration::from_millis(50));
            let ((), elapsed) = timed(|| node.nft(flush));
            flushed.store(true, Ordering::SeqCst);
            elapsed
        });
        let mut longest = 0.0_f64;
        loop {
            let is_last = flushed.load(Ordering::SeqCst);
            let gap = time_until(Instant::now(), || {
                let answer =
                    node.client
                        .ask_within(Duration::from_millis(5), Proto::Tcp, NODE, port);
                answer.is_ok_and(|answer| answer.who == pod.name)
            });
            longest = longest.max(gap);
            if is_last {
                break [longest, flusher.join().expect("flushing")];
            }
            sleep(Duration::from_millis(1));
        }
    })
}

/// The agent's share of one core while nothing happens.
pub fn idle_percent(agent: &Agent, size: &Size) -> f64 {
    let (window, before) = (
        Duration::from_secs(size.idle_seconds),
        processor_time(agent),
    );
    sleep(window);
    100.0 * (processor_time(agent) - before).div_duration_f64(window)
}

pub fn metric(agent: &Agent, name: &str) -> f64 {
    let text = agent.answers("/metrics", 200).expect("the agent's metrics");
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
    value.unwrap_or_else(|| panic!("there is no metric {name}"))
}

/// What the agent has used, with the programs that it ran.
pub fn processor_time(agent: &Agent) -> Duration {
    const TICK: Duration = Duration::from_millis(10);
    let clock = clock_getcpuclockid(Pid::from_raw(agent.pid().cast_signed()));
    let own = clock
        .and_then(|clock| clock.now())
        .expect("the agent's clock");
    let stat = files::read(format!("/proc/{}/stat", agent.pid()));
    let children = stat.split(' ').skip(15).take(2).flat_map(str::parse::<u32>);
    Duration::from(own) + TICK * children.sum::<u32>()
}

pub fn resident_mib(agent: &Agent) -> f64 {
    let status = files::read(format!("/proc/{}/status", agent.pid()));
    let mut words = status
        .split_whitespace()
        .skip_while(|word| *word != "VmRSS:");
    let kib: Option<f64> = words.nth(1).and_then(|word| word.parse().ok());
    kib.expect("the agent's RSS") / 1024.0
}
