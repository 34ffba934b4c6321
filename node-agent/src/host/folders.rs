//! Where the container runtime keeps CNI configs, plugins and results.

use std::{fs, io};

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::containerd::{self, Found, Unreadable};
use crate::config::Flags;

const STANDARD_CONF: &str = "/etc/cni/net.d";
const STANDARD_BIN: &str = "/opt/cni/bin";
/// Where DaemonSets mount the host's folders by custom.
pub(super) const CUSTOMARY_ROOT: &str = "/host";

/// One way to lay a node out.
struct Layout {
    /// Its containerd's config, which has the last word.
    containerd: &'static str,
    /// A folder that only this layout has.
    sign: &'static str,
    conf: &'static str,
    /// Newest first.
    bins: &'static [&'static str],
}

/// A distribution brings its own containerd, so it comes before the host's.
const LAYOUTS: [Layout; 4] = [
    // k3s. Its config names no folders when the built-in flannel is off.
    Layout {
        containerd: "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
        sign: "/var/lib/rancher/k3s/agent/etc/cni/net.d",
        conf: "/var/lib/rancher/k3s/agent/etc/cni/net.d",
        bins: &[
            "/var/lib/rancher/k3s/data/cni",
            "/var/lib/rancher/k3s/data/current/bin",
        ],
    },
    // RKE2.
    Layout {
        containerd: "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
        sign: "/var/lib/rancher/rke2/agent",
        conf: STANDARD_CONF,
        bins: &[STANDARD_BIN],
    },
    // MicroK8s.
    Layout {
        containerd: "/var/snap/microk8s/current/args/containerd.toml",
        sign: "/var/snap/microk8s/current/args",
        conf: "/var/snap/microk8s/current/args/cni-network",
        bins: &["/var/snap/microk8s/current/opt/cni/bin"],
    },
    // Any other host. GKE has this sign.
    Layout {
        containerd: "/etc/containerd/config.toml",
        sign: "/home/kubernetes/bin",
        conf: STANDARD_CONF,
        bins: &["/home/kubernetes/bin"],
    },
];

/// The CNI folders, by the paths at which the agent sees them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Folders {
    pub conf: PathBuf,
    /// The first that the runtime searches, and so where berth's binary goes.
    pub bin: PathBuf,
    pub cache: PathBuf,
    /// `conf` by its path on the host, where the plugin runs.
    pub host_conf: PathBuf,
    later_bins: Vec<PathBuf>,
}

impl Folders {
    /// The flags' folders; those that they leave open are looked for on the host.
    pub fn discover(flags: &Flags) -> anyhow::Result<Self> {
        match Self::discover_or_guess(flags)? {
            (folders, None) => Ok(folders),
            (_, Some(unreadable)) => Err(unreadable.into()),
        }
    }

    /// Where containerd's config cannot be read, the standard folders and the reason.
    pub fn discover_or_guess(flags: &Flags) -> io::Result<(Self, Option<Unreadable>)> {
        let absolute = |flag: &Option<PathBuf>| flag.as_ref().map(std::path::absolute).transpose();
        let (conf, bin) = (
            absolute(&flags.cni_conf_dir)?,
            absolute(&flags.cni_bin_dir)?,
        );
        let customary = conf
            .as_ref()
            .is_some_and(|conf| conf.starts_with(CUSTOMARY_ROOT));
        let root = absolute(&flags.host_root)?
            .unwrap_or_else(|| if customary { CUSTOMARY_ROOT } else { "/" }.into());
        let found = match (&conf, &bin) {
            (Some(_), Some(_)) => Ok(Found::default()),
            _ => find(&root),
        };
        let (found, unreadable) = match found {
            Ok(found) => (found, None),
            Err(unreadable) => (Found::default(), Some(unreadable)),
        };

        let found_conf = found.conf.as_deref().unwrap_or(Path::new(STANDARD_CONF));
        let conf = conf.unwrap_or_else(|| under(&root, found_conf));
        let found_bins = found.bins.iter().map(|bin| under(&root, bin));
        let mut bins = bin.into_iter().chain(found_bins);
        let folders = Self {
            bin: bins.next().unwrap_or_else(|| under(&root, STANDARD_BIN)),
            later_bins: bins.collect(),
            cache: flags.cni_cache_dir.clone(),
            host_conf: on_host(&root, &conf),
            conf,
        };
        Ok((folders, unreadable))
    }

    /// The executable that the runtime would start for an entry of this type.
    pub fn plugin(&self, name: &str) -> Option<PathBuf> {
        let bins = [&self.bin].into_iter().chain(&self.later_bins);
        bins.map(|bin| bin.join(name))
            .find(|path| is_executable(path))
    }
}

pub fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| {
        file.is_file() && file.len() > 0 && file.permissions().mode() & 0o111 != 0
    })
}

/// The path that the host has for what the agent sees at `path`.
pub(super) fn on_host(root: &Path, path: &Path) -> PathBuf {
    Path::new("/").join(path.strip_prefix(root).unwrap_or(path))
}

