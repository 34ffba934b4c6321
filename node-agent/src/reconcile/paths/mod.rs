//! Follows the primary, and proves the path to each target.

pub(super) mod prover;
mod readiness;
mod sources;
mod track;

use std::net::IpAddr;
use std::path::{self, PathBuf};
use std::time::Instant;

use anyhow::Context;
use berth_dataplane::STATE_DIR;
use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::gate::Hold;
use berth_dataplane::netlink::RouteSocket;
use berth_dataplane::primary::{Hop, Proof, SUBNET_ENV};
use nix::poll::PollFd;

use self::prover::Prover;
use self::readiness::Readiness;
pub(crate) use self::sources::SourcesFile;
use self::track::{Obstacle, Track};
use super::{Cause, Pass, Reconciler};
use crate::config::{Destination, Mode};
use crate::status::{self, Path};

const MAX_PATHS: usize = 128;

pub struct Paths {
    routes: RouteSocket,
    readiness: Readiness,
    tracks: Vec<Track>,
    /// What an earlier agent proved, for targets whose pods Kubernetes has yet to name.
    inherited: Vec<Path>,
    file: SourcesFile,
}

impl Paths {
    pub fn new() -> anyhow::Result<Self> {
        let file = SourcesFile::new();
        Ok(Self {
            routes: RouteSocket::open()?,
            readiness: Readiness::default(),
            tracks: Vec::new(),
            inherited: file.read(),
            file,
        })
    }

    /// Keeps the track of each path that is still wanted.
    fn adopt(&mut self, wanted: Vec<Path>) {
        let mut earlier = std::mem::take(&mut self.tracks);
        for path in wanted {
            let same =
                |other: &Path| other.target == path.target && other.destination == path.destination;
            let mut track = (earlier.extract_if(.., |track| same(&track.path)).next())
                .or_else(|| {
                    self.inherited
                        .extract_if(.., |old| same(old))
                        .next()
                        .map(Track::new)
                })
                .unwrap_or_else(|| Track::new(path.clone()));
            track.path.probe = path.probe;
            self.tracks.push(track);
        }
    }

    fn prove(&mut self, proof: Option<&Proof>, pass: &mut Pass<'_>) -> anyhow::Result<()> {
        for track in &mut self.tracks {
            let obstacle = match (track.path.destination, proof) {
                (None, _) => Obstacle {
                    reason: "no running pod is known to match it".to_owned(),
                    finding: Some((
                        "target-unmatched",
                        "check the target's namespace and selector; pod targets need Kubernetes",
                    )),
                },
                (_, None) => Obstacle {
                    reason: "no primary CNI is configured yet".to_owned(),
                    finding: None,
                },
                (Some(destination), Some(proof)) => {
                    match proof.judge(Hop::observe(destination, &mut self.routes)?.as_ref()) {
                        Ok(way) => {
                            track.follow(destination, way, pass);
                            continue;
                        }
                        Err(fault) => Obstacle {
                            reason: fault.to_string(),
                            finding: pass.facts.primary.ready.then_some((
                                "path-unrouted",
                                "check that the target is a pod on a live node; if so, \
                                 restart the primary CNI's daemon on this node",
                            )),
                        },
                    }
                }
            };
            track.block(obstacle, pass);
        }
        Ok(())
    }

    fn observe(&mut self, pass: &mut Pass<'_>) -> anyhow::Result<()> {
        if pass.facts.chain.source.is_none() {
            self.readiness = Readiness::default();
            pass.facts.primary = status::Primary::default();
            return self.prove(None, pass);
        }
        let proof = self.readiness.observe(&mut self.routes, pass)?;
        self.prove(Some(&proof), pass)
    }

    fn remove(&mut self, pass: &mut Pass<'_>) -> anyhow::Result<()> {
        self.tracks.clear();
        self.readiness = Readiness::default();
        pass.facts.paths.clear();
        pass.facts.primary = status::Primary {
            name: pass.facts.chain.primary,
            ..status::Primary::default()
        };
        self.file.remove()?;
        Hold::reset_all(path::Path::new(STATE_DIR)).context("cannot remove the hold clocks")
    }

    fn provers(&self) -> impl Iterator<Item = &Prover> {
        self.tracks.iter().filter_map(|track| track.prover.as_ref())
    }
}

impl Reconciler for Paths {
    fn name(&self) -> &'static str {
        "paths"
    }

    fn causes(&self) -> &'static [Cause] {
        &[Cause::Network, Cause::Cluster, Cause::Facts]
    }

    fn folders(&self) -> Vec<PathBuf> {
        path::Path::new(SUBNET_ENV)
            .parent()
            .map(PathBuf::from)
            .into_iter()
            .collect()
    }

    fn descriptors(&self) -> Vec<PollFd<'_>> {
        self.provers().flat_map(Prover::descriptors).collect()
    }

    fn drain(&mut self) -> bool {
        let mut answered = false;
        for prover in self
            .tracks
            .iter_mut()
            .filter_map(|track| track.prover.as_mut())
        {
            answered |= prover.collect(Instant::now());
        }
        answered
    }

    fn reconcile(&mut self, pass: &mut Pass<'_>) -> anyhow::Result<()> {
        if pass.mode == Mode::Remove {
            return self.remove(pass);
        }
        self.adopt(wanted(pass));
        let observed = self.observe(pass);
        if observed.is_err() {
            // What could not be observed is not ready.
            pass.facts.primary.ready = false;
            pass.facts.primary.passes_pods = false;
            for track in &mut self.tracks {
                let reason = "the kernel's state could not be read".to_owned();
                track.block(
                    Obstacle {
                        reason,
                        finding: None,
                    },
                    pass,
                );
            }
        }
        pass.facts.paths = self.tracks.iter().map(|track| track.path.clone()).collect();
        observed.and(self.file.write(&pass.facts.paths))
    }
}

/// A path for each address of each target, and one with no address for a target that has none.
fn wanted(pass: &mut Pass<'_>) -> Vec<Path> {
    let (configured, resolved) = (
        pass.config.targets.as_deref().unwrap_or_default(),
        &pass.cluster.targets,
    );
    let pods = |name: &str| resolved.iter().find(|target| target.name == name);
    let named = configured.iter().map(|target| {
        let addresses: &[IpAddr] = match &target.destination {
            Destination::Address(address) => std::slice::from_ref(address),
            Destination::Pods(_) => pods(&target.name).map_or(&[], |pods| &pods.addresses),
        };
        (&target.name, target.probe, addresses)
    });
    let others = (resolved.iter())
        .filter(|pods| configured.iter().all(|target| target.name != pods.name))
        .map(|pods| (&pods.name, pods.probe, &pods.addresses[..]));

    let mut paths = Vec::new();
    for (name, probe, addresses) in named.chain(others) {
        let destinations = addresses.iter().copied().map(Some);
        paths.extend(
            destinations
                .chain(addresses.is_empty().then_some(None))
                .map(|destination| Path {
                    target: name.clone(),
                    destination,
                    probe,
                    ..Path::default()
                }),
        );
    }
    if paths.len() > MAX_PATHS {
        pass.finding(Finding::new(
            "too-many-paths",
            Severity::Warning,
            "targets",
            format!(
                "they have {} addresses; only the first {MAX_PATHS} are proven",
                paths.len()
            ),
            "narrow the targets' selectors",
        ));
        paths.truncate(MAX_PATHS);
    }
    paths
}
