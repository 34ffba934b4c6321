//! Handing a node back, with the real portmap.

use berth_tests::files::STATE_DIR;
use serde_json::json;

use super::*;

const PORTMAP: &str = "/opt/cni/bin/portmap";

/// A node on which berth serves one pod with a hostPort and a route.
struct Installed {
    node: Cluster,
    web: Sandbox,
    before: BTreeMap<PathBuf, String>,
}

impl Installed {
    fn new(prepare: impl FnOnce()) -> Self {
        let node = flannel_node();
        prepare();
        let before = cni_files();
        agent::configure(&json!({"routes": [{"dst": "10.71.0.0/16"}]}));
        agent::run(&["install"]).text();
        let web = Runtime::default().run(node.pod("web").ports(tcp_and_udp(8080)));
        Self { node, web, before }
    }

    /// Does `work` while one connection keeps talking and new ones keep coming.
    fn while_serving<T>(&self, work: impl FnOnce() -> T) -> T {
        let client = &self.node.client;
        let connection = client.connect(Proto::Tcp, NODE, 8080);
        let talk = || {
            connection.expect(&self.web);
            client.expect(&self.web, NODE, 8080);
        };
        let outcome = meanwhile(talk, work);
        talk();
        outcome
    }

    fn expect_intact(&self) {
        chains("flannel berth").unwrap();
        assert!(Path::new(INSTALLED).exists() && self.node.ruleset().contains("table inet berth"));
        self.node.client.expect_both(&self.web, NODE, 8080);
    }

    /// Requires that nothing of berth is left, and that portmap's own DEL frees the port.
    fn expect_handed_back(&self) {
        assert_eq!(cni_files(), self.before);
        assert!(
            !Path::new(STATE_DIR).exists(),
            "{:?}",
            files::tree(STATE_DIR)
        );
        assert!(!self.node.ruleset().contains("berth"));
        assert_eq!(self.web.route_to(REMOTE)["dst"], "default");
        self.node.client.expect_both(&self.web, NODE, 8080);

        self.web.stop();
        self.node.serve(NODE, 8080);
        self.node.client.expect(&self.node, NODE, 8080);
    }
}

fn hands_back(prepare: impl FnOnce(), listing: &str, rule: &str) {
    let installed = Installed::new(prepare);
    installed.while_serving(|| {
        agent::run(&["uninstall"]).text();
        agent::run(&["uninstall"]).text();
    });
    assert!(installed.node.run(listing).contains(rule));
    installed.expect_handed_back();
}

#[test]
fn ports_answer_throughout_with_iptables_nft() {
    isolated(|| hands_back(|| {}, "iptables-nft-save", "CNI-DN-"));
}

#[test]
fn ports_answer_throughout_with_nftables() {
    let choose = || {
        edit(FLANNEL, |list| {
            list["plugins"][1]["backend"] = "nftables".into()
        })
    };
    isolated(|| hands_back(choose, "nft list table ip cni_hostport", "dnat"));
}

#[test]
fn ports_answer_throughout_with_iptables_legacy() {
    let choose = || {
        for tool in ["iptables", "ip6tables"] {
            for suffix in ["", "-save", "-restore"] {
                let link = format!("/usr/sbin/{tool}{suffix}");
                fs::remove_file(&link).unwrap();
                std::os::unix::fs::symlink("xtables-legacy-multi", link).unwrap();
            }
        }
    };
    isolated(|| hands_back(choose, "iptables-legacy-save", "CNI-DN-"));
}

#[test]
fn it_can_be_killed_at_any_point_and_run_again() {
    isolated(|| {
        let installed = Installed::new(|| {});
        installed.while_serving(|| {
            let mut patience = Duration::from_millis(4);
            let mut uninstall = agent::spawn(&["uninstall"]);
            while !uninstall.ends_within(patience) {
                uninstall.kill();
                let named = active().unwrap().to_string().contains("\"berth\"");
                assert!(!named || Path::new(INSTALLED).exists());
                patience = patience.mul_f32(1.4);
                uninstall = agent::spawn(&["uninstall"]);
            }
            uninstall.wait().text();
        });
        installed.expect_handed_back();
    });
}

#[test]
fn pods_that_come_and_go_meanwhile_keep_their_ports_and_leave_no_rule() {
    isolated(|| {
        let installed = Installed::new(|| {});
        let node = &installed.node;
        let (mut running, mut stopped, mut port) = (Vec::new(), Vec::new(), 9000);
        let churn = || {
            port += 1;
            let spec = node.pod(&format!("pod{port}")).ports([tcp(port)]);
            running.push((port, Runtime::default().run(spec)));
            if running.len() > 3 {
                let (_, oldest) = running.remove(0);
                // portmap's DEL can fail beside its ADD for the same pod; a kubelet tries again.
                eventually(|| {
                    let calls = oldest.calls("DEL", &active()?);
                    ensure!(calls.into_iter().all(|call| call.run().success()));
                    Ok(())
                });
                oldest.unplug();
                fs::remove_file(oldest.cache_file()).unwrap();
                stopped.push(oldest.id.clone());
            }
        };
        meanwhile(churn, || {
            eventually(|| {
                ensure!(files::names(files::CACHE_DIR).len() > 6, "too few pods yet");
                Ok(())
            });
            agent::run(&["uninstall"]).text()
        });
        for (port, pod) in &running {
            node.client.expect(pod, NODE, *port);
        }
        let rules = node.run("iptables-save");
        assert!(!stopped.iter().any(|id| rules.contains(id)), "{rules}");
        installed.expect_handed_back();
    });
}

