//! What other programs keep in netfilter, by name only: nftables tables and ipsets.

use std::net::Ipv4Addr;

use netlink_packet_core::{NLA_F_NESTED, NLA_F_NET_BYTEORDER, NLM_F_DUMP};
use nix::libc::{NFNL_SUBSYS_IPSET, NFNL_SUBSYS_NFTABLES, NFT_MSG_GETRULE, NFT_MSG_GETTABLE};

use super::{Errno, Request, Result, Socket, attribute, encode, text};

/// The family, version and resource id that begin every netfilter message.
const HEADER_BYTES: usize = 4;
const NFTA_TABLE_NAME: u16 = 1;
const NFTA_RULE_TABLE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;

const IPSET_CMD_DESTROY: i32 = 3;
const IPSET_CMD_LIST: i32 = 7;
const IPSET_CMD_TEST: i32 = 11;
const IPSET_ATTR_PROTOCOL: u16 = 1;
const IPSET_ATTR_SETNAME: u16 = 2;
const IPSET_ATTR_FLAGS: u16 = 6 | NLA_F_NET_BYTEORDER;
const IPSET_ATTR_DATA: u16 = 7 | NLA_F_NESTED;
const IPSET_ATTR_IP: u16 = 1 | NLA_F_NESTED;
const IPSET_ATTR_IPADDR_IPV4: u16 = 1 | NLA_F_NET_BYTEORDER;
const IPSET_FLAG_LIST_SETNAME: u32 = 2;
/// The oldest version, which every kernel speaks.
const IPSET_PROTOCOL: [u8; 1] = [6];

/// How a kernel without a subsystem answers a request for it.
const NOT_BUILT: [Errno; 2] = [Errno::EINVAL, Errno::EOPNOTSUPP];

pub struct Inventory(Socket);

impl Inventory {
    pub fn open() -> Result<Self> {
        Socket::open(netlink_sys::protocols::NETLINK_NETFILTER).map(Self)
    }

    /// The family (`NFPROTO_*`) and name of each nftables table.
    pub fn tables(&mut self) -> Result<Vec<(i32, String)>> {
        let request = request(NFNL_SUBSYS_NFTABLES, NFT_MSG_GETTABLE, NLM_F_DUMP, 0, &[]);
        let parse = |payload: &[u8]| {
            let family = payload.first().copied().unwrap_or_default();
            Ok(Some((family.into(), name(payload, NFTA_TABLE_NAME))))
        };
        (self.0.call("list nftables tables", &request, parse))
            .or_else(|error| error.or(&NOT_BUILT, Vec::new()))
    }

    /// Whether the chain exists and holds a rule. No other chain's rules are read.
    pub fn has_rules(&mut self, family: i32, table: &str, chain: &str) -> Result<bool> {
        let (table, chain) = (format!("{table}\0"), format!("{chain}\0"));
        let filter = [
            (NFTA_RULE_TABLE, table.as_bytes()),
            (NFTA_RULE_CHAIN, chain.as_bytes()),
        ];
        let request = list_rules(family, &filter);
        Ok(!self
            .0
            .call("list an nftables chain", &request, |_| Ok(Some(())))?
            .is_empty())
    }

    /// Whether a rule of the table holds `text` as a string, which is how both tools keep a comment.
    pub fn mentions(&mut self, family: i32, table: &str, text: &str) -> Result<bool> {
        let (table, text) = (format!("{table}\0"), format!("{text}\0"));
        let filter = [(NFTA_RULE_TABLE, table.as_bytes())];
        let request = list_rules(family, &filter);
        let holds = |rule: &[u8]| {
            Ok(rule
                .windows(text.len())
                .find(|part| *part == text.as_bytes())
                .map(drop))
        };
        Ok(!(self.0.call("list an nftables table", &request, holds)?).is_empty())
    }

    /// The ipsets' names. Asking loads the `ip_set` module.
    pub fn ipsets(&mut self) -> Result<Vec<String>> {
        let names_only = IPSET_FLAG_LIST_SETNAME.to_be_bytes();
        let fields = [
            (IPSET_ATTR_PROTOCOL, &IPSET_PROTOCOL[..]),
            (IPSET_ATTR_FLAGS, &names_only),
        ];
        let request = request(NFNL_SUBSYS_IPSET, IPSET_CMD_LIST, NLM_F_DUMP, 0, &fields);
        (self.0.call("list ipsets", &request, |payload| {
            Ok(Some(name(payload, IPSET_ATTR_SETNAME)))
        }))
        .or_else(|error| error.or(&NOT_BUILT, Vec::new()))
    }

    pub fn ipset_holds(&mut self, name: &str, address: Ipv4Addr) -> Result<bool> {
        let terminated = format!("{name}\0");
        let data = encode(
            &[],
            &[(
                IPSET_ATTR_IP,
                &encode(&[], &[(IPSET_ATTR_IPADDR_IPV4, &address.octets())]),
            )],
        );
        let fields = [
            (IPSET_ATTR_PROTOCOL, &IPSET_PROTOCOL[..]),
            (IPSET_ATTR_SETNAME, terminated.as_bytes()),
            (IPSET_ATTR_DATA, &data),
        ];
        let request = request(NFNL_SUBSYS_IPSET, IPSET_CMD_TEST, 0, 0, &fields);
        // "No" is an error number of ipset's own, beyond those that have names.
        (self
            .0
            .order(&format!("test the ipset {name}"), &request)
            .map(|()| true))
        .or_else(|error| error.or(&[Errno::UnknownErrno], false))
    }

    /// Succeeds if the set is gone already, and fails while a rule or another set names it.
    pub fn destroy_ipset(&mut self, name: &str) -> Result<()> {
        let terminated = format!("{name}\0");
        let fields = [
            (IPSET_ATTR_PROTOCOL, &IPSET_PROTOCOL[..]),
            (IPSET_ATTR_SETNAME, terminated.as_bytes()),
        ];
        let request = request(NFNL_SUBSYS_IPSET, IPSET_CMD_DESTROY, 0, 0, &fields);
        let what = format!("destroy the ipset {name}, which a rule may still name");
        (self.0.order(&what, &request)).or_else(|error| error.or(&[Errno::ENOENT], ()))
    }
}

fn request(
    subsystem: i32,
    command: i32,
    flags: u16,
    family: i32,
    fields: &[(u16, &[u8])],
) -> Request {
    Request {
        kind: (subsystem << 8 | command) as u16,
        flags,
        payload: encode(&[family as u8, 0, 0, 0], fields),
    }
}

fn name(payload: &[u8], kind: u16) -> String {
    text(attribute(payload.get(HEADER_BYTES..).unwrap_or_default(), kind).unwrap_or_default())
}

fn list_rules(family: i32, filter: &[(u16, &[u8])]) -> Request {
    request(
        NFNL_SUBSYS_NFTABLES,
        NFT_MSG_GETRULE,
        NLM_F_DUMP,
        family,
        filter,
    )
}
