//! Taking berth out of the folder. No I/O.

use super::config::{Config, kind, stem};
use super::derive::foreign_entries;
use super::draft::{Draft, Edit};
use super::folder::{File, Folder};
use super::mark::{DerivedFrom, InPlace};
use super::{DERIVED, TEMPORARY, in_place, splice, wrappers};

/// The edits that leave the folder as it would be had berth never been there.
#[derive(Debug)]
pub struct Removal {
    pub edits: Vec<Edit>,
    /// The entry types of the programs that had adopted berth's file, and now get the primary's.
    pub adopters: Vec<String>,
}

pub fn plan_removal(folder: &Folder) -> Removal {
    let mut draft = Draft::new(folder);
    let adopters = retire(&mut draft);
    for file in folder.files.iter().chain(&folder.set_aside) {
        let set_aside_ours = file.name != DERIVED && stem(&file.name) == DERIVED;
        if set_aside_ours || file.name == TEMPORARY {
            draft.remove(&file.name);
        } else if !file.is_ours() {
            restore(&mut draft, &file.name);
        }
    }
    Removal {
        edits: draft.finish(),
        adopters,
    }
}

/// Removes berth's own file. Whoever adopted it is moved to its source first, so that no pod starts
/// without them. Returns their entry types.
pub fn retire(draft: &mut Draft<'_>) -> Vec<String> {
    let folder = draft.folder;
    if folder.file(DERIVED).is_some_and(|file| !file.is_ours()) {
        return Vec::new();
    }
    draft.remove(DERIVED);

    let note = (folder.ours()).and_then(|ours| DerivedFrom::of(ours.network()));
    let mut primaries = folder.others().filter_map(File::loaded);
    let mut source = match (
        &note,
        primaries.find(|config| !wrappers::is_multus(config.network())),
    ) {
        (Some(note), _) => note.source().to_owned(),
        (None, Some(first)) => first.name.clone(),
        (None, None) => return Vec::new(),
    };

    let mut adopters = Vec::new();
    let foreign = folder.ours().map(|ours| foreign_entries(ours.network()));
    for entry in foreign.unwrap_or_default() {
        let lacks_it = |config: &Config| !config.network().has(kind(entry));
        if let Some(config) = draft.config(&source).filter(lacks_it)
            && let Some(text) = in_place::append(&config.text, "", entry)
        {
            source = draft.write_list(&config, text);
            adopters.push(kind(entry).to_owned());
        }
    }
    for config in folder.configs() {
        if let Some((pointer, reference)) = wrappers::reference(&config.json)
            && let Some(parent) = reference.strip_suffix(DERIVED)
            && let Some(text) =
                splice::replace(&config.text, &pointer, &[parent, &source].concat().into())
        {
            draft.write(&config.name, text, &config.name);
            adopters.push("multus".to_owned());
        }
    }
    adopters
}

/// Takes the entries that berth wrote out of another program's file.
pub fn restore(draft: &mut Draft<'_>, file: &str) -> Option<()> {
    let config = draft.config(file)?;
    let mut text = config.text.clone();
    let mut name = config.name.clone();
    for (at, network) in wrappers::networks(&config.json) {
        text = in_place::leave(&text, &at)?;
        let extension = InPlace::of(network).and_then(|note| note.listed_from);
        let Some(extension) = extension.filter(|found| ["conf", "json"].contains(&found.as_str()))
        else {
            continue;
        };
        let renames = at.is_empty();
        if let Some(single) = in_place::unlisted(&text, &at)
            && (!renames || file.ends_with(".conflist"))
        {
            text = single;
            if renames {
                name = format!("{}.{extension}", stem(file));
            }
        }
    }
    if name != file {
        draft.remove(file);
    }
    // The primary may have written its single-plugin file again; that one is the newer.
    if text != config.text && (name == file || draft.folder.file(&name).is_none()) {
        draft.write(&name, text, file);
    }
    Some(())
}
