//! What a runtime gives the plugin, and what either keeps of it.

use std::collections::BTreeSet;
use std::path::Path;

use berth_conflist::cache::Cached;
use berth_conflist::entry::{self, Entry};
use berth_conflist::json::{self, Invalid};
use berth_conflist::result::{self, CniResult};
use berth_conflist::version::Version;
use berth_dataplane::attachment::{Record, Request};
use berth_dataplane::hostport;
use serde::Deserialize;
use serde_json::Value;

use crate::{Parser, assert_round_trip};

pub const PARSERS: &[Parser] = &[call, cache, record];

/// A refusal ends up in a Kubernetes Event: one short line.
fn accepted<T>(parsed: Result<T, Invalid>) -> Option<T> {
    let check = |error: &Invalid| {
        let message = error.to_string();
        assert!(
            message.chars().count() < 2000 && !message.contains(['\n', '\x1b']),
            "{message:?}"
        );
    };
    parsed.inspect_err(check).ok()
}

fn call(input: &[u8]) -> Option<()> {
    let call: Value = serde_json::from_slice(input).ok()?;
    let entry = accepted(Entry::parse(&call))?;
    let mappings = accepted(json::optional(&call, "runtimeConfig", entry::mappings))?;
    let previous = json::get(&call, "prevResult")?;
    let result = accepted(CniResult::parse(previous))?;
    for version in [Version::V0_4_0, Version::NEWEST] {
        let mut once = previous.clone();
        result::extend(&mut once, version, &entry.routes);
        assert_eq!(CniResult::parse(&once).as_ref(), Ok(&result));
        let mut twice = once.clone();
        result::extend(&mut twice, version, &entry.routes);
        assert_eq!(twice, once);
    }
    let request = Request {
        container: json::get(&call, "name")?.as_str()?,
        ifname: "eth0",
        netns: None,
        network: "net",
        pod: None,
        result: &result,
        mappings: mappings.unwrap_or_default(),
    };
    let record = Record::new(request, &entry);
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-';
    assert!(record.owner.as_str().chars().all(is_plain));
    check(&record);
    Some(())
}

fn cache(input: &[u8]) -> Option<()> {
    let cached = Cached::parse(Path::new("record"), input).ok()?;
    assert_eq!(
        CniResult::parse(&cached.raw_result).as_ref(),
        Ok(&cached.result)
    );
    let entry = cached.berth().or(cached.portmap()).map(Entry::parse);
    let entry = entry.and_then(accepted).unwrap_or_default();
    check(&Record::new((&cached).into(), &entry));
    Some(())
}

fn record(input: &[u8]) -> Option<()> {
    let file: Value = serde_json::from_slice(input).ok()?;
    check(&Record::deserialize(file.get("record")?).ok()?);
    Some(())
}

/// A record can be stored, and with no rival it wins each of its ports for its own pod.
fn check(record: &Record) {
    assert_round_trip(record);
    let claim = record.claim();
    let winners = hostport::winners(&[claim]);
    let ports: BTreeSet<_> = claim.ports().map(|(port, _)| port).collect();
    assert!(winners.keys().eq(&ports));
    for winner in winners.values() {
        assert!(record.sandbox.ips().any(|ip| ip == winner.target.ip()));
    }
}
