//! `berth-agent run`: the loop on one thread, the asynchronous tasks on another.

use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::config::Flags;
use crate::http;
use crate::kube::Link;
use crate::runner::Runner;

/// How long a stop waits for the pass under way. Cutting one short is safe too.
const GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// This node's name in Kubernetes. Without it the agent does not use Kubernetes
    #[arg(long, env = "BERTH_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
}

pub fn run(args: &Args, flags: &Flags) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(serve(args, flags));
    runtime.shutdown_background();
    outcome.map(|()| ExitCode::SUCCESS)
}

async fn serve(args: &Args, flags: &Flags) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // The config reloads by itself, so a habitual SIGHUP must not end the agent.
    let _hangup = signal(SignalKind::hangup())?;
    let (runner, channels) = Runner::new(flags)?;
    let listener = TcpListener::bind(flags.listen)
        .await
        .with_context(|| format!("cannot listen on {}; choose another --listen", flags.listen))?;
    tokio::spawn(http::serve(listener, channels.clone()));
    let link = match &args.node_name {
        Some(node) => Some(Link::open(node, &channels).await?),
        None => None,
    };

    let (ended, mut outcome) = oneshot::channel();
    thread::Builder::new()
        .name("runner".to_owned())
        .spawn(move || ended.send(runner.run()))?;
    tokio::select! {
        outcome = &mut outcome => return outcome.context("the loop ended unexpectedly")?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping; pods, ports and the chain stay as they are");
    if channels.stop().is_err() || tokio::time::timeout(GRACE, outcome).await.is_err() {
        tracing::warn!("stopped in the middle of a pass");
    }
    if let Some(link) = link {
        link.close().await;
    }
    Ok(())
}
