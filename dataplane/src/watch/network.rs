//! Changes to the links, addresses, routes and rules of the caller's network namespace.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use netlink_packet_core::parse_u32;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use nix::libc;
use nix::poll::{PollFd, PollFlags};

use crate::netlink::{attribute, messages};

const GROUPS: [u32; 7] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
];

/// Reads per drain, so that a storm cannot keep the caller here.
pub(super) const MAX_READS: usize = 1024;
/// Only the start of a notification is read; the kernel discards the rest.
const READ_BYTES: usize = 8192;
/// Where `ifinfomsg`, `ifaddrmsg` and `ndmsg` all hold the link's index.
const INDEX: std::ops::Range<usize> = 4..8;
const RTMSG_BYTES: usize = 12;
const NETCONFMSG_BYTES: usize = 4;
const NETCONFA_IFINDEX: u16 = 1;
const RTM_DELNETCONF: u16 = 81;

/// Where to look again. Links are given by index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    Link(u32),
    Address(u32),
    /// A route out of this link; `None` for a blackhole or several next hops.
    Route(Option<u32>),
    Rule,
    /// One of this link's neighbours or sysctls; see [`Network::with_details`].
    Detail(u32),
    /// Events were lost: anything may have changed.
    Lost,
}

/// A subscription to rtnetlink's notifications.
pub struct Network {
    socket: Socket,
}

impl Network {
    /// Subscribes. Look at the kernel after this, never only before.
    pub fn open() -> io::Result<Self> {
        subscribe().map(|socket| Self { socket })
    }

    /// Also hears of neighbours, which change all the time, and of the sysctls that have events.
    pub fn with_details(self) -> io::Result<Self> {
        self.socket.add_membership(libc::RTNLGRP_NEIGH)?;
        self.socket.add_membership(libc::RTNLGRP_IPV4_NETCONF)?;
        Ok(self)
    }

    pub fn descriptor(&self) -> PollFd<'_> {
        PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)
    }

    /// Empties the queue.
    pub fn drain(&mut self) -> Vec<Change> {
        let mut changes = Vec::new();
        let mut datagram = Vec::with_capacity(READ_BYTES);
        for _ in 0..MAX_READS {
            datagram.clear();
            match self.socket.recv(&mut datagram, 0) {
                Ok(_) => changes.extend(changes_in(&datagram)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => changes.push(Change::Lost),
            }
        }
        changes.dedup();
        changes
    }
}

pub(super) fn subscribe() -> io::Result<Socket> {
    let mut socket = Socket::new(NETLINK_ROUTE)?;
    socket.bind_auto()?;
    socket.set_non_blocking(true)?;
    for group in GROUPS {
        socket.add_membership(group)?;
    }
    Ok(socket)
}

fn changes_in(datagram: &[u8]) -> impl Iterator<Item = Change> {
    messages(datagram).filter_map(|message| {
        let Ok(message) = message else {
            return Some(Change::Lost);
        };
        let (kind, payload) = (message.message_type(), message.payload());
        let is_news = !is_bridge_port_state(kind, payload);
        is_news.then(|| change(kind, payload).unwrap_or(Change::Lost))
    })
}

/// A bridge announces each port again 15 s after it joins. Changes to the link come separately.
fn is_bridge_port_state(kind: u16, payload: &[u8]) -> bool {
    kind == libc::RTM_NEWLINK && payload.first() == Some(&(libc::AF_BRIDGE as u8))
}

fn change(kind: u16, payload: &[u8]) -> Option<Change> {
    let index = || parse_u32(payload.get(INDEX)?).ok();
    match kind {
        libc::RTM_NEWLINK | libc::RTM_DELLINK => index().map(Change::Link),
        libc::RTM_NEWADDR | libc::RTM_DELADDR => index().map(Change::Address),
        libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
            let link = attribute(payload.get(RTMSG_BYTES..)?, libc::RTA_OIF);
            Some(Change::Route(link.and_then(|link| parse_u32(link).ok())))
        }
        libc::RTM_NEWRULE | libc::RTM_DELRULE => Some(Change::Rule),
        libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH | libc::RTM_GETNEIGH => index().map(Change::Detail),
        libc::RTM_NEWNETCONF | RTM_DELNETCONF => {
            let index = attribute(payload.get(NETCONFMSG_BYTES..)?, NETCONFA_IFINDEX)?;
            parse_u32(index).ok().map(Change::Detail)
        }
        _ => None,
    }
}
