//! Real flannel and Calico, from a folder of their programs. They run as a machine's daemons, with
//! the commands and settings of their own manifests, so that a scenario chooses when each starts.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use berth_tests::Kind;
use berth_tests::files::{self, CONF_DIR};
use berth_tests::isolate::{PATH, bind};
use berth_tests::poll::stretched;
use berth_tests::primary::POD_CIDR;
use serde_json::json;

use super::{
    Primary, SCRIPTS, Stage, install_plugin, install_reference_plugins, install_script,
    sample_conflist,
};
use crate::kubernetes::{ControlPlane, KUBECONFIG};
use crate::machine::{Machine, SHARED};

const FOLDER: &str = "BERTH_REAL_PRIMARIES";

/// Restarts a program that ends, as kubelet and Calico's runit do. Felix ends to reload.
const SUPERVISOR: &str = r#"#!/bin/sh
name=$1; shift
trap 'kill $child; wait; exit' TERM
while :; do "$@" & child=$!; echo $child >/run/$name.pid; wait $child; sleep 1; done
"#;
/// confd reloads BIRD with runit's `sv hup bird`.
const SV: &str = "#!/bin/sh\nkill -HUP $(cat /run/$2.pid)\n";

/// Nothing may look beyond the lab: no usage reports, and no cloud or metadata service.
const CALICO_OFFLINE: &str =
    "FELIX_USAGEREPORTINGENABLED=false FELIX_AWSSRCDSTCHECK=DoNothing FELIX_METADATAADDR=None";
/// Felix may have been built without its BPF programs. It would guess the iptables backend from
/// kubelet's rules, but here it can start before kubelet.
const CALICO_COMMON: &str = "DATASTORE_TYPE=kubernetes FELIX_DATASTORETYPE=kubernetes
    WAIT_FOR_DATASTORE=true CALICO_MANAGE_CNI=false FELIX_XDPENABLED=false FELIX_IPV6SUPPORT=false
    FELIX_HEALTHENABLED=true FELIX_DEFAULTENDPOINTTOHOSTACTION=ACCEPT FELIX_LOGFILEPATH=None
    FELIX_LOGSEVERITYSYS=None FELIX_IPTABLESBACKEND=NFT";
/// Felix rereads its rules and routes often, so that a quarrel with berth shows within a test.
const CALICO_RESYNC: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Real {
    kind: Kind,
    programs: PathBuf,
}

impl Real {
    /// The programs in the folder that `BERTH_REAL_PRIMARIES` names.
    pub fn current(kind: Kind) -> Self {
        Self::load(kind, "")
    }

    /// An earlier release, from that folder's `previous`.
    pub fn previous(kind: Kind) -> Self {
        Self::load(kind, "previous")
    }

    fn load(kind: Kind, subfolder: &str) -> Self {
        let source = env::var_os(FOLDER).unwrap_or_else(|| panic!("{FOLDER} is not set"));
        let source = Path::new(&source).join(subfolder);
        let real = Self {
            kind,
            programs: Path::new(SHARED).join(format!("real{subfolder}")),
        };
        for name in real.needs() {
            let path = source.join(name);
            assert!(
                path.exists(),
                "{kind:?} needs {}: see docs/compatibility.md",
                path.display()
            );
        }
        fs::create_dir_all(&real.programs).expect("making a mount point");
        bind(source, &real.programs);
        real
    }

