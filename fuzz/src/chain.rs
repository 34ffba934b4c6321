//! A CNI config folder, from install to uninstall. NUL bytes part the input into its files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::time::Duration;

use berth_conflist::chain::{self, Edit, Folder, Settings, Writer};
use berth_conflist::entry::Entry;
use serde_json::json;

use crate::{Parser, scratch};

pub const PARSERS: &[Parser] = &[derived, in_place];

fn derived(input: &[u8]) -> Option<()> {
    install_and_uninstall(input, false)
}

fn in_place(input: &[u8]) -> Option<()> {
    install_and_uninstall(input, true)
}

fn install_and_uninstall(input: &[u8], wrapper_expected: bool) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    let scratch = scratch();
    let path = scratch.path();
    for (stem, text) in ["10-flannel", "00-multus", "01-berth"]
        .iter()
        .zip(text.split('\0'))
    {
        let is_list = text.contains("\"plugins\"") && !text.contains("\"delegates\"");
        let extension = if is_list { "conflist" } else { "conf" };
        if !text.is_empty() {
            fs::write(path.join(stem).with_extension(extension), text).unwrap();
        }
    }
    let before = files(path);
    let found = Folder::read(path).unwrap();
    let plugins = found.overview().into_iter().map(|config| config.plugins);
    let as_parsed = json!(plugins.collect::<Vec<_>>()).to_string();
    // A file of this name is taken for berth's own, however damaged.
    let is_untouched = !path.join(chain::DERIVED).exists()
        && ["berth", "derivedFrom", "editedInPlace"]
            .iter()
            .all(|sign| !as_parsed.contains(sign) && !text.contains(sign));
    let settings = Settings {
        host_folder: "/etc/cni/net.d".into(),
        host_ports: wrapper_expected,
        routes: vec![json!({"dst": "10.71.0.0/16"})],
        wait_for: None,
        wrapper_expected,
    };

    let mut folder = found;
    for pass in 0.. {
        let plan = chain::plan(&folder, &settings);
        if plan.edits.is_empty() {
            break;
        }
        assert!(pass < 3, "the folder does not settle: {plan:#?}");
        folder = apply(path, &plan.edits);
    }
    let entry = folder.active().and_then(|active| active.berth().cloned());
    if let Some(entry) = entry.as_ref().filter(|_| is_untouched) {
        Entry::parse(entry).expect("the plugin takes the entry that the agent wrote");
    }

    apply(path, &chain::plan_removal(&folder).edits);
    if is_untouched {
        assert_eq!(files(path), before);
    }
    entry.map(drop)
}

/// Whatever it was made from, a file that berth writes loads.
fn apply(path: &Path, edits: &[Edit]) -> Folder {
    let writer = Writer::lock(path, Duration::ZERO).unwrap();
    writer.apply(edits).unwrap();
    let folder = Folder::read(path).unwrap();
    for config in folder.overview() {
        let is_written = edits.iter().any(|edit| edit.file == config.file);
        assert!(
            !is_written || config.defect.is_none(),
            "{:?}: {edits:#?}",
            config.defect
        );
    }
    folder
}

fn files(folder: &Path) -> BTreeMap<OsString, String> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries
        .map(|entry| (entry.file_name(), fs::read_to_string(entry.path()).unwrap()))
        .collect()
}
