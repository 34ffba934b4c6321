//! Logs on stderr, as text or JSON.

use std::io::{self, IsTerminal};

use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::output::Format;

/// These log every failed request, and so every retry. berth reports such a failure itself, once.
const RETRIED: [&str; 2] = ["kube_client::client::builder", "kube_runtime::watcher"];

pub fn start(format: Format, level: Level) {
    // Libraries chatter below warnings; only `trace` lets that through.
    let libraries = match level {
        Level::TRACE => Level::DEBUG,
        _ => level.min(Level::WARN),
    };
    let retried = match level {
        Level::TRACE => LevelFilter::DEBUG,
        _ => LevelFilter::OFF,
    };
    let filter = Targets::new()
        .with_default(libraries)
        .with_targets(RETRIED.map(|target| (target, retried)))
        .with_target(env!("CARGO_CRATE_NAME"), level);
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false);
    let registry = tracing_subscriber::registry().with(filter);
    match format {
        Format::Text => registry.with(layer).init(),
        Format::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
}
