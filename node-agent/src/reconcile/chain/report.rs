//! The chain's findings, and the diff that observe mode shows.

use std::io::{self, ErrorKind};
use std::path::Path;

use berth_conflist::chain::{DERIVED, Edit, Folder, InPlaceCause, Placement, Problem};
use berth_conflist::entry::PrimaryName;
use berth_conflist::file;
use berth_conflist::json::Invalid;
use berth_dataplane::finding::{Finding, Severity};
use serde_json::{Value, json};
use similar::TextDiff;

use crate::host::folders::Folders;
use crate::reconcile::Pass;

const NAME_IT_YOURSELF: &str = "in the config that the primary writes, change \"type\": \"portmap\" to \"berth\", \
     or add {\"type\": \"berth\"} last";

fn object(folders: &Folders, file: &str) -> String {
    folders.conf.join(file).display().to_string()
}

pub fn problem(folders: &Folders, problem: &Problem) -> Finding {
    let finding = |code, severity, file: &str, evidence: String, remedy: &str| {
        Finding::new(code, severity, object(folders, file), evidence, remedy)
    };
    match problem {
        Problem::NoPrimary => Finding::new(
            "no-primary",
            Severity::Info,
            folders.conf.to_string_lossy(),
            "no primary CNI has written its config here, so berth waits (runtimes load only names \
             that end in .conf, .conflist or .json, in lower case)",
            "install a primary CNI; if the runtime reads another folder, pass --cni-conf-dir",
        ),
        Problem::Broken { file, defect } => finding(
            "config-broken",
            Severity::Warning,
            file,
            format!("the file {defect}; berth makes nothing from it"),
            "mend or remove the file, or restart the program that writes it",
        ),
        Problem::Version { file, version } => finding(
            "chain-version",
            Severity::Error,
            file,
            format!("its cniVersion is {version:?}; berth can join chains of 0.3.0 to 1.1.0"),
            "set cniVersion to one of those in the config that the primary writes",
        ),
        Problem::PortmapKept { file, why } => finding(
            "portmap-kept",
            Severity::Warning,
            file,
            format!(
                "portmap keeps the hostPorts, and berth runs beside it for routes and the gate: {why}"
            ),
            "change that in portmap's entry, and berth takes its place",
        ),
        Problem::NotEditable { file, why } => finding(
            "chain-not-editable",
            Severity::Error,
            file,
            format!("berth cannot join this chain: {why}"),
            NAME_IT_YOURSELF,
        ),
        Problem::MultusWithoutPorts { file } => finding(
            "multus-without-ports",
            Severity::Warning,
            file,
            "Multus lacks the portMappings capability, so berth is given no hostPorts".into(),
            "restart Multus on this node; it takes its capabilities from the chain as it starts",
        ),
    }
}

pub fn placement(folders: &Folders, folder: &Folder, placement: &Placement) -> Option<Finding> {
    let info = |code, file, evidence: &str, remedy| {
        Some(Finding::new(
            code,
            Severity::Info,
            object(folders, file),
            evidence,
            remedy,
        ))
    };
    match placement {
        Placement::InPlace { file, cause } => {
            let cause = match cause {
                InPlaceCause::SortsFirst => "it sorts before berth's own",
                InPlaceCause::Multus => "Multus came first",
                InPlaceCause::Editor => "Istio or Linkerd came first",
            };
            let evidence = format!(
                "berth's place is in this file itself, because {cause}; a pod that starts just \
                 after a rewrite is adopted rather than held"
            );
            info("chain-in-place", file, &evidence, NAME_IT_YOURSELF)
        }
        Placement::ByHand { file } => info(
            "chain-by-hand",
            file,
            "it names berth already, so the agent writes no entry",
            "set routes, primary, waitFor and any subnetFile in that entry",
        ),
        Placement::Lingering(_) if folder.active().is_some() => info(
            "source-gone",
            DERIVED,
            "the primary's file has gone; this copy goes too unless it returns",
            "none, if the primary is restarting",
        ),
        _ => None,
    }
}

