//! The events of one namespace that concern its end.

use std::collections::BTreeSet;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use berth_dataplane::netlink::nft::{Monitor, Touched};
use berth_dataplane::watch::{Change, Network};
use nix::poll::{PollFd, PollFlags};

pub struct Monitors {
    network: Network,
    tables: Monitor,
    own_table: &'static str,
    /// The indexes of the tunnels, and of the links that they run over.
    pub tunnels: BTreeSet<u32>,
    pub carriers: BTreeSet<u32>,
    /// The end may have changed since this was last cleared.
    pub touched: bool,
}

impl Monitors {
    /// In the calling thread's namespace, which they keep alive.
    pub fn open(own_table: &'static str) -> Result<Self> {
        Ok(Self {
            network: (Network::open().and_then(Network::with_details))
                .context("cannot subscribe to rtnetlink")?,
            tables: Monitor::open()?,
            own_table,
            tunnels: BTreeSet::new(),
            carriers: BTreeSet::new(),
            touched: true,
        })
    }

    pub fn descriptors(&self) -> [PollFd<'_>; 2] {
        [
            self.network.descriptor(),
            PollFd::new(self.tables.as_fd(), PollFlags::POLLIN),
        ]
    }

    /// Empties the queues, and says whether another nftables table that `matters` has changed.
    pub fn drain(&mut self, matters: impl Fn(&str) -> bool) -> bool {
        self.touched |= self.network.drain().iter().any(|change| match change {
            Change::Link(index) => self.tunnels.contains(index) || self.carriers.contains(index),
            Change::Address(index) | Change::Detail(index) => self.tunnels.contains(index),
            // IPv6 names `lo` as the link of an unreachable route.
            Change::Route(Some(index)) => self.tunnels.contains(index) || *index == 1,
            Change::Route(None) | Change::Rule | Change::Lost => true,
        });
        let mut other = false;
        self.tables.drain(|event| match event {
            Touched::Table(table) | Touched::NewChain { table, .. } => {
                self.touched |= table == self.own_table;
                other |= matters(table);
            }
            Touched::Anything => (self.touched, other) = (true, true),
        });
        other
    }
}
