//! Which address one field of `status.nodeIP` should hold.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;

/// What is known of the source that one gateway needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Proven(Ipv4Addr),
    /// What the primary's route gives, though the gateway does not answer: policy may drop probes.
    Routed(Ipv4Addr),
    Unknown,
}

#[derive(Debug, PartialEq)]
pub struct Plan<'a> {
    /// The value to write.
    pub change: Option<Ipv4Addr>,
    /// Every gateway has had its say, so waiting would not alter `change`.
    pub is_final: bool,
    /// The gateways that need each source. More than one source is a conflict.
    pub needed: BTreeMap<Ipv4Addr, Vec<&'a str>>,
}

/// A value that any gateway needs stays, so gateways that disagree cause no flapping.
pub fn plan<'a>(current: Option<Ipv4Addr>, needs: &'a [(String, Need)]) -> Plan<'a> {
    let mut needed = BTreeMap::<_, Vec<_>>::new();
    let mut votes = BTreeMap::<_, usize>::new();
    for (gateway, need) in needs {
        if let Need::Proven(source) | Need::Routed(source) = *need {
            needed.entry(source).or_default().push(gateway.as_str());
        }
        if let Need::Proven(source) = *need {
            *votes.entry(source).or_default() += 1;
        }
    }
    let is_needed = current.is_some_and(|current| needed.contains_key(&current));
    let winner = votes.into_iter().min_by_key(|&(_, votes)| Reverse(votes));
    Plan {
        change: winner.filter(|_| !is_needed).map(|(source, _)| source),
        is_final: needs.iter().all(|(_, need)| *need != Need::Unknown),
        needed,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UPLINK: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 12);
    const TUNNEL: Ipv4Addr = Ipv4Addr::new(10, 244, 2, 0);

    fn named(needs: &[Need]) -> Vec<(String, Need)> {
        let name = |(index, need): (usize, &Need)| (format!("gateway-{index}"), *need);
        needs.iter().enumerate().map(name).collect()
    }

    #[test]
    fn only_a_proven_source_replaces_one_that_no_gateway_needs() {
        use Need::{Proven, Routed, Unknown};
        for (current, needs, change, is_final) in [
            (Some(UPLINK), &[Proven(TUNNEL)][..], Some(TUNNEL), true),
            (None, &[Proven(TUNNEL)], Some(TUNNEL), true),
            (Some(TUNNEL), &[Proven(TUNNEL)], None, true),
            (Some(UPLINK), &[Unknown], None, false),
            (Some(UPLINK), &[Routed(TUNNEL)], None, true),
            (
                Some(UPLINK),
                &[Proven(TUNNEL), Unknown],
                Some(TUNNEL),
                false,
            ),
            (Some(UPLINK), &[Proven(TUNNEL), Routed(UPLINK)], None, true),
            (
                None,
                &[Proven(TUNNEL), Proven(UPLINK), Proven(UPLINK)],
                Some(UPLINK),
                true,
            ),
        ] {
            let needs = named(needs);
            let plan = plan(current, &needs);
            assert_eq!(
                (plan.change, plan.is_final),
                (change, is_final),
                "{needs:?}"
            );
        }
    }

    #[test]
    fn gateways_that_come_and_go_cause_at_most_one_write() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..500 {
            let count = random.usize(1..5);
            let mut address = || Ipv4Addr::new(10, 0, 0, random.u8(..4));
            let mut current = Some(address());
            let sources: Vec<_> = (0..count).map(|_| address()).collect();
            let mut writes = 0;
            for _ in 0..20 {
                let need = |&source: &Ipv4Addr| match random.bool() {
                    true => Need::Proven(source),
                    false => Need::Routed(source),
                };
                let needs = named(&sources.iter().map(need).collect::<Vec<_>>());
                if let Some(source) = plan(current, &needs).change {
                    assert!(needs.iter().any(|(_, need)| *need == Need::Proven(source)));
                    (current, writes) = (Some(source), writes + 1);
                }
            }
            assert!(writes <= 1, "{sources:?}");
        }
    }
}
