//! The status, for people.

use std::fmt::{self, Display, Formatter};
use std::net::SocketAddr;
use std::time::Duration;

use super::{Chain, Event, Fabric, LiqoTunnel, Path, Port, Primary, Status};
use crate::output::{printable, table};

/// A media server's thousands of ports are left to the JSON form.
const MAX_PORT_ROWS: usize = 50;

impl Display for Status {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let facts = &self.facts;
        let node = match (self.removed, self.ready, self.degraded) {
            (true, ..) => "handed back; nothing of berth is left".to_owned(),
            (_, true, false) => "ready".to_owned(),
            (_, true, true) => "ready, degraded".to_owned(),
            (_, false, _) => format!("not ready: {}", self.reasons.join("; ")),
        };
        for (label, value) in [
            ("Node:", node),
            ("Mode:", self.mode.to_string()),
            ("Primary:", primary(&facts.primary, &facts.chain)),
            ("Chain:", chain(&facts.chain)),
            ("Pods:", format!("{} attached", facts.pods.attached)),
        ] {
            writeln!(f, "{label:9}{}", printable(&value))?;
        }
        if !facts.paths.is_empty() {
            let header = ["TARGET", "DESTINATION", "SOURCE", "DEVICE", "STATE"];
            write!(f, "\n{}", table(header, facts.paths.iter().map(path)))?;
        }
        if !facts.fabrics.is_empty() {
            let header = ["FABRIC", "GATEWAY", "SOURCE", "DEVICE", "MTU", "STATE"];
            write!(f, "\n{}", table(header, facts.fabrics.iter().map(fabric)))?;
        }
        if !facts.liqo.tunnels.is_empty() {
            let header = ["LIQO TUNNEL", "LINK", "GATEWAY", "STATE"];
            write!(
                f,
                "\n{}",
                table(header, facts.liqo.tunnels.iter().map(tunnel))
            )?;
        }
        if !facts.ports.is_empty() {
            let rows = facts.ports.iter().take(MAX_PORT_ROWS).map(port);
            write!(
                f,
                "\n{}",
                table(["HOST PORT", "POD", "POD PORT", "STATE"], rows)
            )?;
            if let more @ 1.. = facts.ports.len().saturating_sub(MAX_PORT_ROWS) {
                writeln!(f, "and {more} more; --output json lists them")?;
            }
        }
        if let Some(diff) = &facts.chain.diff {
            writeln!(f)?;
            diff.lines()
                .try_for_each(|line| writeln!(f, "{}", printable(line)))?;
        }
        for finding in &self.findings {
            let summary = printable(&finding.to_string());
            writeln!(
                f,
                "\n{:?} [{}] {summary}",
                finding.severity,
                printable(&finding.code)
            )?;
            writeln!(f, "  Remedy: {}", printable(&finding.remedy))?;
        }
        if !self.timeline.is_empty() {
            let rows = self.timeline.iter().map(event);
            write!(f, "\n{}", table(["SINCE BOOT", "EVENT", "DETAIL"], rows))?;
        }
        Ok(())
    }
}

fn primary(primary: &Primary, chain: &Chain) -> String {
    let name = match (primary.name, &chain.source) {
        (_, None) => return "none configured".to_owned(),
        (Some(name), _) => name.to_string(),
        (None, _) => "not one that berth knows".to_owned(),
    };
    match &primary.waiting_for {
        Some(awaited) => format!("{name}, waiting for {awaited}"),
        None if primary.ready => format!("{name}, ready"),
        None => name,
    }
}

fn chain(chain: &Chain) -> String {
    match &chain.file {
        Some(file) if chain.holds_berth => format!("{} holds berth", file.display()),
        Some(file) => format!("{} does not hold berth", file.display()),
        None => "none".to_owned(),
    }
}

fn path(path: &Path) -> [String; 5] {
    [
        path.target.clone(),
        or_dash(path.destination),
        or_dash(path.source),
        or_dash(path.device.as_ref()),
        state(path.reason.as_deref()),
    ]
}

fn fabric(fabric: &Fabric) -> [String; 6] {
    [
        fabric.name.clone(),
        or_dash(fabric.gateway.as_ref()),
        or_dash(fabric.source),
        or_dash(fabric.device.as_ref()),
        or_dash(fabric.mtu),
        state(fabric.reason.as_deref()),
    ]
}

fn state(reason: Option<&str>) -> String {
    reason.map_or("ready".to_owned(), |reason| format!("not ready: {reason}"))
}

fn tunnel(tunnel: &LiqoTunnel) -> [String; 4] {
    [
        tunnel.fabric.clone(),
        tunnel.link.clone(),
        tunnel.address.to_string(),
        if tunnel.ready { "ready" } else { "not ready" }.to_owned(),
    ]
}

fn port(port: &Port) -> [String; 4] {
    let host = match port.host_ip {
        Some(address) => SocketAddr::new(address, port.host_port).to_string(),
        None => format!("*:{}", port.host_port),
    };
    [
        format!("{host}/{}", port.protocol),
        port.pod.clone(),
        SocketAddr::new(port.pod_ip, port.container_port).to_string(),
        if port.ready { "ready" } else { "not ready" }.to_owned(),
    ]
}

fn event(event: &Event) -> [String; 3] {
    let seconds = Duration::from_millis(event.since_boot_ms).as_secs_f64();
    [
        format!("{seconds:.3}s"),
        event.reason.clone(),
        event.message.clone(),
    ]
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}
