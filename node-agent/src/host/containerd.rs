//! The CNI folders that containerd's config names.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use berth_conflist::file;
use toml::{Table, Value};

use super::folders::under;

/// A config and all that it imports.
const MAX_FILES: usize = 256;

/// Host paths, as far as they are known.
#[derive(Debug, Default)]
pub(super) struct Found {
    pub conf: Option<PathBuf>,
    pub bins: Vec<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot read containerd's {}: {cause} (mend it, or pass --cni-conf-dir and --cni-bin-dir)",
    file.display()
)]
pub struct Unreadable {
    pub file: PathBuf,
    pub cause: io::Error,
}

/// What a config and its imports say. `None` if there is no such config.
pub(super) fn ask(root: &Path, config: &Path) -> Result<Option<Found>, Unreadable> {
    let mut found = None;
    let (mut files, mut seen) = (vec![under(root, config)], HashSet::new());
    for next in 0.. {
        let Some(file) = files.get(next).cloned() else {
            break;
        };
        let failed = |cause| Unreadable {
            file: file.clone(),
            cause,
        };
        let table = match read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            table => table.map_err(failed)?,
        };
        seen.extend(file.canonicalize());
        found.get_or_insert_with(Found::default).take(&table);
        for import in strings(table.get("imports")).map(Path::new) {
            let pattern = match file.parent() {
                Some(folder) if import.is_relative() => folder.join(import),
                _ => under(root, import),
            };
            let matches = glob::glob(&pattern.to_string_lossy())
                .map_err(|error| failed(io::Error::other(format!("imports: {error}"))))?;
            let is_new = |path: &PathBuf| path.canonicalize().is_ok_and(|real| seen.insert(real));
            files.extend(matches.flatten().filter(is_new));
            if files.len() > MAX_FILES {
                let excess = format!("its imports pass the limit of {MAX_FILES} files");
                return Err(failed(io::Error::other(excess)));
            }
        }
    }
    Ok(found)
}

fn read(path: &Path) -> io::Result<Table> {
    let text = file::read_text(path)?;
    // The parser's full message quotes the line, which may hold a registry's password.
    text.parse().map_err(|error: toml::de::Error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        let line = before.filter(|byte| *byte == b'\n').count() + 1;
        io::Error::other(format!("line {line}: {}", error.message()))
    })
}

impl Found {
    /// Takes the folders that one file of a containerd config sets.
    fn take(&mut self, config: &Table) {
        // The CRI plugin's name in config versions 1, 2 and 3.
        for plugin in [
            "cri",
            "io.containerd.grpc.v1.cri",
            "io.containerd.cri.v1.runtime",
        ] {
            let key = |key| config.get("plugins")?.get(plugin)?.get("cni")?.get(key);
            if let Some(conf) = strings(key("conf_dir")).next() {
                self.conf = Some(conf.into());
            }
            let bins = strings(key("bin_dirs")).chain(strings(key("bin_dir")));
            let bins: Vec<PathBuf> = bins.map(PathBuf::from).collect();
            if !bins.is_empty() {
                self.bins = bins;
            }
        }
    }
}

/// The strings that are not empty in a value that is one, or a list of them.
fn strings(value: Option<&Value>) -> impl Iterator<Item = &str> {
    let items = match value {
        Some(Value::Array(items)) => items.as_slice(),
        Some(one) => std::slice::from_ref(one),
        None => &[],
    };
    items
        .iter()
        .filter_map(Value::as_str)
        .filter(|text| !text.is_empty())
}
