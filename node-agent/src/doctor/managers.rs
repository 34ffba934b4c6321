//! What the host's network managers have been told to leave alone.

use std::collections::BTreeSet;

use std::path::{Path, PathBuf};

use berth_conflist::file;
use berth_dataplane::primary::footprint::fits;

use crate::host::files_in;
use crate::leftovers::Observed;

const CLOUD_SETUP: [&str; 2] = [
    "/etc/systemd/system/NetworkManager.service.wants/nm-cloud-setup.service",
    "/etc/systemd/system/timers.target.wants/nm-cloud-setup.timer",
];

#[derive(Default)]
pub struct Managers {
    /// The links that a running NetworkManager is free to configure.
    pub claimable: BTreeSet<u32>,
    /// The links from which a running systemd-networkd deletes routes that it did not make.
    pub swept: BTreeSet<u32>,
    /// It deletes such policy rules too.
    pub sweeps_rules: bool,
    /// The link that enables nm-cloud-setup.
    pub cloud_setup: Option<&'static str>,
}

impl Managers {
    pub fn read(node: &Observed) -> Self {
        let has_line =
            |path: String, wanted| file::read_lossy(path).lines().any(|line| line == wanted);
        let mut managers = Self::default();
        if node.runs("NetworkManager") {
            let config = Config::read(
                "NetworkManager/NetworkManager.conf",
                "NetworkManager/conf.d",
            );
            let unmanaged = config.list("unmanaged-devices");
            let links = node.links.values().filter(|link| {
                let named = |spec: &&str| {
                    let pattern = spec.trim_start_matches("interface-name:");
                    fits(pattern.trim_start_matches(['~', '=']), &link.name)
                };
                !unmanaged.iter().any(named)
                    && !has_line(
                        format!("/run/NetworkManager/devices/{}", link.index),
                        "managed=false",
                    )
            });
            managers.claimable = links.map(|link| link.index).collect();
            managers.cloud_setup = CLOUD_SETUP
                .into_iter()
                .find(|path| Path::new(path).is_symlink());
        }
        if node.runs("systemd-networkd") {
            let config = Config::read("systemd/networkd.conf", "systemd/networkd.conf.d");
            let is_on = |key| {
                !config.list(key).last().is_some_and(|value| {
                    ["no", "false", "off", "0"].contains(&&*value.to_ascii_lowercase())
                })
            };
            let is_configured = |index: &u32| {
                has_line(
                    format!("/run/systemd/netif/links/{index}"),
                    "ADMIN_STATE=configured",
                )
            };
            if is_on("ManageForeignRoutes") {
                managers.swept = node.links.keys().copied().filter(is_configured).collect();
            }
            managers.sweeps_rules = is_on("ManageForeignRoutingPolicyRules");
        }
        managers
    }
}

/// The lines of a program's main file and its drop-ins, weakest first.
struct Config(Vec<String>);

impl Config {
    fn read(main: &str, drop_ins: &str) -> Self {
        let drop_ins = ["/usr/lib", "/run", "/etc"]
            .into_iter()
            .flat_map(|top| files_in(format!("{top}/{drop_ins}"), "conf"));
        let files = [PathBuf::from(format!("/etc/{main}"))]
            .into_iter()
            .chain(drop_ins);
        Self(files.map(file::read_lossy).collect())
    }

    /// A key's items, once each `=`, `+=` and `-=` has had its turn.
    fn list(&self, wanted: &str) -> Vec<&str> {
        let lines = self.0.iter().flat_map(|text| text.lines());
        let mut list = Vec::new();
        for (key, value) in lines.filter_map(|line| line.split_once('=')) {
            let items: Vec<_> = value.split([';', ',']).map(str::trim).collect();
            match key.trim().strip_prefix(wanted) {
                Some("") => list = items,
                Some("+") => list.extend(items),
                Some("-") => list.retain(|item| !items.contains(item)),
                _ => {}
            }
        }
        list
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_file_replaces_a_list_unless_it_adds_or_takes() {
        let files = [
            "key=a\r\n",
            "key = b;c\n#key=d",
            "key+=e, f\nkey-=c\nkeys=g",
        ];
        assert_eq!(
            Config(files.map(String::from).into()).list("key"),
            ["b", "e", "f"]
        );
    }
}
