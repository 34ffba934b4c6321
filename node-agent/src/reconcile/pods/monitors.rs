//! What has happened in nftables and inside pods since the last pass.

use std::collections::BTreeSet;
use std::os::fd::AsFd;

use berth_dataplane::finding::{Finding, Severity};
use berth_dataplane::hostport;
use berth_dataplane::netlink::Link;
use berth_dataplane::netlink::nft::{Monitor, Touched};
use berth_dataplane::watch::{self, PodChange};
use nix::poll::{PollFd, PollFlags};

use crate::firewall::portmap;

pub struct Monitors {
    /// Each is missing where the kernel refused it, and the finding says why.
    firewall: Result<Monitor, Finding>,
    pods: Result<watch::Pods, Finding>,
    heard: Heard,
}

#[derive(Default)]
pub struct Heard {
    pub table: bool,
    pub portmap: bool,
    pub pods: BTreeSet<PodChange>,
}

impl Heard {
    /// Whether anything changed in the pod behind `veth`.
    pub fn concerns(&self, veth: &Link) -> bool {
        let netns = veth.peer.and_then(|peer| peer.netns);
        netns.is_some_and(|id| {
            [PodChange::Link(id), PodChange::Route(id)]
                .iter()
                .any(|change| self.pods.contains(change))
        })
    }
}

impl Monitors {
    pub fn open() -> Self {
        let deaf = |object, cause: String, remedy| {
            let evidence =
                format!("its changes cannot be heard ({cause}), so repairs take up to 10 s");
            Finding::new("changes-polled", Severity::Info, object, evidence, remedy)
        };
        Self {
            firewall: Monitor::open().map_err(|error| {
                deaf(
                    "nftables",
                    error.to_string(),
                    "give the agent CAP_NET_ADMIN",
                )
            }),
            pods: watch::Pods::open().map_err(|error| {
                deaf(
                    "every pod",
                    error.to_string(),
                    "give the agent CAP_NET_BROADCAST",
                )
            }),
            heard: Heard::default(),
        }
    }

    pub fn refusals(&self) -> impl Iterator<Item = &Finding> {
        self.firewall
            .as_ref()
            .err()
            .into_iter()
            .chain(self.pods.as_ref().err())
    }

    pub fn is_deaf(&self) -> bool {
        self.refusals().next().is_some()
    }

    pub fn descriptors(&self) -> Vec<PollFd<'_>> {
        let firewall = self
            .firewall
            .iter()
            .map(|monitor| PollFd::new(monitor.as_fd(), PollFlags::POLLIN));
        firewall
            .chain(self.pods.iter().map(watch::Pods::descriptor))
            .collect()
    }

    /// Whether anything of berth's may have changed. Other programs' churn is only skimmed.
    pub fn drain(&mut self) -> bool {
        let heard = &mut self.heard;
        if let Ok(firewall) = &mut self.firewall {
            firewall.drain(|touched| match touched {
                Touched::Table(table) | Touched::NewChain { table, .. }
                    if table == hostport::TABLE =>
                {
                    heard.table = true
                }
                Touched::Table(table) => heard.portmap |= table == portmap::TABLE,
                Touched::NewChain { chain, .. } => heard.portmap |= chain.starts_with("CNI-DN-"),
                Touched::Anything => (heard.table, heard.portmap) = (true, true),
            });
        }
        if let Ok(pods) = &mut self.pods {
            heard.pods.extend(pods.drain());
        }
        heard.table || heard.portmap || !heard.pods.is_empty()
    }

    pub fn take(&mut self) -> Heard {
        std::mem::take(&mut self.heard)
    }
}
