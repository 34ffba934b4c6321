//! A node's files, written the ways that its programs write them.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use serde_json::Value;

use crate::isolate::{FIXTURES, REFERENCE};

pub const CONF_DIR: &str = "/etc/cni/net.d";
pub const BIN_DIR: &str = "/opt/cni/bin";
pub const CACHE_DIR: &str = "/var/lib/cni/results";
pub const STATE_DIR: &str = "/run/berth";
/// Holds a file for each attachment.
pub const RECORDS: &str = "/run/berth/attachments";

/// Ways to ruin a file of berth's, each with words of the complaint that it draws.
pub const DAMAGES: [(Damage, &str); 5] = [
    (|path| replace(path, &read(path)[..20]), "EOF"),
    (|path| replace(path, b"\xff\x00{"), "expected value"),
    (
        |path| replace(path, r#"{"version": 2, "shape": "new"}"#),
        "format 2 is unknown",
    ),
    (
        |path| in_place_of(path, |path| write(path.join("inner"), "")),
        "not a regular file",
    ),
    (
        |path| {
            in_place_of(path, |path| {
                mkfifo(path, Mode::S_IRWXU).expect("making a pipe")
            })
        },
        "not a regular file",
    ),
];

pub type Damage = fn(&Path);

fn in_place_of(path: &Path, make: Damage) {
    fs::remove_file(path).expect("removing a file");
    make(path);
}

/// Writes in place, making the folder if need be.
#[track_caller]
pub fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    let path = path.as_ref();
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    if let Err(error) = made.and_then(|()| fs::write(path, contents)) {
        panic!("writing {}: {error}", path.display());
    }
}

/// Writes beside `path`, then renames.
#[track_caller]
pub fn replace(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    let temporary = path.as_ref().with_added_extension("tmp");
    write(&temporary, contents);
    fs::rename(temporary, path).expect("renaming a file");
}

/// A file's text; empty if there is no such file.
#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    match fs::read_to_string(&path) {
        Ok(text) => text,
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        Err(error) => panic!("reading {}: {error}", path.as_ref().display()),
    }
}

/// The names in a folder, sorted; none if there is no such folder.
pub fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .collect();
    names.sort();
    names
}

/// Every file below a folder, sorted.
pub fn tree(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let paths = names(&folder).into_iter();
    let paths = paths.map(|name| folder.as_ref().join(name));
    paths
        .flat_map(|path| {
            if path.is_dir() {
                tree(path)
            } else {
                vec![path]
            }
        })
        .collect()
}

/// A JSON file of `tests/fixtures`, such as `captures/containerd-2.1-add.json`.
#[track_caller]
pub fn fixture(name: &str) -> Value {
    serde_json::from_str(&read(Path::new(FIXTURES).join(name))).expect("a JSON fixture")
}

/// A sample of what a release stored, such as `1/record.json`.
#[track_caller]
pub fn frozen(name: &str) -> String {
    fs::read_to_string(format!("{FIXTURES}/formats/{name}")).expect(name)
}

/// Copies a folder of such samples, as if they had been written in the boot `boot_id`.
pub fn thaw(folder: &str, target: impl AsRef<Path>, boot_id: &str) {
    let folder = format!("{FIXTURES}/formats/{folder}");
    for file in tree(&folder) {
        let mut text = read(&file);
        let stored: Value = serde_json::from_str(&text).unwrap_or_default();
        if let Some(then) = stored["bootId"].as_str() {
            text = text.replace(then, boot_id);
        }
        let name = file.strip_prefix(&folder).expect("a file of the folder");
        write(target.as_ref().join(name), text);
    }
}

/// The entries of a conflist, or a lone configuration as its only entry.
pub fn entries(conf: &Value) -> Vec<Value> {
    let listed = conf["plugins"].as_array().cloned();
    listed.unwrap_or_else(|| vec![conf.clone()])
}

/// Installs a sample of `tests/fixtures/conflists` as its primary would: binaries, then
/// configuration. Returns the primary's own file. A plugin that is not a reference plugin is a
/// copy of `bridge`.
pub fn install_sample(
    sample: &str,
    conf_dir: impl AsRef<Path>,
    bin_dir: impl AsRef<Path>,
) -> PathBuf {
    let folder = Path::new(FIXTURES).join("conflists").join(sample);
    let mut written = None;
    for name in names(&folder) {
        let entries = entries(&fixture(&format!("conflists/{sample}/{name}")));
        let named = entries
            .iter()
            .flat_map(|entry| [&entry["type"], &entry["ipam"]["type"]])
            .filter_map(Value::as_str);
        for plugin in named.chain(["bridge", "host-local", "loopback", "portmap"]) {
            install_plugin(plugin, bin_dir.as_ref());
        }
        let path = conf_dir.as_ref().join(&name);
        write(&path, read(folder.join(&name)));
        written = Some(path);
    }
    written.unwrap_or_else(|| panic!("there is no sample named {sample}"))
}

fn install_plugin(name: &str, bin_dir: &Path) {
    let (real, target) = (Path::new(REFERENCE).join(name), bin_dir.join(name));
    if !target.exists() {
        let stand_in = real.with_file_name("bridge");
        fs::create_dir_all(bin_dir).expect("making the binary folder");
        fs::copy(if real.exists() { real } else { stand_in }, target).expect("copying a plugin");
    }
}
