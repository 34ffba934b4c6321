//! berth's entry, and the copy of a primary's config that holds it. No I/O.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::config::{Config, Network, flannels_subnet_file, kind, spelling};
use super::mark::{self, DerivedFrom};
use super::wrappers::EDITORS;
use super::{BERTH, PORTMAP};
use crate::entry::{Entry, PrimaryName};

/// What the agent wants in the chain.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The config folder, by its path on the host, where the plugin runs.
    pub host_folder: PathBuf,
    /// Take hostPorts even where the source has no portmap.
    pub host_ports: bool,
    pub routes: Vec<Value>,
    /// The tunnels that the primary was seen to use. `None` keeps those that the entry names.
    pub wait_for: Option<Vec<String>>,
    /// A program that edits or wraps the primary's file is on the node, even if the folder does
    /// not show it at this moment.
    pub wrapper_expected: bool,
}

impl Settings {
    /// The settings with which `derived` was written.
    pub(super) fn of(derived: Network<'_>) -> Option<Self> {
        let note = DerivedFrom::of(derived).filter(|note| note.version == mark::VERSION)?;
        let routes = derived.berth()?.get("routes").and_then(Value::as_array);
        Some(Self {
            host_folder: note.folder().to_owned(),
            host_ports: note.host_ports,
            routes: routes.cloned().unwrap_or_default(),
            wait_for: None,
            wrapper_expected: false,
        })
    }
}

/// berth's entry, without its note, and where it goes in a chain.
pub struct Seat {
    pub entry: Map<String, Value>,
    /// The index of the portmap entry that it replaces; otherwise it goes last.
    pub replaces: Option<usize>,
    /// Why portmap stays, if it does.
    pub portmap_kept: Option<String>,
}

impl Seat {
    /// `plugins` holds no berth entry; `previous` is the one that is being renewed.
    pub fn find(
        plugins: &[Value],
        primary: Option<PrimaryName>,
        settings: &Settings,
        previous: Option<&Value>,
    ) -> Self {
        let mut seat = Self::at_portmap(plugins);
        if settings.host_ports && seat.portmap_kept.is_none() {
            let key = spelling(&seat.entry, "capabilities").to_owned();
            match seat.entry.entry(key).or_insert(Value::Null) {
                Value::Object(all) => drop(all.insert("portMappings".into(), true.into())),
                other => *other = json!({"portMappings": true}),
            }
        }
        let primary = primary.map(|name| json!(name));
        let wait_for = settings.wait_for.clone().or_else(|| {
            let same_primary = previous.filter(|entry| entry.get("primary") == primary.as_ref())?;
            Vec::deserialize(same_primary.get("waitFor")?).ok()
        });
        let wait_for = wait_for.filter(|links| !links.is_empty());
        let routes = Some(&settings.routes).filter(|routes| !routes.is_empty());
        for (key, value) in [
            ("primary", primary),
            ("subnetFile", flannels_subnet_file(plugins).map(Value::from)),
            ("waitFor", wait_for.map(Value::from)),
            ("routes", routes.cloned().map(Value::from)),
        ] {
            if let Some(value) = value {
                set(&mut seat.entry, key, value);
            }
        }
        seat
    }

    fn at_portmap(plugins: &[Value]) -> Self {
        let last = |portmap_kept| Self {
            entry: Map::from_iter([("type".to_owned(), BERTH.into())]),
            replaces: None,
            portmap_kept,
        };
        let indexed = plugins.iter().enumerate();
        let mut portmaps = indexed.filter(|(_, entry)| kind(entry) == PORTMAP);
        let Some((index, Value::Object(portmap))) = portmaps.next() else {
            return last(None);
        };
        if portmaps.next().is_some() {
            return last(Some("the chain has more than one portmap entry".into()));
        }
        let mut entry = portmap.clone();
        set(&mut entry, "type", BERTH.into());
        match Entry::parse(&Value::Object(entry.clone())) {
            Ok(_) => Self {
                entry,
                replaces: Some(index),
                portmap_kept: None,
            },
            Err(error) => last(Some(error.to_string())),
        }
    }

