//! The agent's four endpoints. They read what the loop last published, and never wait for it.

mod listener;
mod metrics;

use std::sync::Arc;

use axum::Router;
use axum::extract::{RawQuery, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::net::TcpListener;

use crate::output::printable;
use crate::runner::Channels;
use crate::status::{REPORT_STALE, Status};

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const STALLED: &str = "the agent's loop has stalled\n";

pub async fn serve(listener: TcpListener, channels: Channels) {
    let router = Router::new()
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz))
        .route("/status", get(status))
        .route("/metrics", get(metrics))
        .with_state(channels);
    listener::serve(listener, router).await;
}

/// The last status, unless the loop has stalled and it may be false by now.
fn current(channels: &Channels) -> Result<Arc<Status>, (StatusCode, &'static str)> {
    if !channels.pulse.borrow().is_alive() {
        return Err((StatusCode::SERVICE_UNAVAILABLE, STALLED));
    }
    Ok(Arc::clone(&channels.status.borrow()))
}

async fn healthz(State(channels): State<Channels>) -> impl IntoResponse {
    current(&channels).map(|_| "ok\n")
}

/// `?rollout` asks about the agent in its mode, in which the node may never be ready.
async fn readyz(State(channels): State<Channels>, RawQuery(query): RawQuery) -> impl IntoResponse {
    current(&channels).map(|status| {
        let good = match query.as_deref() {
            Some("rollout") => status.is_settled(),
            _ => status.ready,
        };
        if good {
            return (StatusCode::OK, "ok\n".to_owned());
        }
        let stale = status.finding(REPORT_STALE).map(|stale| &stale.evidence);
        let lines = status.reasons.iter().chain(stale);
        let lines = lines.map(|reason| printable(reason) + "\n");
        (StatusCode::SERVICE_UNAVAILABLE, lines.collect())
    })
}

async fn status(State(channels): State<Channels>) -> impl IntoResponse {
    current(&channels).map(|status| {
        serde_json::to_string_pretty(&*status)
            .map(|json| ([(CONTENT_TYPE, "application/json")], json + "\n"))
            .map_err(failed)
    })
}

async fn metrics(State(channels): State<Channels>) -> impl IntoResponse {
    current(&channels).map(|status| {
        let pulse = channels.pulse.borrow().clone();
        metrics::render(&status, &pulse)
            .map(|text| ([(CONTENT_TYPE, OPENMETRICS)], text))
            .map_err(failed)
    })
}

fn failed(error: impl ToString) -> (StatusCode, String) {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}