pub(super) fn under(root: &Path, host_path: impl AsRef<Path>) -> PathBuf {
    let host_path = host_path.as_ref();
    root.join(host_path.strip_prefix("/").unwrap_or(host_path))
}

fn find(root: &Path) -> Result<Found, Unreadable> {
    for layout in &LAYOUTS {
        if let Some(found) = containerd::ask(root, Path::new(layout.containerd))? {
            return Ok(found);
        }
        if under(root, layout.sign).is_dir() {
            let mut bins = layout.bins.iter();
            let present = bins.find(|bin| under(root, bin).is_dir());
            return Ok(Found {
                conf: Some(layout.conf.into()),
                bins: present
                    .or(layout.bins.first())
                    .iter()
                    .map(PathBuf::from)
                    .collect(),
            });
        }
    }
    Ok(Found::default())
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use tempfile::TempDir;

    use super::*;

    const HOSTS: &str = "/etc/containerd/config.toml";
    const K3S: &str = "/var/lib/rancher/k3s";

    #[derive(Parser)]
    struct Cli {
        #[command(flatten)]
        flags: Flags,
    }

    fn discover(words: &[&str]) -> anyhow::Result<Folders> {
        Folders::discover(&Cli::parse_from([&["berth-agent"], words].concat()).flags)
    }

    /// The config folder and the plugin folders of a host with these files, as host paths.
    fn found_with(files: &[(&str, &str)]) -> anyhow::Result<String> {
        let root = TempDir::new().unwrap();
        for (path, text) in files {
            let path = under(root.path(), path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let root = root.path().to_str().unwrap();
        let folders = discover(&["--host-root", root])?;
        assert_eq!(folders.conf, under(Path::new(root), &folders.host_conf));
        let all = [folders.conf, folders.bin]
            .into_iter()
            .chain(folders.later_bins);
        let all: Vec<_> = all
            .map(|path| path.to_str().unwrap().replace(root, ""))
            .collect();
        Ok(all.join(" "))
    }

    #[test]
    fn each_distribution_is_known_by_its_folders() {
        let flannel = format!("{K3S}/agent/etc/cni/net.d/10-flannel.conflist");
        let old_k3s = format!("{K3S}/data/current/bin/flannel");
        let own_cni = format!("{K3S}/agent/etc/containerd/config.toml");
        let microk8s = "/var/snap/microk8s/current";
        let standard = "/etc/cni/net.d /opt/cni/bin".to_owned();
        for (files, wanted) in [
            (vec![], standard.clone()),
            (
                vec![&*flannel, HOSTS],
                format!("{K3S}/agent/etc/cni/net.d {K3S}/data/cni"),
            ),
            (
                vec![&flannel, &old_k3s],
                format!("{K3S}/agent/etc/cni/net.d {K3S}/data/current/bin"),
            ),
            (vec![&flannel, &own_cni], standard.clone()),
            (
                vec!["/var/lib/rancher/rke2/agent/kubelet.kubeconfig"],
                standard,
            ),
            (
                vec!["/var/snap/microk8s/current/args/kubelet"],
                format!("{microk8s}/args/cni-network {microk8s}/opt/cni/bin"),
            ),
            (
                vec!["/home/kubernetes/bin/ptp"],
                "/etc/cni/net.d /home/kubernetes/bin".into(),
            ),
        ] {
            let files: Vec<_> = files.into_iter().map(|file| (file, "")).collect();
            assert_eq!(found_with(&files).unwrap(), wanted, "{files:?}");
        }
    }

    #[test]
    fn containerds_config_has_the_last_word() {
        for (config, wanted) in [
            (
                "version = 2\r\n[plugins.\"io.containerd.grpc.v1.cri\".cni]\r\nbin_dir = \"/usr/lib/cni\"\r\n",
                "/etc/cni/net.d /usr/lib/cni",
            ),
            (
                "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.cni]\nbin_dir = ''\nbin_dirs = ['/a', '/b']\nconf_dir = '/c'",
                "/c /a /b",
            ),
            (
                "imports = ['conf.d/*.toml', '../containerd/config.toml']\n[plugins.cri.cni]\nconf_dir = '/c'\nbin_dir = '/a'",
                "/c /imported",
            ),
        ] {
            let import = (
                "/etc/containerd/conf.d/cni.toml",
                "plugins.cri.cni.bin_dir = '/imported'",
            );
            assert_eq!(found_with(&[(HOSTS, config), import]).unwrap(), wanted);
        }
    }

    #[test]
    fn a_broken_containerd_config_is_no_reason_to_guess() {
        let error = found_with(&[(HOSTS, "[plugins")]).unwrap_err().to_string();
        assert!(
            error.contains(HOSTS) && error.contains("--cni-conf-dir"),
            "{error}"
        );
    }

    #[test]
    fn the_customary_mount_point_is_no_part_of_a_host_path() {
        let flags = [
            "--cni-conf-dir",
            "/host/etc/cni/net.d",
            "--cni-bin-dir",
            "/host/opt/cni/bin",
        ];
        assert_eq!(
            discover(&flags).unwrap().host_conf,
            Path::new(STANDARD_CONF)
        );
    }
}
