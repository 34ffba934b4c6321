//! Putting berth into another program's file, and taking it out again. No I/O.
//!
//! `at` points to the network within the text: the whole file, or Multus's embedded copy.

use serde_json::{Value, json};

use super::config::{Network, kind};
use super::derive::{Seat, Settings};
use super::mark::{self, DerivedFrom, InPlace};
use super::{BERTH, splice};
use crate::entry::PrimaryName;

fn network_at(text: &str, at: &str) -> Option<Value> {
    serde_json::from_str(splice::get(text, at)?).ok()
}

fn berth_index(network: Network<'_>) -> Option<usize> {
    network.kinds().position(|kind| kind == BERTH)
}

/// Makes a list of a single plugin, whose own text stays as it is.
fn listed(text: &str, at: &str) -> Option<String> {
    let value = network_at(text, at)?;
    let network = Network(&value);
    if network.is_list() {
        return Some(text.to_owned());
    }
    let list = format!(
        "{{\n  \"cniVersion\": {},\n  \"name\": {},\n  \"plugins\": [\n{}\n  ]\n}}",
        json!(network.version()),
        json!(network.name()),
        splice::get(text, at)?
    );
    splice::replace_text(text, at, &list)
}

/// Undoes [`listed`], unless the list has gained a plugin since.
pub fn unlisted(text: &str, at: &str) -> Option<String> {
    if Network(&network_at(text, at)?).plugins().len() != 1 {
        return None;
    }
    splice::replace_text(text, at, splice::get(text, &format!("{at}/plugins/0"))?)
}

pub fn append(text: &str, at: &str, entry: &Value) -> Option<String> {
    let text = listed(text, at)?;
    let count = Network(&network_at(&text, at)?).plugins().len();
    let last = format!("{at}/plugins/{}", count.checked_sub(1)?);
    splice::insert_after(&text, &last, entry)
}

/// The text without the entries that berth wrote, and with portmap's back.
pub fn leave(text: &str, at: &str) -> Option<String> {
    let value = network_at(text, at)?;
    let mut text = text.to_owned();
    for (index, entry) in Network(&value).plugins().iter().enumerate().rev() {
        let pointer = format!("{at}/plugins/{index}");
        let removed = |text: &str| splice::remove(text, &format!("{at}/plugins"), index);
        if let Some(note) = DerivedFrom::of(Network(entry)) {
            text = match note.replaced {
                Some(portmap) => splice::replace(&text, &pointer, &portmap)?,
                None => removed(&text)?,
            };
        } else if let Some(note) = InPlace::of(Network(entry)) {
            text = match note.replaced {
                Some(portmap) => splice::replace_text(&text, &pointer, &portmap)?,
                None => removed(&text)?,
            };
        }
    }
    // A note that was edited by hand must not turn into a broken file.
    let restored = network_at(&text, at)?;
    let mut plugins = Network(&restored).plugins().iter();
    plugins.all(|entry| !kind(entry).is_empty()).then_some(text)
}

/// The text with berth's entry up to date, and why portmap stays, if it does. A single plugin
/// becomes a list, which notes `extension` as the one to go back to.
pub fn join(
    text: &str,
    at: &str,
    extension: &str,
    primary: Option<PrimaryName>,
    settings: &Settings,
) -> Option<(String, Option<String>)> {
    let before = network_at(text, at)?;
    let before = Network(&before);
    let old_note = InPlace::of(before);

    let clean = listed(&leave(text, at)?, at)?;
    let plugins = network_at(&clean, at)?;
    let seat = Seat::find(
        Network(&plugins).plugins(),
        primary,
        settings,
        before.berth(),
    );
    let portmap = seat.replaces.map(|index| format!("{at}/plugins/{index}"));
    let note = InPlace {
        version: mark::VERSION,
        replaced: match &portmap {
            Some(pointer) => Some(splice::get(&clean, pointer)?.to_owned()),
            None => None,
        },
        listed_from: match &old_note {
            Some(old) => old.listed_from.clone(),
            None => (!before.is_list()).then(|| extension.to_owned()),
        },
    };
    let entry = seat.noted(mark::IN_PLACE, serde_json::to_value(&note).ok()?);

    // An entry that an editor has since appended to stays where it is.
    let same_seat = old_note.is_some_and(|old| old.replaced.is_some() == portmap.is_some());
    let joined = match (berth_index(before).filter(|_| same_seat), portmap) {
        (Some(_), _) if before.berth() == Some(&entry) => text.to_owned(),
        (Some(index), _) => splice::replace(text, &format!("{at}/plugins/{index}"), &entry)?,
        (None, Some(portmap)) => splice::replace(&clean, &portmap, &entry)?,
        (None, None) => append(&clean, at, &entry)?,
    };
    Some((joined, seat.portmap_kept))
}
