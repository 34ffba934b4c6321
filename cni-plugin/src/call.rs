//! What the runtime passes: variables and a config.

use std::env;
use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

use berth_conflist::cache::Pod;
use berth_conflist::entry::{self, Entry, Mapping};
use berth_conflist::file::MAX_CALL_MIB;
use berth_conflist::json::{self, Invalid};
use berth_conflist::result::CniResult;
use berth_conflist::version::Version;
use berth_dataplane::attachment::{Record, Request};
use serde_json::Value;

use crate::error::Error;

/// The attachment that the variables name.
pub struct Target {
    pub container: String,
    pub ifname: String,
    pub netns: Option<PathBuf>,
}

impl Target {
    pub fn from_variables() -> Result<Self, Error> {
        Ok(Self {
            container: variable(
                "CNI_CONTAINERID",
                is_container_id,
                "want letters, digits, _, . and -",
            )?,
            ifname: variable("CNI_IFNAME", entry::is_link_name, entry::LINK_NAME_RULE)?,
            netns: env::var_os("CNI_NETNS")
                .filter(|path| !path.is_empty())
                .map(PathBuf::from),
        })
    }
}

pub fn variable(
    name: &'static str,
    is_valid: impl Fn(&str) -> bool,
    rule: &str,
) -> Result<String, Error> {
    match env::var(name) {
        Ok(value) if is_valid(&value) => Ok(value),
        _ => {
            let value = env::var_os(name).map(|value| value.to_string_lossy().into_owned());
            Err(Error::Variable(
                Invalid::new(&value.into(), rule).within(name),
            ))
        }
    }
}

fn is_container_id(id: &str) -> bool {
    id.starts_with(|first: char| first.is_ascii_alphanumeric())
        && id
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '-'))
}

pub struct Config(pub Value);

impl Config {
    pub fn read() -> Result<Self, Error> {
        let limit = MAX_CALL_MIB << 20;
        let mut bytes = Vec::with_capacity(8192);
        // People ask for VERSION by hand, with nothing to pass.
        if !io::stdin().is_terminal() {
            io::stdin()
                .take(limit + 1)
                .read_to_end(&mut bytes)
                .map_err(Error::Input)?;
        }
        if bytes.len() as u64 > limit {
            return Err(Error::TooLarge);
        }
        Ok(Self(serde_json::from_slice(&bytes)?))
    }

    pub fn version(&self) -> Result<Version, Error> {
        let given = json::optional(&self.0, "cniVersion", Ok)?.unwrap_or(&Value::Null);
        given.as_str().and_then(Version::parse).ok_or_else(|| {
            let known = Version::ALL.map(Version::as_str).join(", ");
            Error::Version(Invalid::new(given, format!("want one of {known}")).within("cniVersion"))
        })
    }

    /// Fails unless the config's version has `verb`, which came in `since`.
    pub fn allow(&self, verb: &str, since: Version) -> Result<(), Error> {
        let version = self.version()?;
        let problem = || {
            Invalid::new(
                &version.as_str().into(),
                format!("{verb} needs {since} or later"),
            )
        };
        (version >= since)
            .then_some(())
            .ok_or_else(|| Error::Version(problem().within("cniVersion")))
    }

    pub fn network(&self) -> Result<&str, Invalid> {
        json::required(&self.0, "name", json::text)
    }

    pub fn mappings(&self) -> Result<Vec<Mapping>, Invalid> {
        Ok(json::optional(&self.0, "runtimeConfig", entry::mappings)?.unwrap_or_default())
    }

    pub fn previous_result(&self) -> Result<&Value, Invalid> {
        let unchained = || {
            Invalid::new(
                &Value::Null,
                "berth must follow a primary plugin in a chain",
            )
        };
        json::get(&self.0, "prevResult").ok_or_else(|| unchained().within("prevResult"))
    }

    /// What an ADD or a CHECK asks for, with every value checked.
    pub fn attachment(&self) -> Result<(Entry, Record), Error> {
        let target = Target::from_variables()?;
        let netns = variable(
            "CNI_NETNS",
            |path| !path.is_empty(),
            "want the pod's namespace",
        )?;
        let entry = Entry::parse(&self.0)?;
        let result = CniResult::parse(self.previous_result()?)
            .map_err(|error| error.within("prevResult"))?;
        let args = env::var("CNI_ARGS").unwrap_or_default();
        let args: Vec<_> = args
            .split(';')
            .filter_map(|pair| pair.split_once('='))
            .collect();
        let request = Request {
            container: &target.container,
            ifname: &target.ifname,
            netns: Some(netns.into()),
            network: self.network()?,
            pod: Pod::from_args(&args),
            result: &result,
            mappings: self.mappings()?,
        };
        let record = Record::new(request, &entry);
        Ok((entry, record))
    }
}
