//! A server that slow or idle clients cannot fill.

use std::collections::VecDeque;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

/// Past this, each new connection closes the oldest, so that a probe always gets in.
const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 32 * 1024;

pub async fn serve(mut listener: TcpListener, router: Router) {
    let mut http = http1::Builder::new();
    // With a timer, hyper waits 30 s for a request's head.
    http.timer(TokioTimer::new()).max_buf_size(MAX_HEAD_BYTES);
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let (stream, _) = Listener::accept(&mut listener).await;
        open.retain(|connection| !connection.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let service = TowerToHyperService::new(router.clone());
        open.push_back(tokio::spawn(
            http.serve_connection(TokioIo::new(stream), service),
        ));
        // Lets connections be served, and closed ones be dropped, during a flood.
        tokio::task::yield_now().await;
    }
}
