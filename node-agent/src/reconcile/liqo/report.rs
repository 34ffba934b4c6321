//! The findings about Liqo, their remedies, and when each is told.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_dataplane::finding::{Finding, Severity};

use super::ends::Fault;
use super::objects::{Gateway, InternalFabric};
use crate::output::abridge;
use crate::reconcile::Pass;
use crate::status::Event;

/// Liqo's programs get this long to follow a change before a difference counts.
pub const GRACE: Duration = Duration::from_secs(3);
/// How many of a gateway's links one finding names.
const MAX_NAMED: usize = 5;
const LIQO_PODS: &str = "app.kubernetes.io/part-of=liqo,app.kubernetes.io/name";

/// The code of a finding, and the reason of its Event.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind(&'static str, &'static str);

pub const CUT_OFF: Kind = Kind("liqo-cut-off", "LiqoCutOff");
pub const SOURCE_WRONG: Kind = Kind("liqo-source-wrong", "LiqoSourceWrong");
pub const SOURCE_CONFLICT: Kind = Kind("liqo-source-conflict", "LiqoSourceConflict");
pub const OBJECT_WRONG: Kind = Kind("liqo-object-wrong", "LiqoObjectWrong");
pub const UNSEEN: Kind = Kind("liqo-unseen", "LiqoUnseen");

#[derive(Clone)]
pub struct Problem {
    kind: Kind,
    finding: Finding,
}

impl Kind {
    pub fn at(
        self,
        object: impl Into<String>,
        evidence: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Problem {
        let severity = match self {
            CUT_OFF => Severity::Error,
            _ => Severity::Warning,
        };
        Problem {
            kind: self,
            finding: Finding::new(self.0, severity, object, evidence, remedy),
        }
    }

    fn of(fault: Fault) -> Self {
        match fault {
            Fault::Missing => Self("liqo-link-missing", "LiqoLinkMissing"),
            Fault::Down => Self("liqo-link-down", "LiqoLinkDown"),
            Fault::Id => Self("liqo-id-mismatch", "LiqoIdMismatch"),
            Fault::Remote => Self("liqo-remote-wrong", "LiqoRemoteWrong"),
            Fault::Address => Self("liqo-address-lost", "LiqoAddressLost"),
            Fault::Mtu => Self("liqo-mtu-mismatch", "LiqoMtuMismatch"),
        }
    }
}

impl Problem {
    /// A fault of this node's end.
    pub fn on_node(node: &str, fabric: &InternalFabric, fault: Fault, evidence: String) -> Self {
        let remedy = match fault {
            // Renewing this end alone would cut off a tunnel whose ends share an old id.
            Fault::Id => format!(
                "{}; its new address makes Liqo rebuild both ends. If this link keeps its id, \
                 delete it and {}. Liqo 1.2 no longer renumbers tunnels",
                restart_gateway(fabric),
                restart_fabric(node)
            ),
            _ => restart_fabric(node),
        };
        Kind::of(fault).at(tunnel(fabric), evidence, remedy)
    }

    /// One fault, in any number of a gateway's links.
    pub fn in_gateway(
        fabric: &InternalFabric,
        gateway: &Gateway,
        fault: Fault,
        mut links: Vec<String>,
    ) -> Self {
        abridge(&mut links, MAX_NAMED);
        Kind::of(fault).at(
            format!("gateway {gateway}"),
            links.join("; "),
            restart_gateway(fabric),
        )
    }

    /// The same fault, as the reason why nothing crosses the tunnel.
    pub fn cuts_off(&self) -> (String, String) {
        (self.finding.evidence.clone(), self.finding.remedy.clone())
    }
}

pub fn tunnel(fabric: &InternalFabric) -> String {
    format!("tunnel to {}/{}", fabric.namespace, fabric.name)
}

pub fn restart_fabric(node: &str) -> String {
    format!(
        "restart Liqo's fabric here: kubectl delete pod -A -l {LIQO_PODS}=fabric \
         --field-selector spec.nodeName={node}"
    )
}

pub fn restart_gateway(fabric: &InternalFabric) -> String {
    format!(
        "restart the gateway: kubectl delete pod -n {} -l networking.liqo.io/component=gateway",
        fabric.namespace
    )
}

pub fn check_controller() -> String {
    format!(
        "see why Liqo's controller is behind: kubectl get pod -A -l {LIQO_PODS}=controller-manager"
    )
}

/// Tells a problem once it has lasted: in status for as long as it does, and once as an Event.
#[derive(Default)]
pub struct Lasting(BTreeMap<(Kind, String), Seen>);

struct Seen {
    due: Instant,
    told: bool,
}

impl Lasting {
    pub fn tell(&mut self, problems: Vec<Problem>, now: Instant, pass: &mut Pass<'_>) {
        let mut earlier = std::mem::take(&mut self.0);
        for Problem { kind, finding } in problems {
            let key = (kind, finding.object.clone());
            let mut seen = earlier.remove(&key).unwrap_or(Seen {
                due: now + GRACE,
                told: false,
            });
            if now < seen.due {
                pass.again_at(seen.due);
            } else {
                if !std::mem::replace(&mut seen.told, true) {
                    let message = format!("{finding}. Remedy: {}", finding.remedy);
                    pass.event(Event::warning(kind.1, message));
                }
                pass.finding(finding);
            }
            self.0.insert(key, seen);
        }
    }
}
