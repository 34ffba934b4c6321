//! The CNIs whose leftovers berth can name.

use std::fmt;
use std::net::IpAddr;

use berth_conflist::chain::Overview;
use berth_conflist::entry::PrimaryName;
use berth_dataplane::primary::footprint::{self, Footprint};
use clap::ValueEnum;
use ipnetwork::IpNetwork;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cni {
    Calico,
    Flannel,
    Canal,
    Weave,
    Kindnet,
    Bridge,
    Portmap,
    Liqo,
    Cilium,
}

impl Cni {
    /// The CNI that gives this config's pods their network, if it is a known one.
    pub fn of(config: &Overview) -> Option<Self> {
        match config.primary {
            Some(PrimaryName::Calico) => Some(Self::Calico),
            Some(PrimaryName::Canal) => Some(Self::Canal),
            Some(PrimaryName::Flannel) => Some(Self::Flannel),
            Some(PrimaryName::Weave) => Some(Self::Weave),
            Some(PrimaryName::Kindnet) => Some(Self::Kindnet),
            Some(PrimaryName::Cilium) => Some(Self::Cilium),
            // kube-router runs a network of its own on the bridge plugin.
            None if bridge_of(config) == Some("kube-bridge") => None,
            None => matches!(config.kinds().next(), Some("bridge" | "ptp")).then_some(Self::Bridge),
        }
    }

    pub fn primary(self) -> Option<PrimaryName> {
        PrimaryName::ALL
            .into_iter()
            .find(|name| name.as_str() == self.to_string())
    }

    pub fn parts(self) -> Vec<&'static Footprint> {
        use footprint::{CALICO, CILIUM, CNI0, FELIX, FIREWALL, FLANNEL, KINDNET, LIQO, WEAVE};
        match self {
            Self::Calico => vec![&FELIX, &CALICO],
            Self::Canal => vec![&FELIX, &FLANNEL],
            Self::Flannel => vec![&FLANNEL, &CNI0],
            Self::Weave => vec![&WEAVE],
            Self::Kindnet => vec![&KINDNET],
            Self::Bridge => vec![&CNI0, &FIREWALL],
            Self::Portmap => Vec::new(),
            Self::Liqo => vec![&LIQO],
            Self::Cilium => vec![&CILIUM],
        }
    }
}

impl fmt::Display for Cni {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value()
            .map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

/// Whether the config is nerdctl's or Podman's, which share the folder and are no cluster's CNI.
pub fn is_standalone(config: &Overview) -> bool {
    let names = [config.file.as_str(), bridge_of(config).unwrap_or_default()];
    names
        .iter()
        .any(|name| name.contains("nerdctl") || name.contains("podman"))
}

/// The parts that a config's pods depend on.
pub fn parts_used_by(config: &Overview) -> Vec<&'static Footprint> {
    let mut parts = match Cni::of(config) {
        Some(Cni::Bridge) | None => Vec::new(),
        Some(cni) => cni.parts(),
    };
    parts.extend(config.kinds().filter_map(|kind| match kind {
        "firewall" => Some(&footprint::FIREWALL),
        "cilium-cni" => Some(&footprint::CILIUM),
        _ => None,
    }));
    parts
}

/// The bridge that the config's pods are put on, where it has the bridge plugin make one.
pub fn bridge_of(config: &Overview) -> Option<&str> {
    let entry = config.plugins.first()?;
    let settings = match config.kinds().next()? {
        "bridge" => entry,
        "flannel" => &entry["delegate"],
        _ => return None,
    };
    Some(settings["bridge"].as_str().unwrap_or("cni0"))
}

/// Whether the bridge plugin, run with this config, would have put `address` on its bridge.
pub fn assigns(config: &Overview, address: IpAddr) -> bool {
    let Some(entry) = config
        .plugins
        .first()
        .filter(|entry| entry["type"] == "bridge")
    else {
        return true;
    };
    let ranges = entry["ipam"]["ranges"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|set| set.as_array())
        .flatten();
    let mut subnets = ranges
        .chain([&entry["ipam"]])
        .filter_map(|range| range["subnet"].as_str()?.parse::<IpNetwork>().ok());
    (entry["isGateway"] == true || entry["isDefaultGateway"] == true)
        && subnets.any(|subnet| subnet.contains(address))
}
