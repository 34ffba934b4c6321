//! The fabrics: remote networks, and the gateway pods that lead to them.

use ipnetwork::IpNetwork;
use serde::{Deserialize, Deserializer, de};

use super::target::Name;
use super::{PodSelector, Probe};
use crate::host::cidrs::{self, overlap};
use crate::reconcile::fabric::Ids;

const MAX_FABRICS: usize = 16;
const MAX_CIDRS: usize = 64;
/// Addresses that no route can lead to, and those that the tunnels' probes use.
const RESERVED: [&str; 8] = [
    "0.0.0.0/8",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "224.0.0.0/4",
    "::/64",
    "fd62:6572:7468::/48",
    "fe80::/10",
    "ff00::/8",
];

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Keys")]
pub struct Fabric {
    pub name: String,
    pub gateway: PodSelector,
    pub cidrs: Vec<IpNetwork>,
    /// Proves the path to the gateway pod, over which the tunnel runs.
    pub probe: Probe,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    name: Name,
    gateway: PodSelector,
    cidrs: Vec<String>,
    probe: Option<Probe>,
}

impl TryFrom<Keys> for Fabric {
    type Error = String;

    fn try_from(keys: Keys) -> Result<Self, String> {
        let (Name(name), gateway) = (keys.name, keys.gateway);
        if gateway.namespace.is_empty() || gateway.selector.trim().is_empty() {
            return Err(format!(
                "fabric {name} needs its gateway's namespace and selector"
            ));
        }
        if !(1..=MAX_CIDRS).contains(&keys.cidrs.len()) {
            return Err(format!("fabric {name} needs 1 to {MAX_CIDRS} cidrs"));
        }
        let mut cidrs = Vec::new();
        for text in &keys.cidrs {
            let refuse = |cause| format!("fabric {name}: {text:.80?}: {cause}");
            let cidr = cidrs::parse(text).map_err(refuse)?;
            let reserved = RESERVED.iter().filter_map(|each| each.parse().ok());
            if let Some(other) = reserved.into_iter().find(|&other| overlap(cidr, other)) {
                return Err(refuse(format!("it overlaps {other}, which is reserved")));
            }
            if let Some(other) = cidrs.iter().find(|&&other| overlap(cidr, other)) {
                return Err(refuse(format!("it overlaps {other} of the same fabric")));
            }
            cidrs.push(cidr);
        }
        Ok(Self {
            name,
            gateway,
            cidrs,
            probe: keys.probe.unwrap_or_default(),
        })
    }
}

impl Fabric {
    /// The name of the target whose paths lead to the gateway. No configured target has a `/`.
    pub fn target(&self) -> String {
        format!("{}{}", Self::TARGET_PREFIX, self.name)
    }

    pub const TARGET_PREFIX: &str = "fabric/";

    fn conflict(&self, other: &Self) -> Option<String> {
        let (name, earlier) = (&self.name, &other.name);
        if name == earlier {
            return Some(format!("two fabrics are named {name}"));
        }
        if Ids::of(name).collide_with(Ids::of(earlier)) {
            return Some(format!(
                "the names {earlier} and {name} give the same tunnel id or probe address; rename one fabric"
            ));
        }
        self.cidrs.iter().find_map(|&cidr| {
            let taken = other.cidrs.iter().find(|&&taken| overlap(cidr, taken))?;
            Some(format!(
                "{cidr} of fabric {name} overlaps {taken} of fabric {earlier}"
            ))
        })
    }
}

pub(super) fn fabrics<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Fabric>, D::Error> {
    let fabrics = Option::<Vec<Fabric>>::deserialize(input)?.unwrap_or_default();
    if fabrics.len() > MAX_FABRICS {
        return Err(de::Error::custom(format!(
            "more than the limit of {MAX_FABRICS} fabrics"
        )));
    }
    let conflict = (fabrics.iter().enumerate()).find_map(|(at, fabric)| {
        fabrics
            .iter()
            .take(at)
            .find_map(|other| fabric.conflict(other))
    });
    conflict.map_or(Ok(fabrics), |conflict| Err(de::Error::custom(conflict)))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::config::Config;

    fn parse(fabrics: &[(&str, &str)]) -> Result<Config, String> {
        let line = |(name, cidrs): &(&str, &str)| {
            format!(
                "- {{name: {name}, gateway: {{namespace: vpn, selector: a=b}}, cidrs: [{cidrs}]}}\n"
            )
        };
        let text = format!("fabrics:\n{}", fabrics.iter().map(line).collect::<String>());
        Config::parse(Path::new("config.yaml"), &text).map_err(|error| error.to_string())
    }

    #[test]
    fn takes_both_families() {
        let config = parse(&[
            ("milan", "10.71.0.0/16, 'FD71::/48'"),
            ("turin", "10.72.0.0/16"),
        ]);
        assert_eq!(config.unwrap().fabrics[0].cidrs[1].to_string(), "fd71::/48");
    }

    #[test]
    fn a_refusal_names_its_cause() {
        let twin = (0..).map(|number| format!("f{number}"));
        let twin = (twin
            .into_iter()
            .find(|name| Ids::of(name).collide_with(Ids::of("a"))))
        .unwrap();
        for (fabrics, cause) in [
            (&[("a", "")][..], "needs 1 to 64 cidrs"),
            (&[("a", "0.0.0.0/0")], "every address"),
            (&[("a", "128.0.0.0/1")], "169.254.0.0/16, which is reserved"),
            (&[("a", "10.71.0.1/16")], "the range is 10.71.0.0/16"),
            (&[("a", "10.71.0.0")], "expected a range"),
            (&[("a", "10.71.0.0/16, 10.71.3.0/24")], "of the same fabric"),
            (&[("a/b", "10.71.0.0/16")], "letters, digits"),
            (
                &[("a", "10.71.0.0/16"), ("a", "10.72.0.0/16")],
                "two fabrics are named a",
            ),
            (
                &[("a", "10.71.0.0/16"), (&twin, "10.72.0.0/16")],
                "rename one fabric",
            ),
            (
                &[("a", "10.71.0.0/16"), ("b", "10.64.0.0/10")],
                "10.64.0.0/10 of fabric b overlaps 10.71.0.0/16 of fabric a",
            ),
        ] {
            let error = parse(fabrics).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
