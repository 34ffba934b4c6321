//! Full and read-only folders.

use std::fs;

use berth_tests::files::{BIN_DIR, CONF_DIR, RECORDS, STATE_DIR};
use berth_tests::isolate::BIN;
use serde_json::json;

use super::*;

fn passes(agent: &Agent, reconciler: &str) -> f64 {
    let metrics = agent.answers("/metrics", 200).unwrap();
    let counter = format!("berth_reconciles_total{{reconciler=\"{reconciler}\"}} ");
    let count = metrics.lines().find_map(|line| line.strip_prefix(&counter));
    count.unwrap().parse().unwrap()
}

fn drafts(folder: &str) -> Vec<String> {
    let mut names = files::names(folder);
    names.retain(|name| name.ends_with(".tmp") || (folder == RECORDS && name.starts_with('.')));
    names
}

fn healing_goes_on_when_run_has(fault: DiskFault) {
    let node = node_with(Kind::CalicoVxlan);
    let run = Disk::mount(STATE_DIR);
    let agent = join();
    let old = run_pod(&node, "old", 8080);
    settles(|| is_well(&agent));

    run.fail(fault);
    let new = run_pod(&node, "new", 8081);
    node.client.expect(&new, NODE, 8081);
    eventually(|| names(&agent, "record-unwritten", fault.cause()));
    let before = passes(&agent, "pods");
    steadily(|| agent.answers("/readyz", 200));
    let spent = passes(&agent, "pods") - before;
    assert!(spent < 15.0, "each failed write starts another: {spent}");
    node.flush_ruleset();
    old.ip("route del 10.71.0.0/16");
    eventually(|| serves(&node, &old, 8080).and(has_route(&old)));

    run.mend();
    eventually(|| serves(&node, &new, 8081).and(is_well(&agent)));
    assert_eq!([drafts(STATE_DIR), drafts(RECORDS)].concat(), [""; 0]);
}

#[test]
fn run_is_full() {
    isolated(|| healing_goes_on_when_run_has(DiskFault::NoBytes));
}

#[test]
fn run_is_out_of_inodes() {
    isolated(|| healing_goes_on_when_run_has(DiskFault::NoInodes));
}

#[test]
fn run_is_read_only() {
    isolated(|| healing_goes_on_when_run_has(DiskFault::ReadOnly));
}

#[test]
fn a_pod_whose_del_could_not_remove_its_record_is_collected() {
    isolated(|| {
        let node = node_with(Kind::CalicoVxlan);
        node.serve(NODE, 8080);
        let run = Disk::mount(STATE_DIR);
        let agent = join();
        let web = run_pod(&node, "web", 8080);
        run.fail(DiskFault::ReadOnly);
        web.stop();
        eventually(|| names(&agent, "reconcile-failed", DiskFault::ReadOnly.cause()));
        eventually(|| serves(&node, &node, 8080));
        run.mend();
        eventually(|| web.is_forgotten().and(is_well(&agent)));
    });
}

#[test]
fn a_full_run_leaves_no_source_published_that_is_not_true() {
    isolated(|| {
        let node = node_with(Kind::Flannel);
        agent::configure(&json!({"targets": [{"name": "gateway", "address": TARGET}]}));
        let run = Disk::mount(STATE_DIR);
        let _agent = join();
        let says_ready = |wanted| {
            let sources = files::read(format!("{STATE_DIR}/sources.json"));
            ensure!(sources.contains("\"ready\": true") == wanted, "{sources}");
            Ok(())
        };
        settles(|| says_ready(true));
        run.fail(DiskFault::NoBytes);
        node.ip("route del 10.244.1.0/24");
        eventually(|| says_ready(false));
    });
}

#[test]
fn an_agent_that_cannot_make_its_lock_says_why_and_changes_nothing() {
    isolated(|| {
        node_with(Kind::CalicoVxlan);
        let run = Disk::mount(STATE_DIR);
        for fault in [DiskFault::NoInodes, DiskFault::ReadOnly] {
            run.fail(fault);
            let outcome = agent::spawn(&["run"]).expect_end();
            let is_named = outcome.stderr.contains(fault.cause());
            assert!(!outcome.success() && is_named, "{outcome}");
            assert!(!outcome.stderr.contains("root"), "{outcome}");
            assert_eq!(Runtime::default().configs(), ["10-calico.conflist"]);
            run.mend();
        }
        // One that was killed has left the file.
        drop(join());
        run.fail(DiskFault::ReadOnly);
        join();
    });
}

#[test]
fn the_chain_is_joined_once_its_folders_take_writes() {
    isolated(|| {
        let (bin, conf) = (Disk::mount(BIN_DIR), Disk::mount(CONF_DIR));
        let node = node_with(Kind::CalicoVxlan);
        let installed = format!("{BIN_DIR}/berth");
        for fault in DiskFault::ALL {
            bin.fail(fault);
            conf.fail(fault);
            let agent = Agent::start();
            eventually(|| names(&agent, "binary-not-installed", fault.cause()));
            assert!(!fs::exists(&installed).unwrap());
            bin.mend();
            eventually(|| names(&agent, "reconcile-failed", fault.cause()));
            assert!(fs::read(&installed).unwrap() == fs::read(format!("{BIN}/berth")).unwrap());
            assert_eq!(Runtime::default().configs(), ["10-calico.conflist"]);
            let web = Runtime::default().run(node.pod("web"));
            web.stop();

            conf.mend();
            eventually(|| is_well(&agent));
            agent.stop();
            assert_eq!([drafts(BIN_DIR), drafts(CONF_DIR)].concat(), [""; 0]);
            fs::remove_file(format!("{CONF_DIR}/01-berth.conflist")).unwrap();
            fs::remove_file(&installed).unwrap();
        }
    });
}

#[test]
fn pods_start_and_stop_while_the_plugin_cannot_follow_a_rewrite() {
    isolated(|| {
        let conf = Disk::mount(CONF_DIR);
        let node = node_with(Kind::CalicoVxlan);
        rewrite_source(1399);
        agent::run(&["install"]).text();
        for (fault, mtu) in DiskFault::ALL.into_iter().zip(1400..) {
            rewrite_source(mtu);
            conf.fail(fault);
            let web = run_pod(&node, &format!("web{mtu}"), 8080);
            node.client.expect(&web, NODE, 8080);
            web.stop();
            web.is_forgotten().unwrap();
            chain_has_mtu(mtu - 1).unwrap();
            assert_eq!(drafts(CONF_DIR), [""; 0]);

            conf.mend();
            run_pod(&node, &format!("next{mtu}"), 8081).stop();
            chain_has_mtu(mtu).unwrap();
        }
    });
}
