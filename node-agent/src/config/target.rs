//! The destinations whose paths the agent proves.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};

const MAX_NAME_BYTES: usize = 63;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Keys")]
pub struct Target {
    pub name: String,
    pub destination: Destination,
    pub probe: Probe,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Address(IpAddr),
    Pods(PodSelector),
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PodSelector {
    pub namespace: String,
    /// A Kubernetes label selector, such as `app=gateway`.
    pub selector: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Probe {
    #[default]
    Icmp,
    Tcp(u16),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    name: Name,
    address: Option<Address>,
    pods: Option<PodSelector>,
    probe: Option<Probe>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Name(pub String);

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Address(IpAddr);

impl TryFrom<Keys> for Target {
    type Error = String;

    fn try_from(keys: Keys) -> Result<Self, String> {
        let Name(name) = keys.name;
        let destination = match (keys.address, keys.pods) {
            (Some(Address(address)), None) => Destination::Address(address),
            (None, Some(pods)) if pods.namespace.is_empty() || pods.selector.trim().is_empty() => {
                return Err(format!("target {name} needs a namespace and a selector"));
            }
            (None, Some(pods)) => Destination::Pods(pods),
            _ => {
                return Err(format!(
                    "target {name} needs exactly one of `address` and `pods`"
                ));
            }
        };
        Ok(Self {
            name,
            destination,
            probe: keys.probe.unwrap_or_default(),
        })
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let allowed = |c: char| c.is_alphanumeric() || "-_.".contains(c);
        if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(allowed) {
            return Ok(Self(name));
        }
        Err(format!(
            "name {name:.80?} must be 1 to {MAX_NAME_BYTES} bytes of letters, digits, `-`, `_` or `.`"
        ))
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let Ok(address) = text.trim().parse().map(|ip: IpAddr| ip.to_canonical()) else {
            return Err(format!("address {text:?} is not an IPv4 or IPv6 address"));
        };
        let unroutable = match address {
            IpAddr::V4(v4) => v4.is_broadcast(),
            IpAddr::V6(v6) => v6.is_unicast_link_local(),
        };
        if unroutable || address.is_unspecified() || address.is_multicast() {
            return Err(format!("address {address} does not name one routable host"));
        }
        Ok(Self(address))
    }
}

impl TryFrom<String> for Probe {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        match lower.strip_prefix("tcp:").map(str::parse::<NonZeroU16>) {
            Some(Ok(port)) => Ok(Self::Tcp(port.get())),
            None if lower == "icmp" => Ok(Self::Icmp),
            _ => Err(format!(
                "probe {text:?} is neither `icmp` nor `tcp:PORT` with a port from 1 to 65535"
            )),
        }
    }
}

impl From<Probe> for String {
    fn from(probe: Probe) -> Self {
        probe.to_string()
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Icmp => f.write_str("icmp"),
            Self::Tcp(port) => write!(f, "tcp:{port}"),
        }
    }
}
