//! The folder as a plan would leave it, and the edits that lead there.

use super::config::{Config, stem};
use super::folder::Folder;

/// One file's change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edit {
    pub file: String,
    /// `None` if the file is absent or unreadable.
    pub before: Option<String>,
    /// `None` removes the file.
    pub after: Option<String>,
    /// The file that it is made from, whose owner and mode it takes: a config can hold credentials.
    pub like: String,
}

pub struct Draft<'a> {
    pub folder: &'a Folder,
    edits: Vec<Edit>,
}

impl<'a> Draft<'a> {
    pub fn new(folder: &'a Folder) -> Self {
        Self {
            folder,
            edits: Vec::new(),
        }
    }

    pub fn touches(&self, file: &str) -> bool {
        self.edits.iter().any(|edit| edit.file == file)
    }

    /// A file as drafted so far, if it is there and loadable.
    pub fn config(&self, file: &str) -> Option<Config> {
        match self.edits.iter().find(|edit| edit.file == file) {
            Some(edit) => {
                let text = edit.after.clone()?;
                Some(Config {
                    name: edit.file.clone(),
                    json: serde_json::from_str(&text).ok()?,
                    text,
                })
            }
            None => self.folder.file(file)?.loaded().cloned(),
        }
    }

    pub fn write(&mut self, file: &str, text: String, like: &str) {
        self.set(file, Some(text), like);
    }

    pub fn remove(&mut self, file: &str) {
        self.set(file, None, file);
    }

    /// Writes `text`, a list, in place of `config`, and returns the name that it gets. Runtimes
    /// load a list only from a `.conflist`.
    pub fn write_list(&mut self, config: &Config, text: String) -> String {
        let name = list_name(config);
        self.write(&name, text, &config.name);
        if name != config.name {
            self.remove(&config.name);
        }
        name
    }

    fn set(&mut self, file: &str, after: Option<String>, like: &str) {
        match self.edits.iter_mut().find(|edit| edit.file == file) {
            Some(edit) => edit.after = after,
            None => self.edits.push(Edit {
                file: file.to_owned(),
                before: self.folder.file(file).and_then(|file| file.text.clone()),
                after,
                like: like.to_owned(),
            }),
        }
    }

    /// The real changes. Removals come last, so that the runtime always finds a chain.
    pub fn finish(mut self) -> Vec<Edit> {
        self.edits.retain(|edit| match edit.after {
            Some(_) => edit.after != edit.before,
            None => self.folder.file(&edit.file).is_some(),
        });
        self.edits.sort_by_key(|edit| edit.after.is_none());
        self.edits
    }
}

pub fn list_name(config: &Config) -> String {
    format!("{}.conflist", stem(&config.name))
}
