//! The rig's stand-ins, with a chain that real containerd can run: the real bridge plugin in the
//! name of flannel's, and the real ptp plugin in the name of Calico's.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use berth_tests::files::{self, BIN_DIR, CONF_DIR};
use berth_tests::{Kind, StandIn, Step};
use serde_json::json;

use super::{Primary, Stage, install_plugin, install_reference_plugins};
use crate::machine::{Machine, site};

/// A stand-in for flannel, Calico or Canal on machines 1 to `machines`.
#[derive(Clone, Copy)]
pub struct Replayed {
    pub kind: Kind,
    pub machines: u8,
}

impl Primary for Replayed {
    fn kind(&self) -> Kind {
        self.kind
    }

    fn stages<'a>(&'a self, machine: &'a Machine) -> Vec<Stage<'a>> {
        let stage = |&step| Box::new(move || self.take(step, machine)) as Stage;
        self.kind.steps().iter().map(stage).collect()
    }
}

impl Replayed {
    pub fn take(&self, step: Step, machine: &Machine) {
        if step == Step::Files {
            return self.write_files(machine);
        }
        let peers = (1..=self.machines)
            .filter(|number| *number != machine.site.number)
            .map(site);
        StandIn::new(self.kind, machine, machine.site.clone(), peers.collect()).take(step);
    }

    fn write_files(&self, machine: &Machine) {
        install_reference_plugins(machine);
        let (name, number) = (self.kind.name(), machine.site.number);
        let file = format!("10-{name}.conflist");
        let mut conflist = files::fixture(&format!("conflists/{name}/{file}"));
        let entry = &mut conflist["plugins"][0];
        let length = if name == "calico" { 26 } else { 24 };
        entry["mtu"] = 1450.into();
        entry["ipam"] = json!({
            "type": "host-local",
            "subnet": format!("10.244.{number}.0/{length}"),
            "routes": [{"dst": "0.0.0.0/0"}],
        });
        if name == "flannel" {
            entry["isGateway"] = true.into();
            entry["hairpinMode"] = true.into();
            install_wrapper(machine, "flannel", "/run/flannel/subnet.env", "bridge");
        } else {
            install_wrapper(machine, "calico", "/var/lib/calico/nodename", "ptp");
        }
        if self.kind == Kind::Canal {
            self.take(Step::NodeName, machine);
        }
        files::write(machine.file(CONF_DIR).join(file), format!("{conflist:#}"));
    }
}

/// Like the plugin `name`, the wrapper refuses ADD until its daemon has written `needed`.
fn install_wrapper(machine: &Machine, name: &str, needed: &str, delegate: &str) {
    let script = format!(
        r#"#!/bin/sh
if [ "$CNI_COMMAND" = ADD ] && [ ! -e {needed} ]; then
  echo '{{"code": 999, "msg": "{needed} does not exist"}}'
  exit 1
fi
exec {BIN_DIR}/{delegate}
"#
    );
    let source = machine.file("/tmp").join(name);
    files::write(&source, script);
    fs::set_permissions(&source, fs::Permissions::from_mode(0o755)).expect("making a script run");
    install_plugin(machine, &source, name);
}
