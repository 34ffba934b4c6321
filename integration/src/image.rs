//! The lab's images, made from local files as one OCI archive.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use anyhow::{Context, Result};
use berth_tests::Running;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::machine::SHARED;
use crate::workload::IMAGE;

/// What holds a pod's namespaces.
pub const PAUSE: &str = "lab.invalid/pause:1";
const MEDIA: &str = "application/vnd.oci.image";

/// The archive of [`IMAGE`] and [`PAUSE`], at a path that machines see too.
pub static ARCHIVE: LazyLock<PathBuf> = LazyLock::new(|| build().expect("making the lab's images"));

fn build() -> Result<PathBuf> {
    let folder = tempfile::tempdir()?;
    let layout = Layout(folder.path());
    let layer = layout.add("layer.v1.tar", &layer()?)?;
    let architecture = match env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let mut manifests = Vec::new();
    for (name, command) in [
        (IMAGE, json!(["lab-pod"])),
        (PAUSE, json!(["sleep", "1000d"])),
    ] {
        let config = json!({
            "architecture": architecture, "os": "linux",
            "config": {"Env": ["PATH=/bin"], "Cmd": command},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        });
        let manifest = json!({
            "schemaVersion": 2, "mediaType": format!("{MEDIA}.manifest.v1+json"),
            "config": layout.add("config.v1+json", config.to_string().as_bytes())?,
            "layers": [layer],
        });
        let mut entry = layout.add("manifest.v1+json", manifest.to_string().as_bytes())?;
        entry["annotations"] = json!({"io.containerd.image.name": name});
        manifests.push(entry);
    }
    let index = json!({"schemaVersion": 2, "manifests": manifests});
    fs::write(layout.0.join("index.json"), index.to_string())?;
    fs::write(
        layout.0.join("oci-layout"),
        r#"{"imageLayoutVersion":"1.0.0"}"#,
    )?;
    let archive = Path::new(SHARED).join("images.tar");
    fs::write(&archive, tar(layout.0)?)?;
    Ok(archive)
}

fn layer() -> Result<Vec<u8>> {
    let root = tempfile::tempdir()?;
    let bin = root.path().join("bin");
    fs::create_dir_all(&bin)?;
    fs::copy("/usr/bin/busybox", bin.join("busybox")).context("copying busybox")?;
    let applets = Running::start(Command::new("busybox").arg("--list"), "")
        .wait()
        .text();
    for applet in applets.lines().filter(|applet| *applet != "busybox") {
        symlink("busybox", bin.join(applet))?;
    }
    // cargo leaves it beside the programs, and one folder above the tests.
    let own = env::current_exe()?;
    let mut places = own
        .ancestors()
        .skip(1)
        .take(2)
        .map(|folder| folder.join("lab-pod"));
    let program = places.find(|path| path.exists());
    fs::copy(
        program.context("no lab-pod: run `cargo build --workspace`")?,
        bin.join("lab-pod"),
    )?;
    tar(root.path())
}

fn tar(folder: &Path) -> Result<Vec<u8>> {
    let made = Command::new("tar")
        .arg("--create")
        .arg("--directory")
        .arg(folder)
        .arg(".")
        .output()?;
    anyhow::ensure!(
        made.status.success(),
        "tar: {}",
        String::from_utf8_lossy(&made.stderr)
    );
    Ok(made.stdout)
}

struct Layout<'a>(&'a Path);

impl Layout<'_> {
    /// Stores a blob and returns its descriptor.
    fn add(&self, kind: &str, blob: &[u8]) -> Result<Value> {
        let (folder, digest) = (
            self.0.join("blobs/sha256"),
            format!("{:x}", Sha256::digest(blob)),
        );
        fs::create_dir_all(&folder)?;
        fs::write(folder.join(&digest), blob)?;
        Ok(json!({
            "mediaType": format!("{MEDIA}.{kind}"),
            "digest": format!("sha256:{digest}"),
            "size": blob.len(),
        }))
    }
}
