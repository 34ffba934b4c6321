//! Keeps berth's binary and its entry in the runtime's chain, or takes them out.

mod binary;
mod remove;
mod report;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_conflist::chain::{
    self, BERTH, EDITORS, Edit, Folder, Placement, Plan, SOURCE_GRACE, Settings, Writer,
};
use berth_conflist::entry::Entry;
use serde_json::json;

use super::retry::Retry;
use super::{Cause, Pass, Patience, Reconciler};
use crate::config::Mode;
use crate::host::folders::Folders;
use crate::status::{self, Event};
use binary::Binary;
pub use report::rival;

/// The reason of the event that follows a change of the config folder.
pub const CHANGED: &str = "ChainChanged";

/// The plugin holds the folder's lock only for one write.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);
/// Plans in one pass. A second is needed when another program writes in between.
const ROUNDS: usize = 4;

/// Enough for a primary that rewrites its file a few times as it starts.
const PATIENCE: Patience = Patience {
    repairs: 6,
    within: Duration::from_secs(90),
};
/// Cilium's renaming is unmistakable the first time.
const NO_PATIENCE: Patience = Patience {
    repairs: 1,
    ..PATIENCE
};

/// How long the chain may name a binary that cannot be put back, before berth leaves it.
const BINARY_GRACE: Duration = Duration::from_secs(5);

pub struct Chain {
    binary: Binary,
    watched: Vec<PathBuf>,
    /// Whether the folder showed Multus, Istio or Linkerd at the last look.
    has_wrapper: bool,
    wrapper_awaited_until: Instant,
    /// Whether berth's place was last in its own file. An editor may still be watching for that.
    was_derived: bool,
    binary_missing_since: Option<Instant>,
    last_edits: Vec<Edit>,
    retry: Retry,
}

impl Chain {
    pub fn new() -> anyhow::Result<Self> {
        Ok(Self {
            binary: Binary::beside_agent()?,
            watched: Vec::new(),
            has_wrapper: false,
            was_derived: false,
            wrapper_awaited_until: Instant::now(),
            binary_missing_since: None,
            last_edits: Vec::new(),
            retry: Retry::default(),
        })
    }

    fn watch(&mut self, folders: &Folders) {
        // An upgrade of k3s or MicroK8s moves a folder by pointing a link elsewhere.
        let ancestors = folders.conf.ancestors().chain(folders.bin.ancestors());
        let links = ancestors.filter(|path| path.is_symlink());
        let watched = [&*folders.conf, &folders.bin].into_iter();
        let watched = watched.chain(links.chain([self.binary.source()]).filter_map(Path::parent));
        self.watched = watched.map(Path::to_owned).collect();
    }

    fn settings(&mut self, pass: &mut Pass<'_>, folders: &Folders, folder: &Folder) -> Settings {
        // A primary's rewrite drops an editor's entry for a moment; that is no reason to move.
        let had_wrapper = std::mem::replace(&mut self.has_wrapper, folder.has_wrapper());
        if had_wrapper && !self.has_wrapper {
            self.wrapper_awaited_until = Instant::now() + SOURCE_GRACE;
        }
        let awaited = Instant::now() < self.wrapper_awaited_until;
        if awaited {
            pass.again_at(self.wrapper_awaited_until);
        }
        let editor_installed = EDITORS.iter().any(|name| folders.plugin(name).is_some());
        let primary = &pass.facts.primary;
        let same_primary = folder
            .active()
            .is_some_and(|now| now.primary == primary.name);
        Settings {
            host_folder: folders.host_conf.clone(),
            host_ports: pass.config.host_ports,
            routes: pass
                .config
                .routes
                .iter()
                .map(|route| json!(route))
                .collect(),
            wait_for: primary.tunnels.clone().filter(|_| same_primary),
            wrapper_expected: !self.was_derived && (editor_installed || awaited),
        }
    }

    fn plan(&mut self, pass: &mut Pass<'_>, folders: &Folders) -> anyhow::Result<(Folder, Plan)> {
        let folder = Folder::read(&folders.conf)?;
        let plan = chain::plan(&folder, &self.settings(pass, folders, &folder));
        match plan.placement {
            Placement::Derived { .. } => self.was_derived = true,
            Placement::InPlace { .. } | Placement::ByHand { .. } => self.was_derived = false,
            Placement::Lingering(_) | Placement::Undecided => {}
        }
        Ok((folder, plan))
    }

    fn observe(&mut self, pass: &mut Pass<'_>, folders: &Folders) -> anyhow::Result<()> {
        let (folder, plan) = self.plan(pass, folders)?;
        self.binary.observe(pass, folders);
        pass.facts.chain.diff = report::diff(&folders.conf, &plan.edits);
        report::pending(pass, folders, &plan.edits);
        conclude(pass, folders, &folder, &plan);
        Ok(())
    }

    fn manage(&mut self, pass: &mut Pass<'_>, folders: &Folders) -> anyhow::Result<()> {
        let (mut folder, mut plan) = self.plan(pass, folders)?;
        let joins = !matches!(plan.placement, Placement::Undecided);
        if joins || folders.bin.is_dir() || !folder.naming_berth().is_empty() {
            self.binary.install(pass, folders);
        }
        if folders.plugin(BERTH).is_none() {
            plan.problems
                .iter()
                .for_each(|problem| pass.finding(report::problem(folders, problem)));
            return self.leave_without_binary(pass, folders, &folder);
        }
        self.binary_missing_since = None;

        if !plan.edits.is_empty() && self.may_write(pass, folders, &folder, &plan) {
            for _ in 0..ROUNDS {
                if apply(pass, folders, &plan.edits, &mut self.retry)? {
                    self.last_edits = plan.edits;
                }
                (folder, plan) = self.plan(pass, folders)?;
                // The same edits again mean that a rival has been quicker than this loop.
                if plan.edits.is_empty() || self.repeats(&plan) {
                    break;
                }
            }
        }
        conclude(pass, folders, &folder, &plan);
        Ok(())
    }

