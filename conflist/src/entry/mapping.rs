//! The hostPorts that a runtime asks for.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::{self, Invalid};

/// Every port, over both TCP and UDP.
const MAX_MAPPINGS: usize = 131_072;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mapping {
    pub host_port: u16,
    pub container_port: u16,
    pub protocol: Protocol,
    /// `None` is every address; an unspecified address is every one of its family.
    #[serde(rename = "hostIP", default, skip_serializing_if = "Option::is_none")]
    pub host_ip: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        }
    }

    /// The protocol with this number in the IP header.
    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|known| *known as u8 == number)
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let name = json::text(value)?;
        (Self::ALL.into_iter())
            .find(|known| known.as_str().eq_ignore_ascii_case(name))
            .ok_or_else(|| Invalid::new(value, "want tcp, udp or sctp"))
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The `portMappings` of a call's `runtimeConfig`, or of a cache file's `capabilityArgs`.
pub fn mappings(capability_args: &Value) -> Result<Vec<Mapping>, Invalid> {
    json::list(capability_args, "portMappings", MAX_MAPPINGS, |mapping| {
        Ok(Mapping {
            host_port: json::required(mapping, "hostPort", json::number(1, u16::MAX))?,
            container_port: json::required(mapping, "containerPort", json::number(1, u16::MAX))?,
            protocol: json::required(mapping, "protocol", Protocol::parse)?,
            host_ip: json::address(mapping, "hostIP")?,
        })
    })
}
