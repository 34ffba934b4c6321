//! The cluster's pod and service ranges, each with the place where it was found.

mod discover;

use std::fmt;

use ipnetwork::IpNetwork;
use serde::Serialize;

use crate::output::printable;

#[derive(Clone, Debug, Default, clap::Args)]
pub struct CidrFlags {
    /// The cluster's pod range, in place of looking for it; repeat for several
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = parse)]
    pub pod_cidr: Vec<IpNetwork>,
    /// The cluster's service range, in place of looking for it; repeat for several
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = parse)]
    pub service_cidr: Vec<IpNetwork>,
}

/// A range decides what `reset` removes, so a slip in typing one is refused.
pub fn parse(text: &str) -> Result<IpNetwork, String> {
    let network: IpNetwork = (text.trim().parse().ok().filter(|_| text.contains('/')))
        .ok_or("expected a range such as 10.244.0.0/16")?;
    if network.prefix() == 0 {
        return Err("that is every address, not a cluster's range".to_owned());
    }
    if network.ip() != network.network() {
        return Err(format!(
            "it has host bits set; the range is {}/{}",
            network.network(),
            network.prefix()
        ));
    }
    Ok(network)
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Range {
    pub cidr: IpNetwork,
    pub source: String,
}

/// The ranges of one kind. The first source of each is kept.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(transparent)]
pub struct Ranges {
    pub found: Vec<Range>,
    /// They were given, so nothing found is added.
    #[serde(skip)]
    pub given: bool,
}

impl Ranges {
    fn given(cidrs: &[IpNetwork], flag: &str) -> Self {
        let found = cidrs
            .iter()
            .map(|&cidr| Range {
                cidr,
                source: flag.to_owned(),
            })
            .collect();
        Self {
            found,
            given: !cidrs.is_empty(),
        }
    }

    /// Adds the ranges of a comma-separated list. What is not a range is left out, so no other text gets in.
    pub fn add(&mut self, list: Option<&str>, source: &str) {
        for cidr in list
            .unwrap_or_default()
            .split(',')
            .filter_map(|text| parse(text).ok())
        {
            if !self.given && !self.found.iter().any(|range| range.cidr == cidr) {
                self.found.push(Range {
                    cidr,
                    source: source.to_owned(),
                });
            }
        }
    }

    /// The range that holds all of `network`.
    pub fn covering(&self, network: IpNetwork) -> Option<&Range> {
        self.found.iter().find(|range| covers(range.cidr, network))
    }
}

pub fn overlap(one: IpNetwork, other: IpNetwork) -> bool {
    covers(one, other) || covers(other, one)
}

pub fn covers(outer: IpNetwork, inner: IpNetwork) -> bool {
    outer.contains(inner.ip()) && outer.prefix() <= inner.prefix()
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Cidrs {
    pub pods: Ranges,
    pub services: Ranges,
}

impl fmt::Display for Cidrs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (label, ranges, flag) in [
            ("Pods", &self.pods, "--pod-cidr"),
            ("Services", &self.services, "--service-cidr"),
        ] {
            if ranges.found.is_empty() {
                writeln!(f, "{label:9} not found; {flag} gives the range")?;
            }
            for range in &ranges.found {
                writeln!(
                    f,
                    "{label:9} {}, from {}",
                    range.cidr,
                    printable(&range.source)
                )?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_in_a_range_is_refused() {
        for text in [
            "10.244.0.0",
            "10.244.1.0/16",
            "0.0.0.0/0",
            "10.244.0.0/33",
            "pods",
            "",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
        assert_eq!(parse(" fd00::/48\r"), Ok("fd00::/48".parse().unwrap()));
    }

    #[test]
    fn given_ranges_replace_found_ones() {
        let mut ranges = Ranges::given(&["10.1.0.0/16".parse().unwrap()], "--pod-cidr");
        ranges.add(Some("10.2.0.0/16"), "a file");
        assert_eq!(ranges.found.len(), 1);
    }
}