    fn repeats(&self, plan: &Plan) -> bool {
        let outcome = |edit: &Edit| (edit.file.clone(), edit.after.clone());
        (plan.edits.iter().map(outcome)).eq(self.last_edits.iter().map(outcome))
    }

    /// Following a source or a setting is always allowed. Getting back in may be a fight.
    fn may_write(
        &self,
        pass: &mut Pass<'_>,
        folders: &Folders,
        folder: &Folder,
        plan: &Plan,
    ) -> bool {
        let holds = folder.active().is_some_and(|now| now.berth().is_some());
        if self.retry.is_failing() || (holds && !self.repeats(plan)) {
            return true;
        }
        let evicted = folder.evicted_by_cilium();
        let patience = if evicted { NO_PATIENCE } else { PATIENCE };
        let allowed = pass.may_repair(&folders.conf.to_string_lossy(), patience);
        if !allowed {
            pass.finding(rival(folders, folder));
        }
        allowed
    }

    /// A chain that names a missing binary fails every ADD and DEL. No berth is better.
    fn leave_without_binary(
        &mut self,
        pass: &mut Pass<'_>,
        folders: &Folders,
        folder: &Folder,
    ) -> anyhow::Result<()> {
        if folder.naming_berth().is_empty() {
            return Ok(());
        }
        let since = *self.binary_missing_since.get_or_insert_with(Instant::now);
        if since.elapsed() < BINARY_GRACE {
            pass.again_in(BINARY_GRACE / 10);
            return Ok(());
        }
        let removal = chain::plan_removal(folder);
        apply(pass, folders, &removal.edits, &mut self.retry).map(drop)
    }
}

impl Reconciler for Chain {
    fn name(&self) -> &'static str {
        "chain"
    }

    fn causes(&self) -> &'static [Cause] {
        &[Cause::Facts]
    }

    fn folders(&self) -> Vec<PathBuf> {
        self.watched.clone()
    }

    fn reconcile(&mut self, pass: &mut Pass<'_>) -> anyhow::Result<()> {
        let folders = Folders::discover(pass.flags)?;
        self.watch(&folders);
        pass.facts.chain.diff = None;
        let outcome = match pass.mode {
            Mode::Manage => self.manage(pass, &folders),
            Mode::Observe => self.observe(pass, &folders),
            Mode::Remove => remove::everything(pass, &folders, &self.binary, &mut self.retry),
        };
        // What is reported is read back from the folder, after a failure too.
        let folder = Folder::read(&folders.conf);
        note_facts(pass, &folders, folder.as_ref().ok());
        outcome.and(folder.map(drop).map_err(Into::into))
    }
}

/// Makes `edits`. False if another program wrote meanwhile.
fn apply(
    pass: &mut Pass<'_>,
    folders: &Folders,
    edits: &[Edit],
    retry: &mut Retry,
) -> anyhow::Result<bool> {
    if edits.is_empty() {
        return Ok(true);
    }
    retry.attempt(pass, |pass| write(pass, folders, edits))
}

fn write(pass: &mut Pass<'_>, folders: &Folders, edits: &[Edit]) -> anyhow::Result<bool> {
    match Writer::lock(&folders.conf, LOCK_PATIENCE).and_then(|writer| writer.apply(edits)) {
        Ok(()) => {
            let done = |edit| report::summary(&folders.conf, edit);
            let done: Vec<String> = edits.iter().map(done).collect();
            pass.event(Event::normal(CHANGED, done.join("; ")));
            Ok(true)
        }
        Err(chain::Error::Changed(_)) => Ok(false),
        Err(error) => Err(match &error {
            chain::Error::Io { cause, .. } => {
                anyhow::anyhow!("{error}{}", report::hint(cause, "hostPaths.cniConf"))
            }
            _ => error.into(),
        }),
    }
}

fn conclude(pass: &mut Pass<'_>, folders: &Folders, folder: &Folder, plan: &Plan) {
    if let Placement::Lingering(left) = plan.placement {
        pass.again_in(left);
    }
    let placement = report::placement(folders, folder, &plan.placement);
    let problems = plan
        .problems
        .iter()
        .map(|problem| report::problem(folders, problem));
    placement
        .into_iter()
        .chain(problems)
        .for_each(|finding| pass.finding(finding));
}

fn note_facts(pass: &mut Pass<'_>, folders: &Folders, folder: Option<&Folder>) {
    let Some(active) = folder.and_then(Folder::active) else {
        let chain = &mut pass.facts.chain;
        // A file that is being rewritten still has the same primary.
        if !chain.source.as_ref().is_some_and(|source| source.exists()) {
            *chain = status::Chain::default();
        }
        chain.holds_berth = false;
        return;
    };
    let file = folders.conf.join(&active.file);
    let entry = active
        .berth()
        .map(Entry::parse)
        .transpose()
        .unwrap_or_else(|invalid| {
            pass.finding(report::invalid_entry(&file, &invalid));
            None
        });
    pass.facts.chain = status::Chain {
        source: Some(folders.conf.join(&active.source)),
        primary: active.primary,
        file: Some(file),
        holds_berth: entry.is_some() && folders.plugin(BERTH).is_some(),
        gate: entry.map(|entry| entry.gate),
        active: Some(active),
        diff: pass.facts.chain.diff.take(),
    };
}
