//! Following a set of objects, of which only a small summary is kept.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::client::{Failure, Retry, in_time};

/// Bounds the memory that one page of a list takes.
const PAGE: u32 = 50;
/// A watch that lasted this long was sound, and the next may begin at once.
const SOUND: Duration = Duration::from_secs(30);
/// The watch is older than the server's history: list again.
const EXPIRED: u16 = 410;

/// Calls `tell` with the summaries, by name, whenever they change, and with each failure. Never returns.
///
/// An object for which `summarise` gives `None` is left out. Where `api` spans namespaces, a name
/// is `namespace/name`.
pub async fn follow<K, T>(
    api: Api<K>,
    filter: watcher::Config,
    summarise: impl Fn(&K) -> Option<T>,
    mut tell: impl FnMut(Result<&BTreeMap<String, T>, Failure>),
) where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    T: PartialEq,
{
    let name = |object: &K| match object.namespace().filter(|_| api.namespace().is_none()) {
        Some(namespace) => format!("{namespace}/{}", object.name_any()),
        None => object.name_any(),
    };
    let mut retry = Retry::default();
    loop {
        // Each failure starts over with a list, which is also the proof that the server is back.
        let mut events = pin!(watcher(api.clone(), filter.clone().page_size(PAGE)));
        let (mut objects, mut listed, began) = (BTreeMap::new(), false, Instant::now());
        let failure = loop {
            let next = if listed {
                Ok(events.next().await)
            } else {
                in_time(events.next()).await
            };
            let event = match next {
                Ok(Some(Ok(event))) => event,
                Ok(Some(Err(error))) => break failure(error),
                Ok(None) => break Failure::Unreachable("the watch ended".to_owned()),
                Err(late) => break late,
            };
            let changed = match event {
                Event::Init => {
                    (objects, listed) = (BTreeMap::new(), false);
                    false
                }
                Event::InitDone => !std::mem::replace(&mut listed, true),
                Event::InitApply(object) | Event::Apply(object) => {
                    update(&mut objects, name(&object), summarise(&object))
                }
                Event::Delete(object) => update(&mut objects, name(&object), None),
            };
            if changed && listed {
                tell(Ok(&objects));
            }
        };
        if listed && began.elapsed() > SOUND {
            retry = Retry::default();
        }
        if failure.code() != Some(EXPIRED) {
            tell(Err(failure));
        }
        retry.pause().await;
    }
}

fn update<T: PartialEq>(
    objects: &mut BTreeMap<String, T>,
    name: String,
    summary: Option<T>,
) -> bool {
    let changed = objects.get(&name) != summary.as_ref();
    match summary {
        Some(summary) => objects.insert(name, summary),
        None => objects.remove(&name),
    };
    changed
}

fn failure(error: watcher::Error) -> Failure {
    match error {
        watcher::Error::InitialListFailed(cause)
        | watcher::Error::WatchStartFailed(cause)
        | watcher::Error::WatchFailed(cause) => cause.into(),
        watcher::Error::WatchError(status) => kube::Error::Api(status).into(),
        other @ watcher::Error::NoResourceVersion => Failure::Unreachable(other.to_string()),
    }
}
