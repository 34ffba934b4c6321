//! `wait` and `status`.

use berth_tests::{Step, isolated};

use super::*;

#[test]
fn wait_outlasts_an_absent_agent_and_a_late_primary_and_prints_the_source() {
    isolated(|| {
        let cluster = Cluster::boot();
        let mut flannel = cluster.primary(Kind::Flannel);
        flannel.until(Step::Files);
        let mut path = agent::spawn(&["wait", "--target", "gateway", "--timeout", "2m"]);
        let mut node = agent::spawn(&["wait", "--timeout", "120"]);
        eventually(|| path.log().find("no agent answers").context("silent"));
        let _agent = start_agent();
        eventually(|| node.log().find("subnet.env").context("silent"));
        node.expect_blocked("with only flannel's files");

        flannel.until(Step::Healthy);
        assert!(node.expect_end().success());
        path.expect_blocked("without the peer's route");
        flannel.finish();
        assert_eq!(path.expect_end().text(), format!("{TUNNEL}\n"));
        let report = agent::run(&["wait", "--target", "gateway", "--output", "json"]).ok();
        assert_eq!(
            (&report["source"], &report["device"]),
            (&json!(TUNNEL), &json!("flannel.1"))
        );
    });
}

#[test]
fn a_wait_that_runs_out_says_why_and_prints_no_source() {
    isolated(|| {
        let (cluster, _, agent) = proven_node(Kind::Flannel);
        cluster.ip("route del 10.244.1.0/24");
        eventually(|| broken(&agent, Some(TUNNEL), "default via"));
        for (target, cause) in [("gateway", "no route"), ("gatewy", "[\"gateway\"]")] {
            let failed = agent::run(&["wait", "--target", target, "--timeout", "1s"]);
            assert!(!failed.success() && failed.stdout.is_empty(), "{failed}");
            assert!(failed.stderr.contains(cause), "{failed}");
        }
    });
}

#[test]
fn status_renders_what_the_agent_knows() {
    isolated(|| {
        let (_cluster, _, agent) = proven_node(Kind::Flannel);
        let text = agent::run(&["status"]).text();
        for words in [
            "flannel, ready",
            "01-berth.conflist holds berth",
            TUNNEL,
            "NetworkReady",
        ] {
            assert!(text.contains(words), "{text}");
        }
        let report = agent::run(&["status", "--output", "json", "--listen", "0.0.0.0:19780"]).ok();
        assert_eq!(report["paths"], agent.status().unwrap()["paths"]);

        agent.stop();
        let failed = agent::run(&["status", "--output", "json"]);
        assert!(
            !failed.success() && failed.json()["error"].is_string(),
            "{failed}"
        );
    });
}
