//! The node's readiness, beside the gate that it mirrors; and the agent as a service.

use std::os::unix::net::UnixDatagram;

use berth_tests::poll::PATIENCE;
use berth_tests::{
    PEER, Runtime, Step, eventually_within, isolated, isolated_for, settles, steadily,
};
use nix::sys::signal::Signal;

use super::*;

#[test]
fn calico_without_a_tunnel_is_ready_when_felix_is() {
    isolated(|| {
        let cluster = Cluster::boot();
        let mut calico = cluster.primary(Kind::CalicoNoEncap).without(Step::Block);
        calico.until(Step::Routes);
        cluster.ip("route add blackhole 10.99.0.0/16");
        let agent = Agent::start();
        eventually(|| unready(&agent, "calico-node"));
        calico.finish();
        eventually(|| agent.answers("/readyz", 200));
    });
}

#[test]
fn a_bare_tunl0_is_passed_over_for_felix_and_not_for_the_block_route() {
    isolated(|| {
        let cluster = Cluster::boot();
        let mut calico = cluster.primary(Kind::CalicoNoEncap);
        calico.until(Step::Routes);
        cluster.ip("link add tunl0 up type bridge");
        let agent = Agent::start();
        settles(|| unready(&agent, "tunl0 to get an address"));
        calico.finish();
        eventually(|| agent.answers("/readyz", 200));
    });
}

#[test]
fn a_tunnel_is_forgotten_once_the_primary_has_long_done_without_it() {
    isolated_for(SETTLING * 2, || {
        let (cluster, _, agent) = proven_node(Kind::Flannel);
        eventually(|| entry()?["waitFor"].get(0).cloned().context("no waitFor"));
        cluster.ip(&format!(
            "link del flannel.1; route add 10.244.1.0/24 via {PEER}"
        ));
        settles(|| unready(&agent, "flannel.1"));
        eventually_within(SETTLING, || agent.answers("/readyz", 200));
        assert_eq!(entry().unwrap()["waitFor"].get(0), None);
    });
}

#[test]
fn an_entry_that_omits_flannels_subnet_file_is_reported_as_holding() {
    isolated(|| {
        let cluster = Cluster::boot();
        let mut flannel = cluster.primary(Kind::Flannel);
        flannel.finish();
        std::fs::rename("/run/flannel/subnet.env", "/run/moved.env").unwrap();
        let plugins = json!([
            {"type": "flannel", "subnetFile": "/run/moved.env"},
            {"type": "berth", "primary": "flannel"},
        ]);
        let template = json!({"cniVersion": "1.0.0", "name": "cbr0", "plugins": plugins});
        files::replace(flannel.conflist(), template.to_string());
        let agent = Agent::start();
        settles(|| unready(&agent, "/run/flannel/subnet.env"));
        let report = berth_tests::agent::run(&["doctor"]).stdout;
        assert!(report.contains("primary-not-ready"), "{report}");
    });
}

#[test]
fn an_expired_hold_is_ready_but_degraded_and_the_next_outage_holds_again() {
    isolated(|| {
        let cluster = Cluster::boot();
        let mut flannel = cluster.primary(Kind::Flannel);
        flannel.until(Step::Address);
        let keys = json!({"type": "berth", "primary": "flannel", "holdSeconds": 0.2});
        let template =
            json!({"cniVersion": "1.0.0", "name": "cbr0", "plugins": [{"type": "flannel"}, keys]});
        files::replace(flannel.conflist(), template.to_string());
        let agent = Agent::start();
        eventually(|| unready(&agent, "subnet.env"));
        steadily(|| unready(&agent, "subnet.env"));

        Runtime::default().run(cluster.pod("web"));
        assert!(eventually(|| finding(&agent, "hold-expired")).contains("subnet.env"));
        let status = agent.status().unwrap();
        let flags = [
            &status["ready"],
            &status["degraded"],
            &status["primary"]["ready"],
        ];
        assert_eq!(flags, [true, true, false]);

        flannel.finish();
        eventually(|| events(&agent, "PrimaryReady").pop().context("not yet"));
        std::fs::remove_file("/run/flannel/subnet.env").unwrap();
        eventually(|| unready(&agent, "subnet.env"));
    });
}

/// In a pod the agent cannot see BIRD, for which the plugin may be holding pods.
#[test]
fn an_agent_that_cannot_see_bird_leaves_the_hold_clock_running() {
    isolated(|| {
        let cluster = Cluster::boot();
        let mut calico = cluster.primary(Kind::CalicoIpip);
        calico.until(Step::Block);
        let web = cluster.pod("web").key("primary", "calico").wire();
        web.call("ADD").set("waitSeconds", 0).refused();
        let runs = || {
            let names = files::names(files::STATE_DIR);
            ensure!(
                names.iter().any(|name| name.starts_with("hold-")),
                "no clock"
            );
            Ok(())
        };
        std::fs::remove_file(berth_tests::bird::CONTROL).unwrap();
        let agent = Agent::start();
        eventually(|| agent.answers("/readyz", 200));
        steadily(runs);

        calico.finish();
        eventually(|| runs().err().context("the clock still runs"));
    });
}

#[test]
fn other_modes_are_not_ready_yet_let_a_rollout_go_on() {
    isolated(|| {
        let cluster = Cluster::boot();
        cluster.primary(Kind::Flannel).finish();
        agent::configure(&json!({"mode": "observe", "targets": [gateway()]}));
        let agent = Agent::start();
        eventually(|| proven(&agent, "gateway", TUNNEL, "flannel.1"));
        unready(&agent, "observe").unwrap();
        agent.answers("/readyz?rollout", 200).unwrap();

        agent::configure(&json!({"mode": "remove", "targets": [gateway()]}));
        eventually(|| unready(&agent, "remove"));
        eventually(|| agent.answers("/readyz?rollout", 200));
        agent.stop();
        assert_eq!(files::names(files::STATE_DIR), [""; 0]);
    });
}

#[test]
fn one_agent_runs_at_a_time_and_stopping_it_undoes_nothing() {
    isolated(|| {
        let (_cluster, _, mut agent) = proven_node(Kind::Flannel);
        for words in [
            &["run", "--listen", "127.0.0.1:19781"][..],
            &["install"],
            &["uninstall"],
        ] {
            let refused = agent::run(words);
            assert!(
                !refused.success() && refused.stderr.contains("another berth-agent"),
                "{refused}"
            );
        }
        agent.signal(Signal::SIGHUP);
        steadily(|| agent.answers("/readyz", 200));
        let before = [CHAIN, SOURCES].map(files::read);
        agent.stop();
        assert_eq!([CHAIN, SOURCES].map(files::read), before);
    });
}

#[test]
fn systemd_hears_of_the_start_before_any_primary_exists_and_logs_can_be_json() {
    isolated(|| {
        let _cluster = Cluster::boot();
        let systemd = UnixDatagram::bind("/run/notify").unwrap();
        systemd.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut command = agent::command(&["run", "--log-format", "json"]);
        let agent = Agent::start_with(command.env("NOTIFY_SOCKET", "/run/notify"));
        let mut message = [0; 256];
        while !message.starts_with(b"READY=1") {
            systemd.recv(&mut message).unwrap();
        }
        let log = agent.log();
        let lines: Vec<Value> = log
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        assert!(
            lines.iter().any(|line| line["reason"] == "AgentStarted"),
            "{log}"
        );
    });
}
