//! The status and the loop's counters, in OpenMetrics.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::config::Mode;
use crate::runner::{Pulse, Work};
use crate::status::Status;

type Labels = Vec<(&'static str, String)>;

pub fn render(status: &Status, pulse: &Pulse) -> Result<String, fmt::Error> {
    let mut metrics = Metrics(Registry::with_prefix("berth"));
    metrics.node(status);
    metrics.paths(status);
    metrics.liqo(status);
    metrics.work(pulse);
    let mut text = String::new();
    encode(&mut text, &metrics.0)?;
    Ok(text)
}

struct Metrics(Registry);

impl Metrics {
    fn node(&mut self, status: &Status) {
        let facts = &status.facts;
        let version = labels([("version", &status.version)]);
        self.gauges("build_info", "The agent's version", [(version, 1)]);
        let mode = |mode: Mode| (labels([("mode", &mode)]), usize::from(mode == status.mode));
        self.gauges("mode", "1 for the mode in force", Mode::ALL.map(mode));
        for (name, help, value) in [
            (
                "ready",
                "The gate would pass pods and the chain holds berth",
                status.ready.into(),
            ),
            (
                "degraded",
                "There is a finding of severity warning or error",
                status.degraded.into(),
            ),
            (
                "chain_ready",
                "The runtime's chain holds berth",
                facts.chain.holds_berth.into(),
            ),
            (
                "hold_expired",
                "Pods pass although the primary is not ready",
                facts.primary.hold_expired.into(),
            ),
            (
                "pods",
                "Sandboxes that berth holds a record of",
                facts.pods.attached,
            ),
            ("host_ports", "hostPort mappings", facts.ports.len()),
        ] {
            let gauge = Gauge::<u64, AtomicU64>::default();
            gauge.set(value as u64);
            self.0.register(name, help, gauge);
        }
        let name = facts
            .primary
            .name
            .map_or("unknown".to_owned(), |name| name.to_string());
        let primary = (labels([("primary", &name)]), facts.primary.ready.into());
        self.gauges(
            "primary_ready",
            "Every signal of the primary CNI is in",
            [primary],
        );

        let mut findings = BTreeMap::new();
        for finding in &status.findings {
            let severity = format!("{:?}", finding.severity).to_lowercase();
            let key = labels([("code", &finding.code), ("severity", &severity)]);
            *findings.entry(key).or_default() += 1;
        }
        self.gauges("findings", "What is wrong now", findings);
    }

    fn paths(&mut self, status: &Status) {
        let paths = status.facts.paths.iter().map(|path| {
            let destination = path
                .destination
                .map(|ip| ip.to_string())
                .unwrap_or_default();
            let key = labels([("target", &path.target), ("destination", &destination)]);
            (key, path.ready.into())
        });
        self.gauges(
            "path_ready",
            "The path's route, source and probe are all right",
            paths,
        );
        let fabrics = status.facts.fabrics.iter();
        self.gauges(
            "fabric_ready",
            "Probes cross the fabric's tunnel and come back",
            fabrics.map(|fabric| (labels([("fabric", &fabric.name)]), fabric.ready.into())),
        );
    }

    fn liqo(&mut self, status: &Status) {
        let tunnels = status.facts.liqo.tunnels.iter();
        self.gauges(
            "liqo_tunnel_ready",
            "A probe crosses the tunnel to Liqo's gateway and comes back",
            tunnels.map(|tunnel| (labels([("fabric", &tunnel.fabric)]), tunnel.ready.into())),
        );
    }

    fn work(&mut self, pulse: &Pulse) {
        let each = |value: fn(&Work) -> f64| {
            let work = pulse.work.iter();
            work.map(move |(name, work)| (labels([("reconciler", name)]), value(work)))
        };
        self.counters("reconciles", "Passes run", each(|work| work.passes as f64));
        self.counters(
            "reconcile_failures",
            "Passes that failed",
            each(|work| work.failures as f64),
        );
        self.counters(
            "reconcile_seconds",
            "Time spent in passes",
            each(|work| work.seconds),
        );
        let events = pulse.events.iter();
        let events = events.map(|(reason, &count)| (labels([("reason", reason)]), count as f64));
        self.counters("events", "Events since the agent started", events);
    }

    fn gauges(
        &mut self,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (Labels, usize)>,
    ) {
        let family = Family::<Labels, Gauge<u64, AtomicU64>>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).set(value as u64);
        }
        self.0.register(name, help, family);
    }

    fn counters(
        &mut self,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }
}

/// Every value is a constant, an address or a validated name, so none needs escaping.
fn labels<const N: usize>(pairs: [(&'static str, &dyn fmt::Display); N]) -> Labels {
    pairs.map(|(key, value)| (key, value.to_string())).into()
}
