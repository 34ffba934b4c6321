//! Finding the ranges in the node's files and processes.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use berth_conflist::entry::PrimaryName;
use berth_conflist::file;
use berth_dataplane::primary::Lease;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{CidrFlags, Cidrs, Ranges};
use crate::config::yaml;
use crate::host::files_in;
use crate::host::processes::{self, Process};

const MANIFESTS: [&str; 2] = [
    "/etc/kubernetes/manifests",
    "/var/lib/rancher/rke2/agent/pod-manifests",
];
const COMPONENTS: [&str; 3] = ["kube-controller-manager", "kube-apiserver", "kube-proxy"];
const RANCHER_PODS: &str = "10.42.0.0/16";
const RANCHER_SERVICES: &str = "10.43.0.0/16";

impl Cidrs {
    /// What the flags give, or else what this node's files and processes say.
    pub fn discover(
        flags: &CidrFlags,
        primaries: &[PrimaryName],
        subnet_file: &Path,
        processes: &[Process],
    ) -> Self {
        let processes: Vec<_> = processes
            .iter()
            .filter(|process| process.is_root())
            .collect();
        let mut cidrs = Self {
            pods: Ranges::given(&flags.pod_cidr, "--pod-cidr"),
            services: Ranges::given(&flags.service_cidr, "--service-cidr"),
        };
        for &primary in primaries {
            cidrs.ask_primary(primary, subnet_file, &processes);
        }
        for process in processes
            .iter()
            .filter(|process| COMPONENTS.contains(&process.name.as_str()))
        {
            cidrs.add_component(
                |name| process.flag(name),
                &format!("{}'s arguments", process.name),
            );
            if let Some(config) = process
                .flag("config")
                .filter(|_| process.name == "kube-proxy")
            {
                let config: ProxyConfig =
                    settings(&process.file(&format!("root/{config}"))).unwrap_or_default();
                cidrs
                    .pods
                    .add(config.cluster_cidr.as_deref(), "kube-proxy's config");
            }
        }
        for (folder, component) in MANIFESTS
            .iter()
            .flat_map(|folder| COMPONENTS.map(|name| (folder, name)))
        {
            let path = format!("{folder}/{component}.yaml");
            let manifest: Manifest = settings(Path::new(&path)).unwrap_or_default();
            cidrs.add_component(|name| processes::flag(manifest.words(), name), &path);
        }
        for distribution in ["k3s", "rke2"] {
            cidrs.ask_rancher(distribution, &processes);
        }
        cidrs
    }

