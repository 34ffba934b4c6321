//! The running agent beside stand-ins for the other programs that work on the config folder.

use serde_json::json;

use super::*;

const MULTUS: &str = "/etc/cni/net.d/00-multus.conf";

fn configs() -> Vec<PathBuf> {
    let names = Runtime::default().configs().into_iter();
    names.map(|name| Path::new(CONF_DIR).join(name)).collect()
}

#[derive(Clone, Copy, Debug)]
enum Neighbour {
    Istio,
    Linkerd,
    ThinMultus,
    ThickMultus,
}

impl Neighbour {
    fn entry(self) -> Option<&'static str> {
        match self {
            Self::Istio => Some("istio-cni"),
            Self::Linkerd => Some("linkerd-cni"),
            Self::ThinMultus | Self::ThickMultus => None,
        }
    }

    /// What it does as it starts, and again after each rewrite by the primary.
    fn install(self) {
        let mut configs = configs();
        configs.retain(|path| path != Path::new(MULTUS));
        let Some(kind) = self.entry() else {
            let mut multus = json!({"cniVersion": "0.3.1", "name": "multus-cni-network",
                "type": "multus", "capabilities": {"portMappings": true}});
            match self {
                Self::ThinMultus => multus["delegates"] = json!([json_in(&configs[0]).unwrap()]),
                _ => multus["clusterNetwork"] = format!("/host{}", configs[0].display()).into(),
            }
            return files::replace(MULTUS, multus.to_string());
        };
        fs::copy("/opt/cni/bin/loopback", Path::new(BIN_DIR).join(kind)).unwrap();
        if let Self::Istio = self {
            configs.truncate(1);
        }
        for path in configs {
            edit(path, |list| {
                let plugins = list["plugins"].as_array_mut().unwrap();
                plugins.retain(|entry| entry["type"] != kind);
                plugins.push(json!({"type": kind}));
            });
        }
    }

    fn remove(self) {
        let Some(kind) = self.entry() else {
            return fs::remove_file(MULTUS).unwrap();
        };
        for path in configs().into_iter().rev() {
            edit(path, |list| {
                list["plugins"]
                    .as_array_mut()
                    .unwrap()
                    .retain(|entry| entry["type"] != kind)
            });
        }
        fs::remove_file(Path::new(BIN_DIR).join(kind)).unwrap();
    }

    fn chains(self, start: &str) -> Result<Value> {
        chains(format!("{start} {}", self.entry().unwrap_or_default()).trim_end())
    }

    fn lives_with_berth(self, comes_first: bool, leaves_first: bool) {
        eprintln!("{self:?} comes first: {comes_first}, leaves first: {leaves_first}");
        sample("flannel");
        if comes_first {
            self.install();
        }
        let agent = Agent::start();
        if !comes_first {
            eventually(|| chains("flannel berth"));
            self.install();
        }
        eventually(|| self.chains("flannel berth"));
        assert_eq!(Path::new(DERIVED).exists(), !comes_first);

        let mut rewritten = files::fixture("conflists/flannel/10-flannel.conflist");
        rewritten["plugins"][0]["again"] = true.into();
        files::write(FLANNEL, rewritten.to_string());
        eventually(|| {
            ensure!(files::read(configs().last().unwrap()).contains("berth") == comes_first);
            ensure!(comes_first || files::read(DERIVED).contains("again"));
            Ok(())
        });
        self.install();
        let chain = eventually(|| self.chains("flannel berth"));
        assert_eq!(chain["plugins"][0]["again"], true);

        if leaves_first {
            self.remove();
            settles(|| chains("flannel berth"));
        }
        agent.stop();
        agent::run(&["uninstall"]).text();
        if !leaves_first {
            self.chains("flannel portmap").unwrap();
            self.remove();
        }
        assert_eq!(files::tree(CONF_DIR), [Path::new(FLANNEL)]);
        assert_eq!(json_in(FLANNEL).unwrap(), rewritten);
    }

    fn in_every_order(self) {
        isolated(|| {
            Node::boot();
            for (comes_first, leaves_first) in
                [(true, true), (true, false), (false, true), (false, false)]
            {
                self.lives_with_berth(comes_first, leaves_first);
            }
        });
    }
}

#[test]
fn istio() {
    Neighbour::Istio.in_every_order();
}

#[test]
fn linkerd() {
    Neighbour::Linkerd.in_every_order();
}

#[test]
fn thin_multus() {
    Neighbour::ThinMultus.in_every_order();
}

#[test]
fn thick_multus() {
    Neighbour::ThickMultus.in_every_order();
}

/// Istio goes on watching the file that it first edited.
#[test]
fn a_file_that_istio_adopted_comes_back() {
    isolated(|| {
        Node::boot();
        sample("flannel");
        let _agent = Agent::start();
        eventually(|| chains("flannel berth"));
        Neighbour::Istio.install();
        fs::remove_file(DERIVED).unwrap();
        eventually(|| json_in(DERIVED));
    });
}

/// Lets `revert` undo what berth does; it says whether there was anything to undo. Returns the
/// finding with which the agent backs off, having checked that it returns once left alone.
fn against(mut revert: impl FnMut() -> bool + Send, chain: &str) -> String {
    let mut reverts = 0;
    let (_agent, finding) = meanwhile(
        || reverts += u32::from(revert()),
        || {
            let outcome = agent::run(&["install", "--output", "json"]);
            assert!(!outcome.success(), "{outcome}");
            finding(&outcome.json(), "chain-rival").unwrap();

            let agent = Agent::start();
            let found = eventually(|| finding(&agent.status()?, "chain-rival"));
            thread::sleep(Duration::from_secs(2));
            (agent, found)
        },
    );
    assert!(reverts < 20, "the rival had to revert {reverts} times");
    eventually(|| chains(chain));
    finding
}

#[test]
fn exclusive_cilium_is_not_fought() {
    isolated(|| {
        Node::boot();
        sample("cilium");
        let rename = || fs::rename(DERIVED, format!("{DERIVED}.cilium_bak")).is_ok();
        let finding = against(rename, "cilium-cni berth");
        assert!(finding.contains("cni.exclusive=false"), "{finding}");
    });
}

#[test]
fn a_rival_that_deletes_the_copy_is_not_fought() {
    isolated(|| {
        Node::boot();
        sample("flannel");
        against(|| fs::remove_file(DERIVED).is_ok(), "flannel berth");
    });
}

#[test]
fn a_rival_that_reverts_an_edit_is_not_fought() {
    isolated(|| {
        Node::boot();
        let (first, text) = (
            "/etc/cni/net.d/00-first.conflist",
            files::read(sample("flannel")),
        );
        fs::rename(FLANNEL, first).unwrap();
        let revert = || {
            let edited = files::read(first) != text;
            if edited {
                files::replace(first, &text);
            }
            edited
        };
        assert!(against(revert, "flannel berth").contains(first));
    });
}
