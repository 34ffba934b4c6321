//! Everything that both ends must agree on. It all follows from names, so nothing is allocated.
//!
//! Agents of different releases meet during an upgrade: none of this may change.

use std::hash::Hasher;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use berth_dataplane::net::tunnels::Owner;
use berth_dataplane::netlink::{Family, Mac};

/// Outside the ephemeral and NodePort ranges, and no primary's.
pub const PORT: u16 = 19780;
/// Calico's address autodetection passes over links whose names begin with `cni`.
pub const NODE: Owner = Owner {
    link_prefix: "cniberth",
    protocol: 97,
    tables: TABLES,
    rule_priority: RULE_PRIORITY,
};
pub const GATEWAY: Owner = Owner {
    link_prefix: "berthgw",
    protocol: 96,
    tables: TABLES,
    rule_priority: RULE_PRIORITY,
};
/// Ahead of the rules of Calico's WireGuard, of Cilium and of common VPNs.
pub const RULE_PRIORITY: u32 = 97;

const FIRST_TABLE: u32 = 0x6200_0000;
const ID_MASK: u64 = 0xff_ffff;
const TABLES: (u32, u32) = (FIRST_TABLE, FIRST_TABLE + ID_MASK as u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ids(u64);

impl Ids {
    pub fn of(fabric: &str) -> Self {
        Self(digest(fabric))
    }

    pub fn collide_with(self, other: Self) -> bool {
        self.tunnel() == other.tunnel() || self.echo(Family::V4) == other.echo(Family::V4)
    }

    /// The VXLAN id.
    pub fn tunnel(self) -> u32 {
        (self.0 & ID_MASK) as u32
    }

    pub fn table(self) -> u32 {
        FIRST_TABLE + self.tunnel()
    }

    pub fn link(self, end: Owner) -> String {
        format!("{}{:06x}", end.link_prefix, self.tunnel())
    }

    /// The address of the gateway's end, which answers the probes.
    pub fn echo(self, family: Family) -> IpAddr {
        let [.., high, low, a, b, c] = self.0.to_be_bytes();
        match family {
            // A part of 169.254.0.0/16 that clouds, Calico and DNS caches leave alone.
            Family::V4 => Ipv4Addr::new(169, 254, 192 + high % 32, 1 + low % 254).into(),
            Family::V6 => {
                let id = [a.into(), u16::from_be_bytes([b, c])];
                Ipv6Addr::new(0xfd62, 0x6572, 0x7468, 0, 0, 0, id[0], id[1]).into()
            }
        }
    }

    pub fn gateway_mac(self) -> Mac {
        mac(0x06, self.0)
    }

    pub fn node_mac(self, node: &str) -> Mac {
        mac(0x02, self.0 ^ digest(node))
    }
}

/// A next hop for IPv6 routes that is nobody's real address.
pub fn link_local(mac: Mac) -> IpAddr {
    let low = (mac.iter()).fold(0, |sum, byte| sum << 8 | u128::from(*byte));
    Ipv6Addr::from_bits(0xfe80 << 112 | low).into()
}

fn mac(first: u8, digest: u64) -> Mac {
    let [.., a, b, c, d, e] = digest.to_be_bytes();
    [first, a, b, c, d, e]
}

/// Folded, since FNV's low bits hardly depend on a name's last letter.
fn digest(name: &str) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(name.as_bytes());
    hasher.write(b"/berth");
    let digest = hasher.finish();
    digest ^ digest >> 32
}