    /// Adds what a Kubernetes component's flags say.
    fn add_component<'a>(&mut self, flag: impl Fn(&str) -> Option<&'a str>, source: &str) {
        self.pods.add(flag("cluster-cidr"), source);
        self.services.add(flag("service-cluster-ip-range"), source);
    }

    /// Adds what the flags of a k3s or RKE2 server say, and that distribution's defaults where nothing does.
    pub fn add_rancher_server<'a>(&mut self, flag: impl Fn(&str) -> Option<&'a str>, source: &str) {
        let kinds = [
            (&mut self.pods, "cluster-cidr", RANCHER_PODS),
            (&mut self.services, "service-cidr", RANCHER_SERVICES),
        ];
        for (ranges, name, default) in kinds {
            ranges.add(flag(name), source);
            if ranges.found.is_empty() {
                ranges.add(
                    Some(default),
                    &format!("the default, as there is no {name} in {source}"),
                );
            }
        }
    }

    /// Only the primary in use is believed: an earlier one's settings may have outlived it.
    fn ask_primary(&mut self, primary: PrimaryName, subnet_file: &Path, processes: &[&Process]) {
        let (daemon, variables): (&str, &[&str]) = match primary {
            PrimaryName::Flannel | PrimaryName::Canal => {
                for network in Lease::read(Some(subnet_file)).networks {
                    self.pods
                        .add(Some(&network.to_string()), &subnet_file.to_string_lossy());
                }
                return;
            }
            PrimaryName::Calico => (
                "calico-node",
                &["CALICO_IPV4POOL_CIDR", "CALICO_IPV6POOL_CIDR"],
            ),
            PrimaryName::Kindnet => ("kindnetd", &["POD_SUBNET"]),
            PrimaryName::Weave => ("weaver", &[]),
            PrimaryName::Cilium => return,
        };
        for process in processes.iter().filter(|process| process.name == daemon) {
            self.pods.add(
                process.flag("ipalloc-range"),
                &format!("{daemon}'s arguments"),
            );
            for name in variables {
                self.pods.add(
                    process.variable(name).as_deref(),
                    &format!("{daemon}'s {name}"),
                );
            }
        }
    }

    fn ask_rancher(&mut self, distribution: &str, processes: &[&Process]) {
        let is_server = |process: &&Process| {
            process.name.starts_with(distribution) && process.has_argument(|word| word == "server")
        };
        let server = processes.iter().copied().find(is_server);
        // An agent is told its ranges by its server, and keeps them nowhere.
        if server.is_none()
            && !Path::new(&format!("/var/lib/rancher/{distribution}/server")).is_dir()
        {
            return;
        }
        let main = format!("/etc/rancher/{distribution}/config.yaml");
        // k3s wipes its arguments as it starts; the unit that its installer wrote still has them.
        let unit = format!("/etc/systemd/system/{distribution}.service");
        let unit = file::read_lossy(unit);
        let words = || {
            let live = unit
                .lines()
                .filter(|line| !line.trim_start().starts_with(['#', ';']));
            live.flat_map(words)
        };
        let argument = |name: &str| {
            let given = server.and_then(|server| server.flag(name));
            given.or_else(|| processes::flag(words(), name))
        };
        let files = [PathBuf::from(&main)]
            .into_iter()
            .chain(files_in(format!("{main}.d"), "yaml"));
        let Some(configs) = files
            .map(|path| settings(&path))
            .collect::<Option<Vec<_>>>()
        else {
            // The file that cannot be read may set a range, so the default is no safe guess.
            let source = format!("the {distribution} server's arguments");
            self.pods.add(argument("cluster-cidr"), &source);
            return self.services.add(argument("service-cidr"), &source);
        };
        let configured =
            ["cluster-cidr", "service-cidr"].map(|name| (name, rancher_setting(&configs, name)));
        let configured = BTreeMap::from(configured);
        let flag = |name: &str| argument(name).or_else(|| configured.get(name)?.as_deref());
        self.add_rancher_server(
            flag,
            &format!("the {distribution} server's arguments or {main}"),
        );
    }
}

/// The fields of `T` in a YAML file, which may be absent. `None` if it cannot be understood.
fn settings<T: Default + DeserializeOwned>(path: &Path) -> Option<T> {
    match file::read(path, file::MAX_CONFIG_MIB) {
        Ok(bytes) => yaml::foreign(&String::from_utf8_lossy(&bytes)).map(Option::unwrap_or_default),
        Err(error) => (error.kind() == ErrorKind::NotFound).then(T::default),
    }
}

/// The words of a command as a unit or a shell line has it. No range holds a space or a quote.
fn words(line: &str) -> impl Iterator<Item = &str> {
    let words = line.split([' ', '\t', '\r', '\n', '\\', '\'', '"']);
    words.filter(|word| !word.is_empty())
}

/// A static pod.
#[derive(Default, Deserialize)]
struct Manifest {
    spec: Spec,
}

#[derive(Default, Deserialize)]
struct Spec {
    containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    command: Option<Vec<String>>,
    args: Option<Vec<String>>,
}

impl Manifest {
    fn words(&self) -> impl Iterator<Item = &str> {
        let lists = (self.spec.containers.iter()).flat_map(|each| [&each.command, &each.args]);
        lists.flatten().flatten().flat_map(|line| words(line))
    }
}

#[derive(Default, Deserialize)]
struct ProxyConfig {
    #[serde(rename = "clusterCIDR")]
    cluster_cidr: Option<String>,
}

/// A setting of k3s or RKE2, comma-separated. A later file replaces it, or with `name+` adds to it.
fn rancher_setting(configs: &[Value], name: &str) -> Option<String> {
    let mut items = Vec::new();
    for (key, value) in configs.iter().filter_map(Value::as_object).flatten() {
        match key.strip_prefix(name) {
            Some("") => items.clear(),
            Some("+") => {}
            _ => continue,
        }
        let values = value
            .as_array()
            .map_or(std::slice::from_ref(value), Vec::as_slice);
        items.extend(values.iter().filter_map(Value::as_str));
    }
    (!items.is_empty()).then(|| items.join(","))
}
