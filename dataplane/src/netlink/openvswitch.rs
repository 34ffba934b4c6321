//! Open vSwitch datapaths, which `ip link` shows but cannot delete. Weave makes one.

use nix::libc::{CTRL_ATTR_FAMILY_ID, CTRL_ATTR_FAMILY_NAME, CTRL_CMD_GETFAMILY, GENL_ID_CTRL};

use super::{Errno, Error, Request, Result, Socket, attribute, encode};

/// The command, version and padding that begin every generic netlink message.
const HEADER_BYTES: usize = 4;
const OVS_DP_CMD_DEL: u8 = 2;
const OVS_DATAPATH_VERSION: u8 = 2;
const OVS_DP_ATTR_NAME: u16 = 1;

/// Deletes the datapath whose own link has this name, with its ports. Succeeds if it is gone already.
pub fn delete_datapath(name: &str) -> Result<()> {
    let what = format!("delete the Open vSwitch datapath {name}");
    let mut socket = Socket::open(netlink_sys::protocols::NETLINK_GENERIC)?;
    let payload = encode(
        &[CTRL_CMD_GETFAMILY as u8, 1, 0, 0],
        &[(CTRL_ATTR_FAMILY_NAME as u16, b"ovs_datapath\0")],
    );
    let id = |payload: &[u8]| {
        let id = payload
            .get(HEADER_BYTES..)
            .and_then(|rest| attribute(rest, CTRL_ATTR_FAMILY_ID as u16));
        Ok(id.and_then(|id| id.try_into().ok()).map(u16::from_ne_bytes))
    };
    let ids = socket.call(
        &what,
        &Request {
            kind: GENL_ID_CTRL as u16,
            flags: 0,
            payload,
        },
        id,
    )?;
    let kind = ids
        .into_iter()
        .next()
        .ok_or_else(|| Error::new(&what, Errno::EOPNOTSUPP))?;
    // The last four bytes are a link index, unused where a name is given.
    let header = [OVS_DP_CMD_DEL, OVS_DATAPATH_VERSION, 0, 0, 0, 0, 0, 0];
    let payload = encode(
        &header,
        &[(OVS_DP_ATTR_NAME, format!("{name}\0").as_bytes())],
    );
    let flags = 0;
    (socket.order(
        &what,
        &Request {
            kind,
            flags,
            payload,
        },
    ))
    .or_else(|error| error.or(&[Errno::ENODEV], ()))
}
