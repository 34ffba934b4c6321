//! Kubernetes: watches become plain inputs for the loop, and status becomes marks on the Node and Events.
//!
//! These are tasks beside the loop, which never waits for them.

mod client;
mod events;
mod fabric;
mod feed;
mod inputs;
mod liqo;
pub mod marks;
mod memory;
pub mod objects;
mod publish;
pub mod removal;
pub mod survey;
mod sysctls;
mod watch;

use std::time::Duration;

use tokio::sync::{oneshot, watch as latest};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::runner::Channels;
pub use client::{Access, Failure, ask, client, each};
pub use liqo::parse as liqo_objects;

/// How long the first pass waits to learn the mode label. After that it observes until it does.
const FIRST_ANSWER: Duration = Duration::from_secs(3);
/// How long a stopping agent tries to say so.
const FAREWELL: Duration = Duration::from_secs(2);

/// The agent's connection to its Node.
pub struct Link {
    stop: oneshot::Sender<()>,
    publisher: JoinHandle<()>,
}

impl Link {
    /// Starts the tasks, and returns once the loop has a mode to begin with.
    pub async fn open(node: &str, channels: &Channels) -> anyhow::Result<Self> {
        if let Err(error) = sysctls::make_writable() {
            tracing::warn!(%error, "cannot mount the node's /proc/sys/net; sysctls stay read-only");
        }
        let client = client().await?;
        let known = latest::Sender::new(inputs::Known::recall());
        let mut learned = known.subscribe();
        let (stop, stopped) = oneshot::channel();
        let publisher = publish::Publisher::new(client.clone(), node, channels, &known);
        let publisher = tokio::spawn(publisher.run(stopped));
        let events = channels.events.subscribe();
        tokio::spawn(events::forward(client.clone(), node.to_owned(), events));
        let liqo = liqo::run(
            client.clone(),
            node.to_owned(),
            channels.clone(),
            known.clone(),
        );
        tokio::spawn(liqo);
        let feed = feed::Feed::new(client, node, channels, known);
        tokio::spawn(feed.clone().run());
        drop(timeout(FIRST_ANSWER, learned.wait_for(inputs::Known::has_label)).await);
        feed.tell_loop();
        Ok(Self { stop, publisher })
    }

    /// Marks the Node's status unknown, since nobody observes it any more.
    pub async fn close(self) {
        if self.stop.send(()).is_ok() && timeout(FAREWELL, self.publisher).await.is_err() {
            tracing::warn!("the API server did not take the agent's last report in time");
        }
    }
}
