//! The rig's stand-ins, with a chain that real containerd can run: the real bridge plugin in the
//! name of flannel's, and the real ptp plugin in the name of Calico's.

use berth_tests::files::{self, BIN_DIR, CONF_DIR};
use berth_tests::{Kind, LOCALHOST, StandIn, Step};
use serde_json::json;

use super::{Primary, Stage, install_reference_plugins, install_script, sample_conflist};
use crate::machine::{Machine, site};

/// A stand-in for flannel, Canal or Calico with VXLAN on machines 1 to `machines`.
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
        let stage = |steps: &'a &[Step]| {
            Box::new(move || steps.iter().for_each(|step| self.take(*step, machine))) as Stage
        };
        self.recorded_order().iter().map(stage).collect()
    }
}

impl Replayed {
    /// As the real programs go; the steps of one stage follow within milliseconds.
    fn recorded_order(&self) -> &'static [&'static [Step]] {
        use Step::*;
        match self.kind {
            Kind::Flannel | Kind::Canal => &[
                &[Files],
                &[Link],
                &[Address],
                &[Netfilter, SubnetEnv, Routes, Healthy],
            ],
            Kind::FlannelHostGw => &[&[Files], &[Netfilter, SubnetEnv, Routes, Healthy]],
            Kind::CalicoVxlan => &[
                &[Files],
                &[NodeName],
                &[Link],
                &[Address],
                &[Routes, Block],
                &[Netfilter, Healthy],
            ],
            other => panic!("{other:?} has no stand-in that runs under containerd"),
        }
    }

    /// Takes one step, in its turn or not.
    pub fn take(&self, step: Step, machine: &Machine) {
        // Felix answers from its start, with 503 until it is ready.
        let (has_felix, ready) = (
            self.kind == Kind::CalicoVxlan,
            machine.file("/run/felix-ready"),
        );
        match step {
            Step::Files => return self.write_files(machine),
            Step::Link if has_felix => {
                machine.serve_readiness(LOCALHOST, 9099, move || ready.exists())
            }
            Step::Healthy if has_felix => return files::write(ready, ""),
            _ => {}
        }
        let peers = (1..=self.machines)
            .filter(|number| *number != machine.site.number)
            .map(site);
        StandIn::new(self.kind, machine, machine.site.clone(), peers.collect()).take(step);
    }

    fn write_files(&self, machine: &Machine) {
        install_reference_plugins(machine);
        let (name, number) = (self.kind.name(), machine.site.number);
        let (file, mut conflist) = sample_conflist(self.kind);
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
    install_script(machine, &script, &format!("{BIN_DIR}/{name}"));
}
