//! flannel, and Canal, which is Calico's veths over flannel's routes.

use std::path::Path;

use berth_conflist::entry::PrimaryName;
use berth_conflist::file;
use ipnetwork::IpNetwork;
use nix::libc::RTPROT_BOOT;

use super::{Primary, Signal};

/// flanneld writes this once its link and its netfilter rules are in.
pub const SUBNET_ENV: &str = "/run/flannel/subnet.env";

pub const FLANNEL: Primary = Primary {
    name: PrimaryName::Flannel,
    tunnels: &[
        "flannel.1",
        "flannel-v6.1",
        "flannel-wg",
        "flannel-wg-v6",
        "flannel.ipip",
    ],
    numbered_tunnels: &["flannel.", "flannel-v6."],
    signal: Signal::Lease,
    direct_protocols: &[RTPROT_BOOT],
    pod_links: &["cni0"],
    overlays: &[],
};

pub const CANAL: Primary = Primary {
    name: PrimaryName::Canal,
    pod_links: &["cali"],
    ..FLANNEL
};

/// What `subnet.env` says, in both families.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lease {
    /// The cluster's pod networks.
    pub networks: Vec<IpNetwork>,
    /// This node's share of them.
    pub subnets: Vec<IpNetwork>,
    /// The pods' MTU: the uplink's, less what the backend adds.
    pub mtu: Option<u32>,
}

impl Lease {
    /// Where it is, given the chain's `subnetFile`.
    pub fn file(named: Option<&Path>) -> &Path {
        named.unwrap_or(Path::new(SUBNET_ENV))
    }

    /// Empty while flannel has written none.
    pub fn read(named: Option<&Path>) -> Self {
        Self::parse(&file::read_lossy(Self::file(named)))
    }

    pub fn parse(text: &str) -> Self {
        let mut lease = Self::default();
        for (key, value) in text.lines().filter_map(|line| line.split_once('=')) {
            // People write this file by hand too, and flanneld reads it as a dotenv file.
            let value = value.split('#').next().unwrap_or_default();
            let value = value.trim().trim_matches(['"', '\'']);
            let list = match key.trim() {
                "FLANNEL_NETWORK" | "FLANNEL_IPV6_NETWORK" => &mut lease.networks,
                "FLANNEL_SUBNET" | "FLANNEL_IPV6_SUBNET" => &mut lease.subnets,
                "FLANNEL_MTU" => {
                    lease.mtu = value.parse().ok();
                    continue;
                }
                _ => continue,
            };
            list.extend(
                value
                    .split(',')
                    .filter_map(|cidr| cidr.trim().parse::<IpNetwork>().ok()),
            );
        }
        lease
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_may_have_quotes_and_comments() {
        let lease = Lease::parse("FLANNEL_NETWORK=\"10.244.0.0/16\" # ours\r\nFLANNEL_MTU='1450'");
        assert_eq!(lease.networks, ["10.244.0.0/16".parse().unwrap()]);
        assert_eq!(lease.mtu, Some(1450));
    }
}
