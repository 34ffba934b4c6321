//! Asking the agent that runs on this node.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, ensure};
use berth_dataplane::http;

use crate::status::Status;

/// The status of the agent that was given this `--listen`.
pub fn status(listen: SocketAddr, limit: Duration) -> anyhow::Result<Status> {
    let mut address = listen;
    if listen.ip().is_unspecified() {
        address.set_ip(match listen {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    let response = http::get(address, "/status", limit).with_context(|| {
        format!("no agent answers at {address} (is `berth-agent run` up, with this --listen?)")
    })?;
    let (code, body) = (response.code, String::from_utf8_lossy(&response.body));
    ensure!(
        code == 200,
        "{address} answers {code}: {:.200}",
        body.trim()
    );
    let status = serde_json::from_str::<Status>(&body).ok();
    (status.filter(|status| status.ready || !status.reasons.is_empty()))
        .with_context(|| format!("what answers at {address} is not a berth agent"))
}
