//! Changes inside pods, heard from the node's namespace, so that no pod's is held open.

use std::collections::BTreeSet;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd};

use netlink_sys::Socket;
use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

use super::network::{MAX_READS, subscribe};

/// Where a netlink header holds the message's type.
const KIND_END: usize = 6;

/// Where to look again. A namespace is given by its id, as in a host veth's peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PodChange {
    /// A link or an address, and perhaps routes with it.
    Link(i32),
    Route(i32),
    /// Events were lost: anything may have changed.
    Lost,
}

/// A subscription to every namespace that a link of the node's leads to.
pub struct Pods {
    socket: Socket,
}

impl Pods {
    /// Needs `CAP_NET_BROADCAST`.
    pub fn open() -> io::Result<Self> {
        let socket = subscribe()?;
        socket.set_listen_all_namespaces(true)?;
        Ok(Self { socket })
    }

    pub fn descriptor(&self) -> PollFd<'_> {
        PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)
    }

    /// Empties the queue.
    pub fn drain(&mut self) -> BTreeSet<PodChange> {
        let mut changes = BTreeSet::new();
        for _ in 0..MAX_READS {
            match self.next() {
                Ok(change) => changes.extend(change),
                Err(Errno::EAGAIN) => break,
                Err(_) => changes.extend([PodChange::Lost]),
            }
        }
        changes
    }

    /// `None` for an event of the node's own, which comes without an id.
    fn next(&mut self) -> nix::Result<Option<PodChange>> {
        let (mut start, mut control) = ([0; KIND_END], nix::cmsg_space!(i32));
        let mut buffers = [IoSliceMut::new(&mut start)];
        let fd = self.socket.as_raw_fd();
        let message = recvmsg::<()>(fd, &mut buffers, Some(&mut control), MsgFlags::empty())?;
        let netns = message.cmsgs()?.find_map(|control| match control {
            ControlMessageOwned::Unknown(id) => {
                id.data_bytes.try_into().ok().map(i32::from_ne_bytes)
            }
            _ => None,
        });
        let [.., low, high] = start;
        Ok(netns.map(match u16::from_ne_bytes([low, high]) {
            libc::RTM_NEWLINK | libc::RTM_DELLINK | libc::RTM_NEWADDR | libc::RTM_DELADDR => {
                PodChange::Link
            }
            _ => PodChange::Route,
        }))
    }
}