    fn needs(&self) -> &'static [&'static str] {
        match self.kind {
            Kind::Flannel | Kind::FlannelHostGw => &["flanneld", "flannel"],
            Kind::Canal => &["flanneld", "calico-node", "calico", "calico-crds"],
            Kind::CalicoVxlan => &["calico-node", "calico", "calico-crds"],
            Kind::CalicoIpip | Kind::CalicoNoEncap => {
                &["calico-node", "calico", "calico-crds", "bird", "confd"]
            }
            Kind::Kindnet | Kind::Weave => panic!("{:?} has only a stand-in", self.kind),
        }
    }

    fn has(&self, program: &str) -> bool {
        self.needs().contains(&program)
    }

    /// Stops its daemons, as the deletion of its pod does.
    pub fn stop(&self, machine: &Machine) {
        for (name, _) in self.daemons(machine) {
            machine.stop(name);
        }
    }

    /// Each daemon's name, and its program with arguments.
    fn daemons(&self, machine: &Machine) -> Vec<(&'static str, String)> {
        let flanneld = format!(
            "flanneld --ip-masq --kube-subnet-mgr --healthz-port=8081 --kubeconfig-file={KUBECONFIG}
             --iface={}",
            machine.address()
        );
        let bird = "bird -R -d -s /var/run/calico/bird.ctl -c /etc/calico/confd/config/bird.cfg";
        let all = [
            ("flanneld", "flanneld", flanneld),
            ("calico-node", "felix", "calico-node -felix".into()),
            ("confd", "confd", "calico-node -confd".into()),
            ("bird", "bird", bird.into()),
        ];
        let used = all.into_iter().filter(|(needed, ..)| self.has(needed));
        used.map(|(_, name, line)| (name, line)).collect()
    }

    fn environment(&self, machine: &Machine) -> String {
        let mode = match self.kind {
            Kind::CalicoVxlan => {
                "CALICO_NETWORKING_BACKEND=vxlan IP=autodetect
                 CALICO_IPV4POOL_IPIP=Never CALICO_IPV4POOL_VXLAN=Always"
            }
            Kind::CalicoIpip => {
                "CALICO_NETWORKING_BACKEND=bird IP=autodetect CALICO_IPV4POOL_IPIP=Always"
            }
            Kind::CalicoNoEncap => {
                "CALICO_NETWORKING_BACKEND=bird IP=autodetect CALICO_IPV4POOL_IPIP=Never"
            }
            _ => "CALICO_NETWORKING_BACKEND=none USE_POD_CIDR=true",
        };
        let resync = stretched(CALICO_RESYNC).as_secs();
        let (name, programs) = (&machine.name, self.programs.display());
        format!(
            "{CALICO_OFFLINE} {CALICO_COMMON} {mode}
             FELIX_IPTABLESREFRESHINTERVAL={resync} FELIX_NFTABLESREFRESHINTERVAL={resync}
             FELIX_ROUTEREFRESHINTERVAL={resync}
             CALICO_IPV4POOL_CIDR={POD_CIDR}
             PATH={programs}:{SCRIPTS}:{PATH} KUBECONFIG={KUBECONFIG}
             NODE_NAME={name} NODENAME={name} FELIX_FELIXHOSTNAME={name}"
        )
    }

    /// What the init containers do.
    fn write_files(&self, machine: &Machine) {
        install_reference_plugins(machine);
        let (file, mut conflist) = sample_conflist(self.kind);
        let plugins: &[_] = if self.has("calico") {
            &["calico", "calico-ipam"]
        } else {
            &["flannel"]
        };
        for name in plugins {
            install_plugin(machine, &self.programs.join(plugins[0]), name);
        }
        if self.has("flanneld") {
            let backend = if self.kind == Kind::FlannelHostGw {
                "host-gw"
            } else {
                "vxlan"
            };
            let network = json!({"Network": POD_CIDR, "Backend": {"Type": backend}});
            files::write(
                machine.file("/etc/kube-flannel/net-conf.json"),
                network.to_string(),
            );
        }
        if self.has("confd") {
            self.write_bird_templates(machine);
        }
        let folder = machine.file(CONF_DIR);
        if self.has("calico") {
            conflist["plugins"][0]["nodename"] = machine.name.as_str().into();
            files::write(folder.join("calico-kubeconfig"), files::read(KUBECONFIG));
            files::write(folder.join(file), format!("{conflist:#}"));
        } else {
            files::replace(folder.join(file), format!("{conflist:#}"));
        }
    }

    fn write_bird_templates(&self, machine: &Machine) {
        let source = self.programs.join("confd");
        for path in files::tree(&source) {
            let relative = path.strip_prefix(&source).expect("a path below its folder");
            if !relative.to_string_lossy().contains("bird6") {
                files::write(
                    machine.file("/etc/calico/confd").join(relative),
                    files::read(&path),
                );
            }
        }
        for folder in ["/etc/calico/confd/config", "/run/calico"] {
            fs::create_dir_all(machine.file(folder)).expect("making BIRD's folders");
        }
    }

    /// What calico-node does before it starts any daemon.
    fn register(&self, machine: &Machine) {
        let environment = self.environment(machine);
        for flags in [
            "-startup",
            "-allocate-tunnel-addrs -allocate-tunnel-addrs-run-once",
        ] {
            // Nodes that start together can collide in the API, and the container then restarts.
            berth_tests::eventually(|| {
                let outcome = machine.exec(&format!("{environment} calico-node {flags}"));
                anyhow::ensure!(outcome.success(), "calico-node {flags}: {outcome}");
                Ok(())
            });
        }
    }

    fn start_daemons(&self, machine: &Machine) {
        install_script(machine, SUPERVISOR, &format!("{SCRIPTS}/supervise"));
        install_script(machine, SV, &format!("{SCRIPTS}/sv"));
        let environment = self.environment(machine);
        for (name, line) in self.daemons(machine) {
            machine.spawn(name, &format!("{environment} supervise {name} {line}"));
        }
    }
}

impl Primary for Real {
    fn kind(&self) -> Kind {
        self.kind
    }

    fn prepare(&self, api: &ControlPlane) {
        if self.has("calico-crds") {
            let definitions = self.programs.join("calico-crds");
            api.kubectl(&format!(
                "apply --server-side --filename {}",
                definitions.display()
            ));
            api.kubectl("wait --for=condition=Established --timeout=3m crd --all");
        }
    }

    fn stages<'a>(&'a self, machine: &'a Machine) -> Vec<Stage<'a>> {
        let mut stages: Vec<Stage> = vec![Box::new(|| self.write_files(machine))];
        if self.has("calico-node") {
            stages.push(Box::new(|| self.register(machine)));
        }
        stages.push(Box::new(|| self.start_daemons(machine)));
        stages
    }
}
