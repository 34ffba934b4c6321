//! The endpoints.

use std::process::Command;

use berth_tests::{Running, isolated};

use super::*;

fn has_metrics(agent: &Agent, wanted: &[&str]) -> Result<String> {
    let text = agent.answers("/metrics", 200)?;
    for line in wanted {
        ensure!(
            text.lines().any(|each| each == *line),
            "no {line} in {text}"
        );
    }
    Ok(text)
}

#[test]
fn metrics_follow_the_status_and_pass_promtool() {
    isolated(|| {
        let (cluster, _, agent) = proven_node(Kind::Flannel);
        let path = |value| {
            format!("berth_path_ready{{target=\"gateway\",destination=\"{TARGET}\"}} {value}")
        };
        has_metrics(&agent, &["berth_ready 1", "berth_degraded 0", &path(1)]).unwrap();
        cluster.ip("route del 10.244.1.0/24");
        let finding = "berth_findings{code=\"path-unrouted\",severity=\"warning\"} 1";
        let text = eventually(|| has_metrics(&agent, &["berth_degraded 1", finding, &path(0)]));

        // promtool reads the older format, in which a counter's own name has the suffix.
        let lint = Running::start(Command::new("promtool").args(["check", "metrics"]), text).wait();
        assert!(
            lint.stderr
                .lines()
                .all(|line| line.ends_with("_total no help text")),
            "{lint}"
        );
        agent.answers("/other", 404).unwrap();
    });
}
