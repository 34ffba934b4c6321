//! The record that libcni keeps of each finished ADD, for every runtime.
//!
//! A record outlives a reboot and a failed DEL, so it does not prove that its pod lives.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::chain::{BERTH, Network, PORTMAP, wrappers};
use crate::entry::{self, Mapping};
use crate::file;
use crate::json::{self, Invalid};
use crate::result::CniResult;

/// Where cri-dockerd keeps its records, under the cache folder.
pub const CRI_DOCKERD: &str = "cache/results";
/// containerd and CRI-O share the first.
const RUNTIMES: [&str; 2] = ["results", CRI_DOCKERD];
/// Multus's records of its delegates.
const MULTUS: &str = "multus/results";

const KIND: &str = "cniCacheV1";
const MAX_RECORDS: usize = 65_536;
const MAX_ARGS: usize = 256;

/// One interface of one sandbox.
#[derive(Clone, Debug, PartialEq)]
pub struct Cached {
    /// The record, which DEL removes last.
    pub file: PathBuf,
    pub container_id: String,
    pub ifname: String,
    pub network: String,
    /// From the record or, as libcni before 1.2 leaves it out, from the result.
    pub netns: Option<String>,
    pub pod: Option<Pod>,
    /// The chain that ADD ran.
    pub chain: Value,
    /// What the runtime asked for, whether or not any plugin of the chain took it.
    pub mappings: Vec<Mapping>,
    pub result: CniResult,
    /// The result as written, to pass on as a `prevResult`.
    pub raw_result: Value,
    /// DEL will run `chain`, as CRI-O's and Multus's does, and not the chain of that day.
    pub deleted_with_own_chain: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    /// cri-dockerd passes none.
    pub uid: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub cause: Cause,
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    /// libcni writes a record in place, so this is also how one looks while it is being written.
    #[error("not valid JSON: {0}")]
    Syntax(#[from] serde_json::Error),
    #[error(transparent)]
    Invalid(#[from] Invalid),
}

/// The pod networks in the cache.
#[derive(Debug, Default)]
pub struct Listing {
    pub attachments: Vec<Cached>,
    pub unreadable: Vec<Error>,
}

/// The folders that [`list`] reads, which may not exist.
pub fn folders(cache: &Path) -> Vec<PathBuf> {
    let folders = RUNTIMES.iter().chain([&MULTUS]);
    folders.map(|folder| cache.join(folder)).collect()
}

/// Each sandbox's pod network. Loopback and Multus's extra networks are left out, and Multus's own
/// record gives way to its delegate's.
pub fn list(cache: &Path) -> Listing {
    list_except(cache, &HashSet::new())
}

/// The name that libcni gives an attachment's record.
pub fn file_name(network: &str, container_id: &str, ifname: &str) -> OsString {
    format!("{network}-{container_id}-{ifname}").into()
}

/// Spares reading the runtimes' records with these names.
pub fn list_except(cache: &Path, known: &HashSet<OsString>) -> Listing {
    let mut listing = Listing::default();
    let delegates = listing.read(&cache.join(MULTUS), &HashSet::new());
    let attachment = |record: &Cached| (record.container_id.clone(), record.ifname.clone());
    let mut delegates: HashMap<_, _> = (delegates.into_iter().rev())
        .map(|delegate| (attachment(&delegate), delegate))
        .collect();
    for folder in RUNTIMES {
        for mut record in listing.read(&cache.join(folder), known) {
            if wrappers::is_multus(Network(&record.chain)) {
                let delegate = delegates.remove(&attachment(&record));
                record = behind_multus(record, delegate);
            }
            listing.attachments.push(record);
        }
    }
    listing
}

fn behind_multus(mut record: Cached, delegate: Option<Cached>) -> Cached {
    if let Some(delegate) = delegate {
        (record.network, record.chain) = (delegate.network, delegate.chain);
    } else if let Some((_, embedded)) = wrappers::embedded(&record.chain) {
        (record.network, record.chain) = (embedded.name().to_owned(), embedded.0.clone());
    }
    record.deleted_with_own_chain = true;
    record
}

impl Listing {
    fn read(&mut self, folder: &Path, known: &HashSet<OsString>) -> Vec<Cached> {
        let files = records_in(folder, known).unwrap_or_else(|error| {
            self.note(folder, error.into());
            Vec::new()
        });
        let mut records = Vec::new();
        for path in files {
            let bytes = file::read(&path, file::MAX_CALL_MIB).map_err(Cause::from);
            match bytes.and_then(|bytes| Cached::parse(&path, bytes)) {
                Ok(record) if Network(&record.chain).is_loopback() => {}
                Ok(record) => records.push(record),
                Err(cause) => self.note(&path, cause),
            }
        }
        records
    }

    fn note(&mut self, path: &Path, cause: Cause) {
        if !matches!(&cause, Cause::Unreadable(error) if error.kind() == ErrorKind::NotFound) {
            let path = path.to_owned();
            self.unreadable.push(Error { path, cause });
        }
    }
}

fn records_in(folder: &Path, known: &HashSet<OsString>) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        if !name.as_encoded_bytes().starts_with(b"cni-loopback-") && !known.contains(&name) {
            files.push(entry.path());
        }
        if files.len() > MAX_RECORDS {
            return Err(io::Error::other(format!(
                "more than the limit of {MAX_RECORDS} records"
            )));
        }
    }
    files.sort();
    Ok(files)
}

