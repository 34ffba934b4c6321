//! Hears which tables change, without reading any of them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_sys::Socket;
use nix::libc;

use super::read::{ANY_TABLE, CHAIN_NAME};
use crate::netlink::netfilter::body;
use crate::netlink::socket::{DATAGRAM_BYTES, messages};
use crate::netlink::{Error, Result, attribute, text};

pub struct Monitor {
    socket: Socket,
    datagram: Vec<u8>,
}

/// What one event is about.
pub enum Touched<'a> {
    Table(&'a str),
    /// A chain was made.
    NewChain {
        table: &'a str,
        chain: &'a str,
    },
    /// Events were lost.
    Anything,
}

impl Monitor {
    pub fn open() -> Result<Self> {
        let open = || {
            let mut socket = Socket::new(netlink_sys::protocols::NETLINK_NETFILTER)?;
            socket.bind_auto()?;
            socket.add_membership(libc::NFNLGRP_NFTABLES as u32)?;
            Ok(socket)
        };
        let socket = open().map_err(Error::io("watch nftables"))?;
        Ok(Self {
            socket,
            datagram: Vec::with_capacity(DATAGRAM_BYTES),
        })
    }

    /// Hands over every queued event.
    pub fn drain(&mut self, mut each: impl FnMut(Touched<'_>)) {
        loop {
            self.datagram.clear();
            match self.socket.recv(&mut self.datagram, libc::MSG_DONTWAIT) {
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    each(Touched::Anything)
                }
                Err(_) => return each(Touched::Anything),
            }
            for message in messages(&self.datagram).flatten() {
                let name =
                    |kind| text(attribute(body(message.payload()), kind).unwrap_or_default());
                match i32::from(message.message_type() & 0xff) {
                    libc::NFT_MSG_NEWGEN => {}
                    libc::NFT_MSG_NEWCHAIN => {
                        each(Touched::NewChain {
                            table: &name(ANY_TABLE),
                            chain: &name(CHAIN_NAME),
                        });
                    }
                    _ => each(Touched::Table(&name(ANY_TABLE))),
                }
            }
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
