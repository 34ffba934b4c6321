//! Edits of JSON text that leave every other byte as it was, so that they can be undone exactly.
//!
//! Places are JSON pointers. Each function gives `None` if the text has no such place.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::Value;
use serde_json::value::RawValue;

fn span(text: &str, pointer: &str) -> Option<Range<usize>> {
    let mut at: &RawValue = serde_json::from_str(text).ok()?;
    for step in pointer.split('/').skip(1) {
        at = if at.get().starts_with('[') {
            let items: Vec<&RawValue> = serde_json::from_str(at.get()).ok()?;
            items.get(step.parse::<usize>().ok()?)?
        } else {
            let members: HashMap<String, &RawValue> = serde_json::from_str(at.get()).ok()?;
            members.get(step)?
        };
    }
    let start = at.get().as_ptr().addr().checked_sub(text.as_ptr().addr())?;
    Some(start..start + at.get().len())
}

fn splice(text: &str, range: Range<usize>, new: &str) -> Option<String> {
    Some([text.get(..range.start)?, new, text.get(range.end..)?].concat())
}

/// The white space before `position`.
fn gap(text: &str, position: usize) -> Option<&str> {
    let before = text.get(..position)?;
    before.get(before.trim_end().len()..)
}

/// `value`, laid out like a neighbour that follows `gap`.
fn render(value: &Value, gap: &str) -> String {
    match gap.rsplit_once('\n') {
        Some((before, indent)) => {
            let newline = if before.ends_with('\r') { "\r\n" } else { "\n" };
            format!("{value:#}").replace('\n', &[newline, indent].concat())
        }
        None => value.to_string(),
    }
}

pub fn get<'a>(text: &'a str, pointer: &str) -> Option<&'a str> {
    text.get(span(text, pointer)?)
}

pub fn replace_text(text: &str, pointer: &str, new: &str) -> Option<String> {
    splice(text, span(text, pointer)?, new)
}

pub fn replace(text: &str, pointer: &str, value: &Value) -> Option<String> {
    let range = span(text, pointer)?;
    let new = render(value, gap(text, range.start)?);
    splice(text, range, &new)
}

/// Adds `value` after the array item at `pointer`.
pub fn insert_after(text: &str, pointer: &str, value: &Value) -> Option<String> {
    let range = span(text, pointer)?;
    let gap = gap(text, range.start)?;
    let new = format!(",{gap}{}", render(value, gap));
    splice(text, range.end..range.end, &new)
}

/// Undoes [`insert_after`] for item `index` of the array at `array`.
pub fn remove(text: &str, array: &str, index: usize) -> Option<String> {
    let previous = span(text, &format!("{array}/{}", index.checked_sub(1)?))?;
    let item = span(text, &format!("{array}/{index}"))?;
    splice(text, previous.end..item.end, "")
}