#[test]
fn ports_that_the_primarys_chain_cannot_map_stop_the_removal() {
    isolated(|| {
        let node = Node::boot();
        sample("bridge");
        agent::configure(&json!({"hostPorts": true}));
        agent::run(&["install"]).text();
        let web = Runtime::default().run(node.pod("web").ports([tcp(8080)]));
        let outcome = agent::run(&["uninstall"]);
        assert!(
            !outcome.success() && outcome.stdout.contains("default/web"),
            "{outcome}"
        );
        node.client.expect(&web, NODE, 8080);

        web.stop();
        agent::run(&["uninstall"]).text();
        chains("bridge").unwrap();
    });
}

#[test]
fn without_portmap_berth_stays_and_names_the_pods() {
    isolated(|| {
        let installed = Installed::new(|| {});
        fs::rename(PORTMAP, "/opt/portmap").unwrap();
        let outcome = installed.while_serving(|| agent::run(&["uninstall"]));
        assert!(
            !outcome.success() && outcome.stdout.contains("default/web"),
            "{outcome}"
        );
        installed.expect_intact();

        fs::rename("/opt/portmap", PORTMAP).unwrap();
        agent::run(&["uninstall"]).text();
        installed.expect_handed_back();
    });
}

#[test]
fn the_chain_is_not_given_to_a_portmap_that_is_missing() {
    isolated(|| {
        Node::boot();
        sample("flannel");
        agent::run(&["install"]).text();
        fs::remove_file(PORTMAP).unwrap();
        let outcome = agent::run(&["uninstall"]);
        assert!(
            !outcome.success() && outcome.stdout.contains(PORTMAP),
            "{outcome}"
        );
        chains("flannel berth").unwrap();
    });
}

#[test]
fn a_running_agent_refuses_the_commands_and_obeys_its_mode() {
    isolated(|| {
        let installed = Installed::new(|| {});
        let agent = Agent::start();
        for command in ["install", "uninstall"] {
            let outcome = agent::run(&[command]);
            assert!(
                !outcome.success() && outcome.stderr.contains("is running"),
                "{outcome}"
            );
        }
        installed.expect_intact();

        installed.while_serving(|| {
            agent::configure(&json!({"mode": "remove"}));
            settles(|| {
                let status = agent.status()?;
                ensure!(status["removed"] == true, "{}", status["findings"]);
                Ok(())
            });
        });
        agent.stop();
        installed.expect_handed_back();
    });
}

#[test]
fn a_half_installed_node_is_cleaned() {
    isolated(|| {
        Node::boot();
        agent::run(&["uninstall"]).text();
        sample("flannel");
        let before = cni_files();
        let damages: [fn(); 3] = [
            || fs::remove_file(INSTALLED).unwrap(),
            || fs::rename(DERIVED, "/etc/cni/net.d/.berth.tmp").unwrap(),
            || {
                files::write(DERIVED, "");
                fs::rename(INSTALLED, "/opt/cni/bin/.berth.tmp").unwrap();
            },
        ];
        for damage in damages {
            agent::run(&["install"]).text();
            damage();
            agent::run(&["uninstall"]).text();
            assert_eq!(cni_files(), before);
        }
    });
}

#[test]
fn an_operators_own_entry_stops_the_removal() {
    isolated(|| {
        let by_hand = || edit(FLANNEL, |list| list["plugins"][1]["type"] = "berth".into());
        let installed = Installed::new(by_hand);
        assert!(!Path::new(DERIVED).exists());
        let outcome = agent::run(&["uninstall"]);
        assert!(
            !outcome.success() && outcome.stdout.contains(FLANNEL),
            "{outcome}"
        );
        installed.expect_intact();
    });
}

#[test]
fn the_binary_stays_for_a_chain_that_crio_has_cached() {
    isolated(|| {
        let installed = Installed::new(|| {});
        let record = Path::new(files::CACHE_DIR).join("cbr0-crio-eth0");
        fs::copy(installed.web.cache_file(), &record).unwrap();
        edit(&record, |record| {
            record["containerId"] = "crio".into();
            record["netns"] = "/var/run/netns/59b62f77-45c3-70fb-bc36-ceea9048fc14".into();
            record["capabilityArgs"] = json!({});
            record["result"] = json!({"ips": [{"address": "10.244.0.200/24"}]});
        });
        let outcome = agent::run(&["uninstall"]);
        assert!(
            !outcome.success() && outcome.stdout.contains("CRI-O"),
            "{outcome}"
        );
        chains("flannel portmap").unwrap();
        assert!(Path::new(INSTALLED).exists());

        fs::remove_file(record).unwrap();
        agent::run(&["uninstall"]).text();
        installed.expect_handed_back();
    });
}

#[test]
fn the_systemd_units_capabilities_are_enough() {
    isolated(|| {
        let unit = include_str!("../../../../install/berth-agent.service");
        let granted = unit
            .lines()
            .filter_map(|line| line.strip_prefix("CapabilityBoundingSet="));
        let granted = granted.collect::<Vec<_>>().join(" ");
        let set = format!(
            "-all,{}",
            granted
                .replace("CAP_", "+")
                .replace(' ', ",")
                .to_lowercase()
        );

        let installed = Installed::new(|| {});
        fs::remove_file(INSTALLED).unwrap();
        // As the reference plugins' archive leaves it.
        std::os::unix::fs::chown(BIN_DIR, Some(1001), None).unwrap();
        for verb in ["install", "uninstall"] {
            let agent = agent::command(&[verb]);
            let mut confined = std::process::Command::new("setpriv");
            confined.args(["--no-new-privs", "--bounding-set", &set]);
            confined.arg(agent.get_program()).args(agent.get_args());
            Running::start(&mut confined, "").wait().text();
        }
        installed.expect_handed_back();
    });
}