impl Cached {
    /// `file` only says where `bytes` came from.
    pub fn parse(file: &Path, bytes: impl AsRef<[u8]>) -> Result<Self, Cause> {
        let record: Value = serde_json::from_slice(bytes.as_ref())?;
        json::required(&record, "kind", |kind| match json::text(kind)? {
            KIND => Ok(()),
            _ => Err(Invalid::new(kind, format!("want {KIND}"))),
        })?;
        let text = |key| json::required(&record, key, json::text).map(str::to_owned);
        let (result, raw_result) = json::required(&record, "result", |result| {
            Ok((CniResult::parse(result)?, result.clone()))
        })?;
        let netns = json::optional(&record, "netns", json::text)?.or(result.sandbox());
        let mappings = json::optional(&record, "capabilityArgs", entry::mappings)?;
        Ok(Self {
            file: file.to_owned(),
            container_id: text("containerId")?,
            ifname: text("ifName")?,
            network: text("networkName")?,
            deleted_with_own_chain: netns.is_some_and(is_crio_netns),
            netns: netns.map(str::to_owned),
            pod: Pod::parse(&record)?,
            chain: json::required(&record, "config", decode)?,
            mappings: mappings.unwrap_or_default(),
            result,
            raw_result,
        })
    }

    /// The CNI version in which ADD ran.
    pub fn version(&self) -> &str {
        Network(&self.chain).version()
    }

    /// The type of the plugin that gave the pod its network.
    pub fn first_plugin(&self) -> Option<&str> {
        Network(&self.chain).kinds().next()
    }

    pub fn berth(&self) -> Option<&Value> {
        Network(&self.chain).entry(BERTH)
    }

    pub fn portmap(&self) -> Option<&Value> {
        Network(&self.chain).entry(PORTMAP)
    }
}

fn decode(config: &Value) -> Result<Value, Invalid> {
    let bytes = STANDARD.decode(json::text(config)?).ok();
    let chain = bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok());
    (chain.filter(Value::is_object)).ok_or_else(|| Invalid::new(config, "want a config in base64"))
}

/// A record does not name its runtime. CRI-O names a namespace by a bare UUID; containerd puts
/// `cni-` before it, and cri-dockerd uses a process's.
fn is_crio_netns(path: &str) -> bool {
    let groups = path.rsplit('/').take(1).flat_map(|name| name.split('-'));
    groups.map(str::len).eq([8, 4, 4, 4, 12])
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl Pod {
    fn parse(record: &Value) -> Result<Option<Self>, Invalid> {
        let args = json::list(record, "cniArgs", MAX_ARGS, |pair| {
            match pair.as_array().map(Vec::as_slice) {
                Some([key, value]) => Ok((json::text(key)?, json::text(value)?)),
                _ => Err(Invalid::new(pair, "want a key and a value")),
            }
        })?;
        Ok(Self::from_args(&args))
    }

    /// The pod that the pairs of `CNI_ARGS` name.
    pub fn from_args(args: &[(&str, &str)]) -> Option<Self> {
        let arg = |wanted| {
            let found = args.iter().find(|(key, _)| *key == wanted);
            found.map(|(_, value)| (*value).to_owned())
        };
        let named = arg("K8S_POD_NAMESPACE").zip(arg("K8S_POD_NAME"));
        named.map(|(namespace, name)| Self {
            namespace,
            name,
            uid: arg("K8S_POD_UID"),
        })
    }
}
