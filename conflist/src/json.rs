//! Reads JSON as Go's CNI libraries do: keys in any letter case, and null as absent.

use std::fmt::Display;
use std::str::FromStr;

use serde_json::Value;

/// How much of a refused value an error repeats.
const SHOWN_CHARS: usize = 120;

/// A value that berth refuses, with the key that holds it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is {value}: {problem}", if key.is_empty() { "the input" } else { key })]
pub struct Invalid {
    /// The path to the value, such as `routes[1].dst`.
    pub key: String,
    pub value: String,
    pub problem: String,
}

impl Invalid {
    pub fn new(value: &Value, problem: impl Display) -> Self {
        Self {
            key: String::new(),
            value: match value {
                Value::Null => "missing".to_owned(),
                value => excerpt(&value.to_string()),
            },
            problem: problem.to_string(),
        }
    }

    /// Names the key or index that holds what has been named so far.
    pub fn within(mut self, parent: &str) -> Self {
        let joined = self.key.is_empty() || self.key.starts_with('[');
        self.key = format!("{parent}{}{}", if joined { "" } else { "." }, self.key);
        self
    }
}

/// The start of a user's text, short enough for a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(SHOWN_CHARS) {
        Some((cut, _)) => [&text[..cut], "..."].concat(),
        None => text.to_owned(),
    }
}

pub type Result<T> = std::result::Result<T, Invalid>;

/// The value of `key`, unless it is absent or null. Of several spellings the last wins.
pub fn get<'a>(object: &'a Value, key: &str) -> Option<&'a Value> {
    let mut entries = object.as_object()?.iter().rev();
    entries
        .find(|(name, value)| name.eq_ignore_ascii_case(key) && !value.is_null())
        .map(|(_, value)| value)
}

pub fn optional<'a, T>(
    object: &'a Value,
    key: &str,
    read: impl FnOnce(&'a Value) -> Result<T>,
) -> Result<Option<T>> {
    if !object.is_object() {
        return Err(Invalid::new(object, "want an object"));
    }
    let value = get(object, key).map(read).transpose();
    value.map_err(|error| error.within(key))
}

pub fn required<'a, T>(
    object: &'a Value,
    key: &str,
    read: impl FnOnce(&'a Value) -> Result<T>,
) -> Result<T> {
    optional(object, key, read)?
        .ok_or_else(|| Invalid::new(&Value::Null, "it has no default").within(key))
}

/// The list under `key`, which is empty when absent.
pub fn list<'a, T>(
    object: &'a Value,
    key: &str,
    limit: usize,
    mut read: impl FnMut(&'a Value) -> Result<T>,
) -> Result<Vec<T>> {
    let items = optional(object, key, |value| match value.as_array() {
        None => Err(Invalid::new(value, "want a list")),
        Some(items) if items.len() > limit => Err(Invalid {
            key: String::new(),
            value: format!("a list of {}", items.len()),
            problem: format!("the limit is {limit}"),
        }),
        Some(items) => (items.iter().enumerate())
            .map(|(index, item)| read(item).map_err(|error| error.within(&format!("[{index}]"))))
            .collect(),
    })?;
    Ok(items.unwrap_or_default())
}

pub fn text(value: &Value) -> Result<&str> {
    (value.as_str()).ok_or_else(|| Invalid::new(value, "want a string"))
}

pub fn flag(value: &Value) -> Result<bool> {
    (value.as_bool()).ok_or_else(|| Invalid::new(value, "want true or false"))
}

/// A whole number from `least` to `most`.
pub fn number<T>(least: T, most: T) -> impl Fn(&Value) -> Result<T>
where
    T: TryFrom<u64> + PartialOrd + Display,
{
    move |value| {
        (value.as_u64().and_then(|number| T::try_from(number).ok()))
            .filter(|number| least <= *number && *number <= most)
            .ok_or_else(|| Invalid::new(value, format!("want a number from {least} to {most}")))
    }
}

/// A string that parses as `T`, which the error calls `what`.
pub fn parsed<T: FromStr>(what: &'static str) -> impl Fn(&Value) -> Result<T> {
    move |value| {
        (value.as_str().and_then(|text| text.parse().ok()))
            .ok_or_else(|| Invalid::new(value, format!("want {what}")))
    }
}

/// An address, where Go writes an unset one as the empty string.
pub fn address(object: &Value, key: &str) -> Result<Option<std::net::IpAddr>> {
    if get(object, key).is_some_and(|value| value == "") {
        return Ok(None);
    }
    let address = optional(object, key, parsed::<std::net::IpAddr>("an IP address"))?;
    Ok(address.map(|address| address.to_canonical()))
}