    /// The finished entry, with `note` under `key`.
    pub fn noted(&self, key: &str, note: Value) -> Value {
        let mut entry = self.entry.clone();
        entry.insert(key.to_owned(), note);
        Value::Object(entry)
    }
}

fn set(entry: &mut Map<String, Value>, key: &str, value: Value) {
    entry.insert(spelling(entry, key).to_owned(), value);
}

/// Whether another program added `entry` to berth's file `ours`.
fn is_foreign(ours: Network<'_>) -> impl Fn(&Value) -> bool {
    let note = DerivedFrom::of(ours);
    move |entry| match (kind(entry), &note) {
        (BERTH, _) => false,
        (kind, Some(note)) => !note.copied.iter().any(|copied| copied == kind),
        (kind, None) => EDITORS.contains(&kind),
    }
}

pub fn foreign_entries(ours: Network<'_>) -> Vec<&Value> {
    let is_foreign = is_foreign(ours);
    let entries = ours.plugins().iter();
    entries.filter(|entry| is_foreign(entry)).collect()
}

/// What berth's file is made from.
pub struct Ingredients<'a> {
    /// Holds no berth entry.
    pub source: &'a Config,
    pub primary: Option<PrimaryName>,
    /// berth's file as it is now.
    pub current: Option<Network<'a>>,
    /// Entries that programs appended to their own copies of berth's file, which sorts before them.
    pub borrowed: Vec<&'a Value>,
}

/// The content of berth's file, and why portmap stays in it, if it does.
pub fn derive(from: &Ingredients<'_>, settings: &Settings) -> (Value, Option<String>) {
    let source = from.source.network();
    let foreign = from.current.map(foreign_entries).unwrap_or_default();
    // An editor removes its entry from the file that it put it in, so that one must be the one kept.
    let is_edited_here = |entry: &Value| {
        EDITORS.contains(&kind(entry)) && foreign.iter().any(|kept| kind(kept) == kind(entry))
    };
    let borrowed = from.borrowed.iter().copied();
    let borrowed = borrowed.filter(|entry| !source.has(kind(entry)));
    let mut plugins: Vec<Value> = (source.plugins().iter().chain(borrowed))
        .filter(|entry| !is_edited_here(entry))
        .cloned()
        .collect();

    let previous = from.current.and_then(Network::berth);
    let seat = Seat::find(&plugins, from.primary, settings, previous);
    let note = DerivedFrom {
        version: mark::VERSION,
        file: settings.host_folder.join(&from.source.name),
        digest: mark::digest(&from.source.json),
        copied: plugins.iter().map(|entry| kind(entry).into()).collect(),
        host_ports: settings.host_ports,
        replaced: seat.replaces.and_then(|index| plugins.get(index).cloned()),
    };
    let entry = seat.noted(
        mark::DERIVED_FROM,
        serde_json::to_value(&note).unwrap_or_default(),
    );
    match seat.replaces.and_then(|index| plugins.get_mut(index)) {
        Some(portmap) => *portmap = entry,
        None => plugins.push(entry),
    }
    if let Some(current) = from.current {
        keep_foreign(&mut plugins, current, &note.copied);
    }

    let mut list = match source.0 {
        Value::Object(list) if source.is_list() => list.clone(),
        _ => Map::from_iter([
            ("cniVersion".to_owned(), source.version().into()),
            ("name".to_owned(), source.name().into()),
        ]),
    };
    list.insert("plugins".to_owned(), plugins.into());
    (Value::Object(list), seat.portmap_kept)
}

/// Puts each foreign entry of `current` back before the entry that it preceded, or last.
fn keep_foreign(plugins: &mut Vec<Value>, current: Network<'_>, copied: &[String]) {
    let is_foreign = is_foreign(current);
    let mut position = plugins.len();
    for entry in current.plugins().iter().rev() {
        if !is_foreign(entry) {
            let same = plugins.iter().rposition(|new| kind(new) == kind(entry));
            // Nothing may come before the primary.
            position = same.map_or(position, |index| index.max(1));
        } else if !copied.iter().any(|copied| copied == kind(entry)) {
            plugins.insert(position.min(plugins.len()), entry.clone());
        }
    }
}
