//! The loop's events, as Events on the Node or the Pod.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::sync::broadcast::{Receiver, error::RecvError};

use super::client::{CONFLICT, Retry, ask};
use super::marks::shorten;
use crate::output::printable;
use crate::status::Event;

const COMPONENT: &str = "berth-agent";
/// One object gets at most this many Events of one reason in a window. The log has them all.
const REPEATS: u32 = 10;
const WINDOW: Duration = Duration::from_secs(600);
/// A flush heals every pod at once; their Events trickle out.
const PACE: Duration = Duration::from_millis(50);
const MAX_MESSAGE_BYTES: usize = 1024;
/// Leaves room for the suffix in a name of 253.
const MAX_NAME_BYTES: usize = 236;

/// Posts events in order. During an outage they wait in the channel, which keeps the newest.
pub async fn forward(client: Client, node: String, mut events: Receiver<Event>) {
    let (mut window, mut counts) = (Instant::now(), HashMap::new());
    loop {
        let event = match events.recv().await {
            Ok(event) => event,
            Err(RecvError::Lagged(count)) => {
                tracing::warn!(
                    count,
                    "dropped Events that the API server did not take in time"
                );
                continue;
            }
            Err(RecvError::Closed) => return,
        };
        if window.elapsed() > WINDOW {
            (window, counts) = (Instant::now(), HashMap::new());
        }
        let pod = event.pod.as_ref().map(ToString::to_string);
        let count: &mut u32 = counts.entry((pod, event.reason.clone())).or_default();
        *count += 1;
        if *count <= REPEATS {
            post(&client, &describe(&node, event)).await;
            tokio::time::sleep(PACE).await;
        }
    }
}

async fn post(client: &Client, event: &core::Event) {
    let api = Api::namespaced(
        client.clone(),
        event.metadata.namespace.as_deref().unwrap_or_default(),
    );
    let mut retry = Retry::default();
    while let Err(failure) = ask(api.create(&PostParams::default(), event)).await {
        match failure.code() {
            // An attempt that seemed to fail went through.
            Some(CONFLICT) => return,
            None | Some(401 | 429 | 500..) => retry.pause().await,
            Some(_) => return tracing::warn!(%failure, "cannot post an Event"),
        }
    }
}

fn describe(node: &str, event: Event) -> core::Event {
    let (kind, namespace, name, uid) = match event.pod {
        Some(pod) => ("Pod", Some(pod.namespace), pod.name, pod.uid),
        // As kubelet does; `kubectl describe node` looks for this uid.
        None => ("Node", None, node.to_owned(), Some(node.to_owned())),
    };
    let stem = name[..name.floor_char_boundary(MAX_NAME_BYTES)].trim_end_matches(['-', '.']);
    let time = event.time.parse().ok().map(Time);
    let mut message = printable(&event.message);
    shorten(&mut message, MAX_MESSAGE_BYTES);
    core::Event {
        metadata: ObjectMeta {
            // Sorts in order of time within a second, which is all that a timestamp tells.
            name: Some(format!(
                "{stem}.{:010x}{:06x}",
                event.since_boot_ms,
                fastrand::u32(..1 << 24)
            )),
            namespace: Some(namespace.clone().unwrap_or_else(|| "default".to_owned())),
            ..ObjectMeta::default()
        },
        involved_object: core::ObjectReference {
            api_version: Some("v1".to_owned()),
            kind: Some(kind.to_owned()),
            namespace,
            name: Some(name),
            uid,
            ..core::ObjectReference::default()
        },
        type_: Some(if event.warning { "Warning" } else { "Normal" }.to_owned()),
        reason: Some(event.reason),
        message: Some(message),
        source: Some(core::EventSource {
            component: Some(COMPONENT.to_owned()),
            host: Some(node.to_owned()),
        }),
        count: Some(1),
        first_timestamp: time.clone(),
        last_timestamp: time,
        ..core::Event::default()
    }
}
