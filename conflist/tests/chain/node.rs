//! A config folder, and stand-ins for the programs that work on it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use berth_conflist::chain::{
    self, Active, DERIVED, Edit, Folder, Plan, SOURCE_GRACE, Settings, Writer,
};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const FLANNEL: &str = "10-flannel.conflist";
pub const MULTUS: &str = "00-multus.conf";

pub fn samples() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/conflists")
}

pub struct Node {
    folder: TempDir,
    pub settings: Settings,
}

impl Node {
    pub fn empty() -> Self {
        // In memory where possible: every edit is synced to disk.
        let folder = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new());
        let folder = folder.unwrap();
        let settings = Settings {
            host_folder: folder.path().to_owned(),
            ..Settings::default()
        };
        Self { folder, settings }
    }

    pub fn with(sample: &str) -> Self {
        let node = Self::empty();
        for file in fs::read_dir(samples().join(sample)).unwrap() {
            let file = file.unwrap();
            let text = fs::read_to_string(file.path()).unwrap();
            node.write(file.file_name().to_str().unwrap(), &text);
        }
        node
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.text(name)).unwrap()
    }

    pub fn edit(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut config = self.json(name);
        change(&mut config);
        self.write(name, &format!("{config:#}"));
    }

    pub fn files(&self) -> BTreeMap<String, String> {
        let entries = fs::read_dir(self.folder.path()).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let files = names.filter(|name| self.path(name).is_file());
        files.map(|name| (name.clone(), self.text(&name))).collect()
    }

    pub fn names(&self) -> Vec<String> {
        self.files().into_keys().collect()
    }

    pub fn read(&self) -> Folder {
        Folder::read(self.folder.path()).unwrap()
    }

    pub fn active(&self) -> Active {
        self.read().active().expect("a chain that loads")
    }

    /// The types of the plugins that a pod would get, as one string.
    pub fn chain(&self) -> String {
        kinds(&self.active().plugins)
    }

    pub fn plan(&self) -> Plan {
        chain::plan(&self.read(), &self.settings)
    }

    pub fn writer(&self) -> Writer {
        Writer::lock(self.folder.path(), Duration::from_secs(10)).unwrap()
    }

    pub fn apply(&self, edits: &[Edit]) {
        self.writer().apply(edits).unwrap();
    }

    /// Applies plans until one is empty, and returns that one.
    pub fn sync(&self) -> Plan {
        for _ in 0..3 {
            let plan = self.plan();
            if plan.edits.is_empty() {
                return plan;
            }
            self.apply(&plan.edits);
        }
        panic!("the folder does not settle: {:#?}", self.plan());
    }

    pub fn uninstall(&self) {
        self.apply(&chain::plan_removal(&self.read()).edits);
    }

    /// The plugin's part, as a runtime would start it with berth's file as it is now.
    pub fn plugin(&self) -> impl Fn() + Sync + use<> {
        let chain = self.json(DERIVED);
        let mut entries = chain["plugins"].as_array().unwrap().iter();
        let note = entries.find_map(|entry| entry.get("derivedFrom").cloned());
        move || chain::refresh(note.as_ref().unwrap())
    }

    pub fn let_the_grace_pass(&self) {
        let folder = fs::File::open(self.folder.path()).unwrap();
        (folder.set_modified(SystemTime::now() - SOURCE_GRACE)).unwrap();
    }

    pub fn first_but_multus(&self) -> String {
        let mut names = self.names().into_iter();
        names.find(|name| name != MULTUS).unwrap()
    }

    /// What Istio and Linkerd do to one file.
    pub fn add_entry(&self, name: &str, kind: &str) {
        self.remove_entry(name, kind);
        self.edit(name, |config| {
            let plugins = config["plugins"].as_array_mut().unwrap();
            plugins.push(json!({"type": kind, "log_level": "info"}));
            config.sort_all_objects();
        });
    }

    pub fn remove_entry(&self, name: &str, kind: &str) {
        self.edit(name, |config| {
            let plugins = config["plugins"].as_array_mut().unwrap();
            plugins.retain(|entry| entry["type"] != kind);
        });
    }

    pub fn start_multus(&self, thick: bool) {
        let delegate = self.first_but_multus();
        let mut config = json!({"cniVersion": "0.3.1", "name": "multus-cni-network",
            "capabilities": {"portMappings": true}});
        if thick {
            config["type"] = "multus-shim".into();
            config["clusterNetwork"] = format!("/host/etc/cni/net.d/{delegate}").into();
        } else {
            config["type"] = "multus".into();
            config["delegates"] = json!([self.json(&delegate)]);
            config.sort_all_objects();
        }
        self.write(MULTUS, &config.to_string());
    }
}

pub fn kinds(plugins: &[Value]) -> String {
    let kinds = plugins.iter().map(|entry| entry["type"].as_str().unwrap());
    kinds.collect::<Vec<_>>().join(" ")
}
