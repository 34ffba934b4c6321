//! Whether packets cross each tunnel and come back, and the status that says so.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::netlink::{Family, Link};
use berth_dataplane::primary::Way;
use nix::poll::PollFd;

use super::ids::{Ids, NODE, PORT};
use super::intent::Intent;
use crate::config::{self, Mode, Probe};
use crate::reconcile::Pass;
use crate::reconcile::paths::prover::{Prover, Verdict};
use crate::status::{self, Event};

/// With the 3 s that make a silence, a break shows within 4 s.
const INTERVAL: Duration = Duration::from_secs(1);

/// Why a fabric is not ready.
#[derive(Clone)]
pub struct Obstacle {
    pub reason: String,
    /// The finding's code and remedy; `None` for what is about to pass.
    pub finding: Option<(&'static str, String)>,
}

impl Obstacle {
    pub fn new(code: &'static str, reason: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            finding: Some((code, remedy.into())),
        }
    }
}

#[derive(Default)]
pub struct Health {
    provers: BTreeMap<(String, Family), Prover>,
}

impl Health {
    pub fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.provers.values().flat_map(Prover::descriptors)
    }

    /// Says whether an answer has come.
    pub fn drain(&mut self) -> bool {
        let collect = |prover: &mut Prover| prover.collect(Instant::now());
        self.provers
            .values_mut()
            .map(collect)
            .filter(|answered| *answered)
            .count()
            > 0
    }

    /// Sends the probes that are due, and sets the fabrics' status.
    pub fn judge(
        &mut self,
        fabrics: &[config::Fabric],
        intents: &BTreeMap<String, Intent>,
        obstacles: &BTreeMap<String, Obstacle>,
        links: &[Link],
        pass: &mut Pass<'_>,
    ) {
        let mut earlier = std::mem::take(&mut self.provers);
        let mut rows = Vec::new();
        for fabric in fabrics {
            let (name, intent) = (&fabric.name, intents.get(&fabric.name));
            let link = links
                .iter()
                .find(|link| link.name == Ids::of(name).link(NODE));
            let probed = match intent.zip(link) {
                Some((intent, link)) => self.probe(name, intent, link, &mut earlier, pass),
                None => Some(Obstacle::new(
                    "fabric-down",
                    "this node has no end of its tunnel",
                    "see the other findings",
                )),
            };
            let obstacle = obstacles.get(name).cloned().or(probed);
            tell(name, obstacle.as_ref(), pass);
            let gateway = intent.and_then(|intent| intent.gateway.as_ref());
            let end = intent.and_then(|intent| intent.end.as_ref());
            rows.push(status::Fabric {
                name: name.clone(),
                ready: obstacle.is_none(),
                cidrs: fabric.cidrs.clone(),
                gateway: gateway.map(|gateway| gateway.pod()),
                remote: gateway.map(|gateway| gateway.address),
                source: end.map(|end| end.endpoint.source),
                device: link.map(|link| link.name.clone()),
                mtu: link.map(|link| link.mtu),
                reason: obstacle.map(|obstacle| obstacle.reason),
            });
        }
        pass.facts.fabrics = rows;
    }

    /// Probes in each family that the fabric carries.
    fn probe(
        &mut self,
        name: &str,
        intent: &Intent,
        link: &Link,
        earlier: &mut BTreeMap<(String, Family), Prover>,
        pass: &mut Pass<'_>,
    ) -> Option<Obstacle> {
        let (now, mut obstacle) = (Instant::now(), None);
        let gateway = intent
            .gateway
            .as_ref()
            .map(|gateway| format!("{} ({})", gateway.pod(), gateway.address));
        let gateway = gateway.unwrap_or_default();
        for family in Family::BOTH
            .into_iter()
            .filter(|family| intent.carries(*family))
        {
            let version = if family == Family::V4 { "IPv4" } else { "IPv6" };
            let mut sources = intent.end.iter().flat_map(|end| end.endpoint.sources());
            let Some(source) = sources.find(|source| Family::of(*source) == family) else {
                obstacle.get_or_insert(Obstacle::new(
                    "fabric-down",
                    format!("this node has no proven {version} path to the gateway pod {gateway}"),
                    format!("give the pod network {version}, or take that family out of the fabric's cidrs"),
                ));
                continue;
            };
            let way = Way {
                source,
                device: link.name.clone(),
                index: link.index,
                route: gateway.clone(),
            };
            let key = (name.to_owned(), family);
            let mut prover = (earlier.remove(&key).filter(|prover| prover.way == way))
                .unwrap_or_else(|| {
                    Prover::new(way, Probe::Icmp, Ids::of(name).echo(family), now).every(INTERVAL)
                });
            let subject = format!("{version} probes through the tunnel to {gateway}");
            obstacle = obstacle.or(match prover.advance(now) {
                Verdict::Answered => None,
                Verdict::Probing => Some(Obstacle {
                    reason: format!("{subject} have no answer yet"),
                    finding: None,
                }),
                Verdict::Silent(error) => Some(Obstacle::new(
                    "fabric-silent",
                    format!("{subject} get no answer{}", error.map(|error| format!(": {error}")).unwrap_or_default()),
                    format!(
                        "check the agent on the gateway's node, and that firewalls and network policy \
                         pass UDP port {PORT} between this node and the gateway pod, both ways"
                    ),
                )),
            });
            pass.again_at(prover.due());
            self.provers.insert(key, prover);
        }
        obstacle
    }
}

fn tell(name: &str, obstacle: Option<&Obstacle>, pass: &mut Pass<'_>) {
    let object = format!("fabric {name}");
    let was_ready = (pass.facts.fabrics.iter()).any(|row| row.name == name && row.ready);
    let Some(Obstacle { reason, finding }) = obstacle else {
        if !was_ready {
            pass.event(Event::normal(
                "FabricReady",
                format!("{object}: probes cross the tunnel"),
            ));
        }
        return;
    };
    if was_ready {
        pass.event(Event::warning("FabricDown", format!("{object}: {reason}")));
    }
    if let Some((code, remedy)) = finding {
        // An agent that may build nothing is not at fault for what is not built.
        let severity = if pass.mode == Mode::Observe {
            Severity::Info
        } else {
            Severity::Error
        };
        pass.finding(Finding::new(code, severity, object, reason, remedy));
    }
}
