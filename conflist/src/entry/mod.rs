//! The only parser of berth's entry in a chain, which takes portmap's keys too.

mod condition;
mod gate;
mod mapping;
mod route;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::condition::{Condition, LinkPattern, Subject};
pub use self::gate::{Gate, PrimaryName};
pub use self::mapping::{Mapping, Protocol, mappings};
pub use self::route::{IPV6_PRIORITY, MAIN_TABLE, Route};
use crate::json::{self, Invalid};

/// An entry's settings. Keys match in any letter case, and unknown ones are ignored.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    pub policy: Policy,
    pub gate: Gate,
    pub routes: Vec<Route>,
    /// The agent wrote it, from a config that a whole cluster may share.
    pub by_agent: bool,
}

/// Who may use a pod's hostPorts, and which of them the pod sees as the node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Policy {
    pub masquerade: Masquerade,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions_v4: Vec<Condition>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions_v6: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Masquerade {
    /// `snat: false`.
    None,
    /// Callers that the pod could not answer otherwise: its own subnet and 127.0.0.1.
    #[default]
    Near,
    /// `masqAll: true`.
    All,
}

impl Entry {
    /// Fails on any value that berth cannot honour.
    pub fn parse(entry: &Value) -> Result<Self, Invalid> {
        check_mechanism(entry)?;
        Ok(Self {
            policy: Policy::parse(entry)?,
            gate: Gate::parse(entry)?,
            routes: Route::parse_list(entry)?,
            by_agent: ["derivedFrom", "editedInPlace"]
                .iter()
                .any(|key| entry.get(key).is_some()),
        })
    }
}

impl Policy {
    fn parse(entry: &Value) -> Result<Self, Invalid> {
        let snat = json::optional(entry, "snat", json::flag)?;
        let all = json::optional(entry, "masqAll", json::flag)?;
        Ok(Self {
            masquerade: match (snat, all) {
                (Some(false), _) => Masquerade::None,
                (_, Some(true)) => Masquerade::All,
                _ => Masquerade::Near,
            },
            conditions_v4: condition::parse(entry, "conditionsV4", false)?,
            conditions_v6: condition::parse(entry, "conditionsV6", true)?,
        })
    }
}

/// These keys choose how portmap works, not what it does, so they only have to be well formed.
fn check_mechanism(entry: &Value) -> Result<(), Invalid> {
    json::optional(entry, "markMasqBit", json::number(0u8, 31))?;
    json::optional(entry, "externalSetMarkChain", json::text)?;
    json::optional(entry, "backend", |value| match json::text(value)? {
        "iptables" | "nftables" => Ok(()),
        _ => Err(Invalid::new(value, "want iptables or nftables")),
    })?;
    Ok(())
}

pub const LINK_NAME_RULE: &str = "want a link name: 1 to 15 bytes, with no space, / or :";

/// Whether the kernel would accept `name` for a link.
pub fn is_link_name(name: &str) -> bool {
    let forbidden = |c: char| matches!(c, '/' | ':' | '\0') || c.is_whitespace();
    (1..=15).contains(&name.len()) && !matches!(name, "." | "..") && !name.contains(forbidden)
}

#[cfg(test)]
mod tests;