/// Names who keeps taking berth out of the chain, as far as the folder tells.
pub fn rival(folders: &Folders, folder: &Folder) -> Finding {
    let active = folder.active();
    let is_cilium = |primary| primary == Some(PrimaryName::Cilium);
    let (evidence, remedy) = if folder.evicted_by_cilium()
        || active.as_ref().is_some_and(|now| is_cilium(now.primary))
    {
        (
            "Cilium removes every other plugin from the chain, so berth has backed off",
            "set Cilium's Helm value cni.exclusive=false (cni-exclusive in cilium-config)".into(),
        )
    } else {
        (
            "another program keeps undoing berth's change to the chain, so berth has backed off",
            format!("make that program leave the CNI folder alone or, {NAME_IT_YOURSELF}"),
        )
    };
    let file = active.as_ref().map_or(DERIVED, |now| &now.file);
    Finding::new(
        "chain-rival",
        Severity::Error,
        object(folders, file),
        evidence,
        remedy,
    )
}

pub fn invalid_entry(file: &Path, invalid: &Invalid) -> Finding {
    Finding::new(
        "entry-invalid",
        Severity::Error,
        file.to_string_lossy(),
        format!("berth's entry fails every ADD: {invalid}"),
        "correct that key in the config that the primary writes",
    )
}

/// What to do about a refused write, to follow the error. `value` is the chart's for the folder.
pub fn hint(error: &io::Error, value: &str) -> String {
    match error.kind() {
        ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied => format!(
            "; make the folder writable for the agent (systemd: ReadWritePaths=; Helm: {value}, \
             and seLinuxOptions.type=spc_t on an SELinux host)"
        ),
        _ => String::new(),
    }
}

pub fn summary(conf: &Path, edit: &Edit) -> String {
    let verb = edit.after.as_ref().map_or("removed", |_| "wrote");
    format!("{verb} {}", conf.join(&edit.file).display())
}

pub fn would(path: &Path, change: String) -> Finding {
    Finding::new(
        "change-pending",
        Severity::Info,
        path.to_string_lossy(),
        change,
        "set mode: manage, or run berth-agent install",
    )
}

pub fn pending(pass: &mut Pass<'_>, folders: &Folders, edits: &[Edit]) {
    for edit in edits {
        let verb = edit.after.as_ref().map_or("remove", |_| "write");
        let change = format!("would {verb} this file; the chain's diff shows how");
        pass.finding(would(&folders.conf.join(&edit.file), change));
    }
}

/// The edits as a unified diff. A new file is compared with the one that it is a copy of. No
/// unchanged line is shown, since a primary's config can hold credentials and status is not secret.
pub fn diff(conf: &Path, edits: &[Edit]) -> Option<String> {
    let one = |edit: &Edit| {
        let path = conf.join(&edit.file);
        let Some(after) = &edit.after else {
            return format!("--- {}\n+++ /dev/null\n", path.display());
        };
        let (base, before) = match edit.before.as_deref().and_then(comparable) {
            Some(before) => (path.clone(), Some(before)),
            None => {
                let source = conf.join(&edit.like);
                let text = file::read_text(&source).ok();
                (source, text.as_deref().and_then(comparable))
            }
        };
        let (before, after) = (
            before.unwrap_or_default(),
            comparable(after).unwrap_or_default(),
        );
        let diff = TextDiff::from_lines(&before, &after);
        let (base, path) = (base.to_string_lossy(), path.to_string_lossy());
        diff.unified_diff()
            .context_radius(0)
            .header(&base, &path)
            .to_string()
    };
    (!edits.is_empty()).then(|| edits.iter().map(one).collect())
}

/// A config in one layout, with a single plugin as a list of one.
fn comparable(text: &str) -> Option<String> {
    let mut config: Value = serde_json::from_str(text).ok()?;
    if config.get("plugins").is_none() {
        config = json!({
            "cniVersion": config.get("cniVersion"), "name": config.get("name"), "plugins": [config],
        });
    }
    Some(format!("{config:#}\n"))
}
