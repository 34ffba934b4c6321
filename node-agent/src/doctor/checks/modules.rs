//! The kernel modules that the node needs.

use berth_dataplane::finding::Severity::{Error, Warning};

use super::{Case, Code, Outcome};
use crate::host::kernel::Module;
use crate::leftovers::{Cni, bridge_of};

pub fn needed(case: &Case<'_>, outcome: &mut Outcome) {
    let modules = match &case.snapshot.modules {
        Ok(modules) => modules,
        Err(error) => return outcome.unknown(error),
    };
    let mut needed = vec![
        ("veth", Error, "pods' links"),
        ("nf_conntrack", Error, "Services and hostPorts"),
        ("nf_nat", Error, "Services and hostPorts"),
    ];
    needed.push(("nf_tables", Warning, "berth and iptables-nft"));
    if case.uses_bridge() {
        needed.push(("bridge", Error, "the pods' bridge"));
    }
    if matches!(case.cni, Some(Cni::Calico | Cni::Canal | Cni::Weave)) {
        needed.push(("ip_set", Error, "network policy"));
    }
    // Which tunnel a primary wants shows only when it fails to come up.
    if case.snapshot.pending.is_some() {
        needed.push(("vxlan", Warning, "a VXLAN overlay"));
        needed.extend((case.cni == Some(Cni::Calico)).then_some((
            "ipip",
            Warning,
            "Calico in IPIP mode",
        )));
    }
    if !case.node.daemons(&Cni::Liqo.parts()).is_empty() {
        needed.push(("geneve", Error, "Liqo's tunnels"));
    }
    // Liqo before 1.0 and Weave bring their own legacy iptables.
    if case.cni == Some(Cni::Weave)
        || case.node.runs("liqonet")
        || case.node.link_named("liqo.vxlan").is_some()
    {
        needed.push(("ip_tables", Warning, "a pod that brings legacy iptables"));
    }
    for (name, severity, purpose) in needed {
        if let Module::Missing(why) = modules.get(name) {
            let remedy = format!("install or allow the module, then: modprobe {name}");
            outcome.found(
                Code::ModuleMissing,
                severity,
                format!("module {name}"),
                format!("it is needed for {purpose}, but {why}"),
                remedy,
            );
        }
    }
}

impl Case<'_> {
    pub(super) fn uses_bridge(&self) -> bool {
        self.cni == Some(Cni::Weave) || self.live.and_then(bridge_of).is_some()
    }
}
