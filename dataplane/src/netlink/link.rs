//! Links.

use std::os::fd::{AsRawFd, BorrowedFd};

use netlink_packet_core::{DecodeError, NLM_F_DUMP, Parseable};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{
    InfoKind, LinkAttribute, LinkExtentMask, LinkFlags, LinkHeader, LinkInfo, LinkMessage,
};
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use nix::libc::{
    IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINK, IFLA_LINK_NETNSID,
    IFLA_LINKINFO, IFLA_MASTER, IFLA_MTU, ifinfomsg,
};

use super::{Errno, Result, RouteSocket, attribute, attributes, text};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// The driver, such as `veth` or `vxlan`; empty for hardware.
    pub kind: String,
    /// The driver's own attributes (`IFLA_INFO_DATA`).
    pub details: Vec<u8>,
    /// Set up by an administrator, whether or not it has a carrier.
    pub up: bool,
    pub carrier: bool,
    pub mtu: u32,
    pub mac: Vec<u8>,
    /// The bridge or bond that it belongs to.
    pub controller: Option<u32>,
    /// A veth's other end, or the link that this one is stacked on.
    pub peer: Option<Peer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub index: u32,
    /// The id of the peer's namespace, if that is another one.
    pub netns: Option<i32>,
}

impl Link {
    /// Reads only what berth uses, so that a newer kernel's attributes cannot fail a pod.
    pub fn parse(payload: &[u8]) -> std::result::Result<Self, DecodeError> {
        let header = LinkHeader::parse(payload)?;
        let mut link = Self {
            index: header.index,
            up: header.flags.contains(LinkFlags::Up),
            carrier: header.flags.contains(LinkFlags::LowerUp),
            ..Self::default()
        };
        let (mut peer, mut netns) = (None, None);
        for (kind, value) in attributes(payload.get(size_of::<ifinfomsg>()..).unwrap_or_default()) {
            let number = value.try_into().ok().map(u32::from_ne_bytes);
            match kind {
                IFLA_IFNAME => link.name = text(value),
                IFLA_ADDRESS => link.mac = value.to_vec(),
                IFLA_MTU => link.mtu = number.unwrap_or_default(),
                IFLA_MASTER => link.controller = number,
                IFLA_LINK => peer = number,
                IFLA_LINK_NETNSID => netns = number.map(u32::cast_signed),
                IFLA_LINKINFO => {
                    link.kind = text(attribute(value, IFLA_INFO_KIND).unwrap_or_default());
                    link.details = attribute(value, IFLA_INFO_DATA)
                        .unwrap_or_default()
                        .to_vec();
                }
                _ => {}
            }
        }
        link.peer = peer
            .filter(|index| *index != 0)
            .map(|index| Peer { index, netns });
        Ok(link)
    }
}

impl RouteSocket {
    pub fn links(&mut self) -> Result<Vec<Link>> {
        self.get_links(LinkMessage::default(), NLM_F_DUMP)
    }

    /// The kernel does the filtering, if that kind's module is loaded.
    pub fn links_of_kind(&mut self, kind: &str) -> Result<Vec<Link>> {
        let mut message = LinkMessage::default();
        let info = LinkInfo::Kind(InfoKind::Other(kind.to_owned()));
        (message.attributes).push(LinkAttribute::LinkInfo(vec![info]));
        let mut links = self.get_links(message, NLM_F_DUMP)?;
        links.retain(|link| link.kind == kind);
        Ok(links)
    }

    pub fn link(&mut self, index: u32) -> Result<Option<Link>> {
        self.get_link(by_index(index))
    }

    pub fn link_by_name(&mut self, name: &str) -> Result<Option<Link>> {
        if !berth_conflist::entry::is_link_name(name) {
            return Ok(None);
        }
        let mut message = LinkMessage::default();
        (message.attributes).push(LinkAttribute::IfName(name.to_owned()));
        self.get_link(message)
    }

    pub fn set_link_up(&mut self, link: &Link, up: bool) -> Result<()> {
        let mut message = by_index(link.index);
        message.header.flags.set(LinkFlags::Up, up);
        message.header.change_mask = LinkFlags::Up;
        let what = format!("set {} {}", link.name, if up { "up" } else { "down" });
        self.change(&what, Message::SetLink(message), 0)
    }

    pub fn set_link_mtu(&mut self, link: &Link, mtu: u32) -> Result<()> {
        self.set_link(link, "MTU", LinkAttribute::Mtu(mtu))
    }

    pub fn set_link_mac(&mut self, link: &Link, mac: &[u8]) -> Result<()> {
        self.set_link(link, "MAC", LinkAttribute::Address(mac.to_vec()))
    }

    /// Succeeds if the link is gone already.
    pub fn delete_link(&mut self, link: &Link) -> Result<()> {
        if link.kind == "openvswitch" {
            return super::openvswitch::delete_datapath(&link.name);
        }
        let message = Message::DelLink(by_index(link.index));
        (self.change(&format!("delete the link {}", link.name), message, 0))
            .or_else(|error| error.or(&[Errno::ENODEV], ()))
    }

    /// The id by which this namespace knows the one that `netns` has open, if it has one.
    pub fn netns_id(&mut self, netns: BorrowedFd<'_>) -> Result<Option<i32>> {
        let mut message = NsidMessage::default();
        (message.attributes).push(NsidAttribute::Fd(netns.as_raw_fd().cast_unsigned()));
        let ids = self.query(
            "identify a namespace",
            Message::GetNsId(message),
            0,
            |payload| {
                Ok(NsidMessage::parse(payload)?
                    .attributes
                    .iter()
                    .find_map(|attribute| match attribute {
                        NsidAttribute::Id(id) if *id >= 0 => Some(*id),
                        _ => None,
                    }))
            },
        )?;
        Ok(ids.first().copied())
    }

    fn set_link(&mut self, link: &Link, what: &str, attribute: LinkAttribute) -> Result<()> {
        let mut message = by_index(link.index);
        message.attributes.push(attribute);
        let what = format!("set the {what} of {}", link.name);
        self.change(&what, Message::SetLink(message), 0)
    }

    fn get_link(&mut self, message: LinkMessage) -> Result<Option<Link>> {
        match self.get_links(message, 0) {
            Ok(mut links) => Ok(links.pop()),
            Err(error) => error.or(&[Errno::ENODEV], None),
        }
    }

    fn get_links(&mut self, mut message: LinkMessage, flags: u16) -> Result<Vec<Link>> {
        (message.attributes).push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
        let parse = |payload: &[u8]| Link::parse(payload).map(Some);
        self.query("read links", Message::GetLink(message), flags, parse)
    }
}

fn by_index(index: u32) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message
}
