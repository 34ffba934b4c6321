//! One config file, understood as libcni understands it.

use serde_json::{Map, Value};

use super::BERTH;
use crate::version::Version;
use crate::{file, json};

const MAX_PLUGINS: usize = 256;

/// Why a file cannot be loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Defect {
    #[error("cannot be read: {0}")]
    Unreadable(String),
    #[error("is empty")]
    Empty,
    #[error("starts with a byte order mark, which container runtimes reject")]
    ByteOrderMark,
    #[error("is not valid JSON: {0}")]
    Syntax(String),
    #[error("{0}")]
    Shape(&'static str),
    #[error("lists more than the limit of {MAX_PLUGINS} plugins")]
    TooManyPlugins,
}

/// A file that a runtime can load.
#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    pub text: String,
    pub json: Value,
}

impl Config {
    /// The extension of `name` decides between a list and a single plugin, as it does for runtimes.
    pub fn parse(name: &str, text: &str) -> Result<Self, Defect> {
        file::check_size(text.len() as u64, file::MAX_CONFIG_MIB)
            .map_err(|error| Defect::Unreadable(error.to_string()))?;
        if text.trim().is_empty() {
            return Err(Defect::Empty);
        }
        if text.starts_with('\u{feff}') {
            return Err(Defect::ByteOrderMark);
        }
        let json: Value =
            serde_json::from_str(text).map_err(|error| Defect::Syntax(error.to_string()))?;
        let network = Network(&json);
        let fault = match (name.ends_with(".conflist"), network.is_list()) {
            _ if !json.is_object() => Some("is not a JSON object"),
            (true, false) => Some("has no `plugins` list"),
            (false, true) => Some("has a `plugins` list, so its name must end in .conflist"),
            (true, true) if !json.get("name").is_some_and(Value::is_string) => {
                Some("has no `name`")
            }
            _ if network.name().is_empty() => Some("has no `name`"),
            _ if network.plugins().is_empty() => Some("lists no plugin"),
            _ if network.kinds().any(str::is_empty) => Some("has a plugin without a `type`"),
            _ => None,
        };
        match fault {
            Some(fault) => Err(Defect::Shape(fault)),
            None if network.plugins().len() > MAX_PLUGINS => Err(Defect::TooManyPlugins),
            None => Ok(Self {
                name: name.to_owned(),
                text: text.to_owned(),
                json,
            }),
        }
    }

    pub fn network(&self) -> Network<'_> {
        Network(&self.json)
    }
}

/// A list of plugins or a single one: a whole file, or the copy of one that Multus embeds.
#[derive(Clone, Copy, Debug)]
pub struct Network<'a>(pub &'a Value);

impl<'a> Network<'a> {
    pub fn name(self) -> &'a str {
        text_field(self.0, "name")
    }

    pub fn version(self) -> &'a str {
        text_field(self.0, "cniVersion")
    }

    pub fn is_list(self) -> bool {
        self.0.get("plugins").is_some_and(Value::is_array)
    }

    pub fn plugins(self) -> &'a [Value] {
        match self.0.get("plugins") {
            Some(Value::Array(plugins)) => plugins,
            _ => std::slice::from_ref(self.0),
        }
    }

    pub fn kinds(self) -> impl Iterator<Item = &'a str> {
        self.plugins().iter().map(kind)
    }

    pub fn has(self, wanted: &str) -> bool {
        self.kinds().any(|kind| kind == wanted)
    }

    pub fn entry(self, wanted: &str) -> Option<&'a Value> {
        self.plugins().iter().find(|entry| kind(entry) == wanted)
    }

    pub fn berth(self) -> Option<&'a Value> {
        self.entry(BERTH)
    }

    /// Runtimes' packages ship such a config, which is first until a primary arrives.
    pub fn is_loopback(self) -> bool {
        self.kinds().next() == Some("loopback")
    }

    /// Whether a runtime would call berth in a version that it speaks. Before 0.3.0 no plugin is
    /// given the result of the one before it.
    pub fn can_chain(self) -> bool {
        let speaks = |version: &str| Version::parse(version).is_some();
        match self.0.get("cniVersions").and_then(Value::as_array) {
            Some(offered) if self.version().is_empty() => {
                offered.iter().filter_map(Value::as_str).any(speaks)
            }
            _ => speaks(self.version()),
        }
    }
}

/// The spelling of `key` that Go's decoder would take: the last that matches in any letter case.
pub fn spelling<'a>(object: &'a Map<String, Value>, key: &'a str) -> &'a str {
    let found = object.keys().rfind(|found| found.eq_ignore_ascii_case(key));
    found.map_or(key, String::as_str)
}

fn text_field<'a>(value: &'a Value, key: &str) -> &'a str {
    json::get(value, key)
        .and_then(Value::as_str)
        .unwrap_or_default()
}

/// An entry's `type`; empty if it has none.
pub fn kind(entry: &Value) -> &str {
    text_field(entry, "type")
}

/// Whether the runtime hands a pod's hostPorts to this entry.
pub fn takes_ports(entry: &Value) -> bool {
    json::get(entry, "capabilities").and_then(|all| all.get("portMappings"))
        == Some(&Value::Bool(true))
}

pub fn subnet_file(entry: &Value) -> Option<&str> {
    Some(text_field(entry, "subnetFile")).filter(|path| !path.is_empty())
}

pub fn flannels_subnet_file(plugins: &[Value]) -> Option<&str> {
    subnet_file(plugins.first().filter(|entry| kind(entry) == "flannel")?)
}

/// A file's name without its extension.
pub fn stem(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(stem, _)| stem)
}
