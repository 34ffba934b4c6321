//! Requests and their replies on one blocking socket.

use std::io;

use netlink_packet_core::{
    DecodeError, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer,
};
use nix::errno::Errno;
use nix::libc::{ENOBUFS, MSG_DONTWAIT};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::{SndBuf, SndBufForce};

/// The kernel fills no datagram beyond 32 KiB unless one message needs it.
pub(super) const DATAGRAM_BYTES: usize = 64 * 1024;
/// The most that the kernel puts in a datagram for a reader that has offered no more.
const SMALL_DATAGRAM_BYTES: usize = 8 * 1024;
const HEADER_BYTES: usize = 16;
/// How often a dump is repeated when the kernel's state changes under it.
const DUMP_TRIES: usize = 16;
const NLM_F_ACK_TLVS: u16 = 0x200;
const NLMSGERR_ATTR_MSG: u16 = 1;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {what}: {}{}", errno.desc(), detail.as_ref().map(|text| format!(" ({text})")).unwrap_or_default())]
    Kernel {
        what: String,
        errno: Errno,
        /// The kernel's own explanation.
        detail: Option<String>,
    },
    #[error("cannot {what}: the kernel's reply is malformed: {cause}")]
    Malformed { what: String, cause: DecodeError },
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(super) fn new(what: &str, errno: Errno) -> Self {
        let what = what.to_owned();
        Self::Kernel {
            what,
            errno,
            detail: None,
        }
    }

    pub(crate) fn io(what: &str) -> impl Fn(io::Error) -> Self {
        move |error| Self::new(what, Errno::from_raw(error.raw_os_error().unwrap_or(0)))
    }

    fn malformed(what: &str) -> impl Fn(DecodeError) -> Self {
        move |cause| Self::Malformed {
            what: what.to_owned(),
            cause,
        }
    }

    pub fn errno(&self) -> Option<Errno> {
        match self {
            Self::Kernel { errno, .. } => Some(*errno),
            Self::Malformed { .. } => None,
        }
    }

    /// Recovers with `value` from the errors that only mean "there is no such thing".
    pub fn or<T>(self, absent: &[Errno], value: T) -> Result<T> {
        match self.errno() {
            Some(errno) if absent.contains(&errno) => Ok(value),
            _ => Err(self),
        }
    }
}

pub(super) struct Request {
    pub kind: u16,
    pub flags: u16,
    pub payload: Vec<u8>,
}

pub(super) struct Socket {
    socket: netlink_sys::Socket,
    sequence: u32,
    datagram: Vec<u8>,
}

impl Socket {
    pub fn open(protocol: isize) -> Result<Self> {
        let failed = Error::io("open a netlink socket");
        let socket = netlink_sys::Socket::new(protocol).map_err(&failed)?;
        socket.set_cap_ack(true).map_err(&failed)?;
        socket.set_ext_ack(true).map_err(&failed)?;
        // Makes the kernel filter dumps.
        (socket.set_netlink_get_strict_chk(true)).map_err(Error::io(
            "use strict netlink requests, which need Linux 4.20",
        ))?;
        Ok(Self {
            socket,
            sequence: 0,
            datagram: Vec::with_capacity(DATAGRAM_BYTES),
        })
    }

    /// Sends one request, and keeps what `parse` makes of each reply's payload.
    pub fn call<T>(
        &mut self,
        what: &str,
        request: &Request,
        mut parse: impl FnMut(&[u8]) -> std::result::Result<Option<T>, DecodeError>,
    ) -> Result<Vec<T>> {
        let is_dump = request.flags & NLM_F_DUMP == NLM_F_DUMP;
        for _ in 0..DUMP_TRIES {
            let mut bytes = Vec::new();
            self.frame(&mut bytes, request, if is_dump { 0 } else { NLM_F_ACK });
            self.send(what, &bytes)?;
            let mut parsed = Vec::new();
            let consistent = self.receive(what, self.sequence, |payload| {
                parsed.extend(parse(payload).transpose());
                false
            })?;
            if consistent {
                let parsed: std::result::Result<_, _> = parsed.into_iter().collect();
                return parsed.map_err(Error::malformed(what));
            }
        }
        Err(Error::new(what, Errno::EAGAIN))
    }

    /// Reads a dump only until `is_wanted`. Nothing but closing the socket ends a dump early.
    pub fn find(
        mut self,
        what: &str,
        request: &Request,
        mut is_wanted: impl FnMut(&[u8]) -> bool,
    ) -> Result<bool> {
        // The kernel fills the next datagram, to the size of this buffer, while one is read.
        self.datagram = Vec::with_capacity(SMALL_DATAGRAM_BYTES);
        let (mut bytes, mut found) = (Vec::new(), false);
        self.frame(&mut bytes, request, 0);
        self.send(what, &bytes)?;
        self.receive(what, self.sequence, |payload| {
            found = is_wanted(payload);
            found
        })?;
        Ok(found)
    }

