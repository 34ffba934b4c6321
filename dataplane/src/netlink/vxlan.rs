//! VXLAN links.

use std::fmt;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkInfo, LinkMessage,
};

use super::{Link, Result, RouteSocket, attributes, from_octets};

// From linux/if_link.h.
const ID: u16 = 1;
const GROUP: u16 = 2;
const DEVICE: u16 = 3;
const LOCAL: u16 = 4;
const LEARNING: u16 = 7;
const PORT: u16 = 15;
const GROUP6: u16 = 16;
const LOCAL6: u16 = 17;

/// A link that sends only where its forwarding entries say: it has no default remote, is bound to
/// no device, and learns nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vxlan {
    pub id: u32,
    pub port: u16,
    pub local: IpAddr,
}

impl Vxlan {
    /// `None` for any other link.
    pub fn of(link: &Link) -> Option<Self> {
        let (mut id, mut port, mut local) = (None, None, None);
        for (kind, value) in attributes(&link.details) {
            match kind {
                ID => id = value.try_into().ok().map(u32::from_ne_bytes),
                PORT => port = value.try_into().ok().map(u16::from_be_bytes),
                LOCAL | LOCAL6 => local = from_octets(value),
                GROUP | GROUP6 | DEVICE | LEARNING if value.iter().any(|byte| *byte != 0) => {
                    return None;
                }
                _ => {}
            }
        }
        let (id, port, local) = (id?, port?, local?);
        (link.kind == "vxlan").then_some(Self { id, port, local })
    }
}

impl fmt::Display for Vxlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, port, local } = self;
        write!(f, "vxlan id {id} dstport {port} local {local} nolearning")
    }
}

impl RouteSocket {
    /// The link starts down. udev leaves a MAC alone only if it is given here.
    pub fn add_vxlan(&mut self, name: &str, mac: &[u8], mtu: u32, vxlan: Vxlan) -> Result<()> {
        let details = vec![
            InfoVxlan::Id(vxlan.id),
            InfoVxlan::Port(vxlan.port),
            InfoVxlan::Learning(false),
            match vxlan.local {
                IpAddr::V4(local) => InfoVxlan::Local(local),
                IpAddr::V6(local) => InfoVxlan::Local6(local),
            },
        ];
        let mut message = LinkMessage::default();
        message.attributes = vec![
            LinkAttribute::IfName(name.to_owned()),
            LinkAttribute::Address(mac.to_vec()),
            LinkAttribute::Mtu(mtu),
            LinkAttribute::LinkInfo(vec![
                LinkInfo::Kind(InfoKind::Vxlan),
                LinkInfo::Data(InfoData::Vxlan(details)),
            ]),
        ];
        let what = format!("add the link {name}");
        self.change(&what, Message::NewLink(message), NLM_F_CREATE | NLM_F_EXCL)
    }
}
