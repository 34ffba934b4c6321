//! Liqo's fabric, which runs on each node, and its Geneve program, which runs in each gateway.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use berth_integration::machine::report_log;
use berth_tests::{Host, Running};

use crate::stand_in::{Role, StandIn};

pub const KUBECONFIG: &str = "/run/rig/shared/liqo.conf";
const FOLDER: &str = "BERTH_REAL_PRIMARIES";
/// Both programs talk to the API server alone, and with these they open no port.
const QUIET: &str = "--metrics-address=0 --health-probe-bind-address=0";

/// In the VM's own memory.
const LEADER: &str = "/ipc/leader.sock";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Release {
    /// Behaves as 1.0.1.
    StandIn,
    V1_0_1,
    V1_2_0,
}

pub enum Program {
    StandIn(StandIn),
    Real(Running),
}

impl Release {
    /// Holds `fabric`, `geneve` and `crds`.
    pub fn folder(self) -> Option<PathBuf> {
        let version = match self {
            Self::StandIn => return None,
            Self::V1_0_1 => "v1.0.1",
            Self::V1_2_0 => "v1.2.0",
        };
        let folder = env::var_os(FOLDER).unwrap_or_else(|| panic!("{FOLDER} is not set"));
        let folder = Path::new(&folder).join("liqo").join(version);
        assert!(
            folder.exists(),
            "no {}: see docs/compatibility.md",
            folder.display()
        );
        Some(folder)
    }

    /// Whether a link keeps its id when its GeneveTunnel gets another.
    pub fn keeps_old_ids(self) -> bool {
        self != Self::V1_2_0
    }

    /// Starts a program in the namespace `host`, on the node `node`.
    pub fn start(self, host: &Host, node: &str, role: Role) -> Program {
        let Some(folder) = self.folder() else {
            return Program::StandIn(StandIn::new(host, node, role));
        };
        let (program, flags) = match role {
            Role::Fabric => (
                "fabric",
                format!("--nodename={node} --podname=fabric-{node}"),
            ),
            Role::Gateway { name, namespace } => (
                "geneve",
                format!(
                    "--name={name} --namespace={namespace} --remote-cluster-id={name} --mode=server \
                     --gateway-uid=none --node-name={node} --pod-name=gw-{name} --container-name=geneve"
                ),
            ),
        };
        let mut command = Command::new(folder.join(program));
        command.env_clear().env("KUBECONFIG", KUBECONFIG);
        command.args(flags.split(' ')).args(QUIET.split(' '));
        Program::Real(host.enter(|| Running::start(&mut command, "")))
    }
}

/// Release 1.0's Geneve program waits until the gateway's main container tells it to start.
pub fn play_leader() {
    fs::create_dir_all(Path::new(LEADER).with_file_name("")).expect("making the socket's folder");
    let listener = UnixListener::bind(LEADER).expect("listening as the leader");
    thread::spawn(move || {
        for mut guest in listener.incoming().flatten() {
            let mut name = [0; b"geneve".len()];
            let told = guest
                .read_exact(&mut name)
                .and_then(|()| guest.write_all(b"Start geneve"));
            told.expect("starting the Geneve program");
        }
    });
}

impl Program {
    /// Lets the stand-in act on what has changed. The real one acts by itself.
    pub fn turn(&mut self) {
        match self {
            Self::StandIn(stand_in) => stand_in.turn(),
            Self::Real(program) => assert!(program.is_running(), "one of Liqo's programs ended"),
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if let (Self::Real(program), true) = (self, thread::panicking()) {
            report_log(&format!("liqo-{}", program.pid()), &program.log());
        }
    }
}