    /// Sends one request, of which only the verdict matters.
    pub fn order(&mut self, what: &str, request: &Request) -> Result<()> {
        self.call(what, request, |_| Ok(None::<()>)).map(drop)
    }

    /// Sends requests that the kernel answers only to refuse; `what` describes one by its index.
    pub fn call_silent(
        &mut self,
        requests: &[Request],
        what: impl Fn(usize) -> String,
    ) -> Result<()> {
        let first = self.sequence.wrapping_add(1);
        let mut bytes = Vec::new();
        for request in requests {
            self.frame(&mut bytes, request, 0);
        }
        if bytes.len() > DATAGRAM_BYTES {
            // Only the machine's own root may pass wmem_max; if neither is enough, `send` says so.
            let _ = setsockopt(&self.socket, SndBufForce, &bytes.len())
                .or_else(|_| setsockopt(&self.socket, SndBuf, &bytes.len()));
        }
        let whole = what(0);
        self.send(&whole, &bytes)?;
        // The kernel works inside `send`, so every refusal is queued by now.
        let mut verdict = Ok(());
        loop {
            self.datagram.clear();
            match self.socket.recv(&mut self.datagram, MSG_DONTWAIT) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return verdict,
                // More refusals than fit; the first ones are still queued.
                Err(error) if error.raw_os_error() == Some(ENOBUFS) => continue,
                received => received.map_err(Error::io(&whole))?,
            };
            for message in messages(&self.datagram).flatten() {
                let index = message.sequence_number().wrapping_sub(first) as usize;
                verdict = verdict.and_then(|()| outcome(&what(index), &message));
            }
        }
    }

    fn frame(&mut self, bytes: &mut Vec<u8>, request: &Request, flags: u16) {
        self.sequence = self.sequence.wrapping_add(1);
        let (start, length) = (bytes.len(), HEADER_BYTES + request.payload.len());
        bytes.resize(start + HEADER_BYTES, 0);
        let mut header = NetlinkBuffer::new(&mut bytes[start..]);
        header.set_length(length as u32);
        header.set_message_type(request.kind);
        header.set_flags(NLM_F_REQUEST | request.flags | flags);
        header.set_sequence_number(self.sequence);
        bytes.extend(&request.payload);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }

    fn send(&self, what: &str, bytes: &[u8]) -> Result<()> {
        self.socket.send(bytes, 0).map_err(Error::io(what))?;
        Ok(())
    }

    /// Reads the replies to `sequence` until `is_last` or their end. False if the state changed meanwhile.
    fn receive(
        &mut self,
        what: &str,
        sequence: u32,
        mut is_last: impl FnMut(&[u8]) -> bool,
    ) -> Result<bool> {
        let mut consistent = true;
        loop {
            self.datagram.clear();
            match self.socket.recv(&mut self.datagram, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                received => received.map_err(Error::io(what))?,
            };
            for message in messages(&self.datagram) {
                let message = message.map_err(Error::malformed(what))?;
                if message.sequence_number() != sequence {
                    continue;
                }
                consistent &= message.flags() & NLM_F_DUMP_INTR == 0;
                match message.message_type() {
                    NLMSG_ERROR | NLMSG_DONE => {
                        return outcome(what, &message).map(|()| consistent);
                    }
                    _ if is_last(message.payload()) => return Ok(consistent),
                    _ => {}
                }
            }
        }
    }
}

/// The messages of one datagram.
pub(crate) fn messages(
    mut rest: &[u8],
) -> impl Iterator<Item = std::result::Result<NetlinkBuffer<&[u8]>, DecodeError>> {
    std::iter::from_fn(move || {
        let message = (!rest.is_empty()).then(|| NetlinkBuffer::new_checked(rest))?;
        let length = message.as_ref().map(|message| message.length() as usize);
        let after = length
            .ok()
            .and_then(|length| rest.get(length.next_multiple_of(4)..));
        rest = after.unwrap_or_default();
        Some(message)
    })
}

/// The verdict in an acknowledgement or at the end of a dump.
fn outcome(what: &str, message: &NetlinkBuffer<&[u8]>) -> Result<()> {
    let Some((code, rest)) = message.payload().split_first_chunk() else {
        return Ok(());
    };
    let code = i32::from_ne_bytes(*code);
    if code >= 0 {
        return Ok(());
    }
    // An acknowledgement repeats the request's header before its attributes.
    let repeated = if message.message_type() == NLMSG_ERROR {
        HEADER_BYTES
    } else {
        0
    };
    let detail = (rest.get(repeated..))
        .filter(|_| message.flags() & NLM_F_ACK_TLVS != 0)
        .and_then(|attributes| super::attribute(attributes, NLMSGERR_ATTR_MSG));
    Err(Error::Kernel {
        what: what.to_owned(),
        errno: Errno::from_raw(code.saturating_neg()),
        detail: detail.map(super::text),
    })
}
