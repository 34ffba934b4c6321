//! Where berth belongs in a folder, and the edits that put it there. No I/O.

use std::time::Duration;

use serde_json::Value;

use super::config::{Config, Network, stem, takes_ports};
use super::derive::{Ingredients, Settings, derive, foreign_entries};
use super::draft::{Draft, Edit, list_name};
use super::folder::{File, Folder};
use super::mark::{self, DerivedFrom, InPlace};
use super::placement::{InPlaceCause, Placement, Problem};
use super::removal::{restore, retire};
use super::wrappers::{self, Delegate, EDITORS};
use super::{DERIVED, in_place, splice};

/// How long the copy outlives its source, so that a primary can delete its file and write it anew.
pub const SOURCE_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub edits: Vec<Edit>,
    pub placement: Placement,
    pub problems: Vec<Problem>,
}

pub fn plan(folder: &Folder, settings: &Settings) -> Plan {
    let mut planner = Planner {
        folder,
        settings,
        draft: Draft::new(folder),
        problems: Vec::new(),
    };
    let placement = planner.place().unwrap_or_else(|problem| {
        planner.problems.push(problem);
        Placement::Undecided
    });
    Plan {
        edits: planner.draft.finish(),
        placement,
        problems: planner.problems,
    }
}

struct Planner<'a> {
    folder: &'a Folder,
    settings: &'a Settings,
    draft: Draft<'a>,
    problems: Vec<Problem>,
}

fn loaded(file: &File) -> Result<&Config, Problem> {
    file.config.as_ref().map_err(|defect| Problem::Broken {
        file: file.name.clone(),
        defect: defect.clone(),
    })
}

fn not_editable(config: &Config, why: impl Into<String>) -> Problem {
    Problem::NotEditable {
        file: config.name.clone(),
        why: why.into(),
    }
}

/// A file that berth could not read back, it could neither keep up to date nor take its entry out of.
fn readable(from: &Config, name: &str, text: String) -> Result<String, Problem> {
    match Config::parse(name, &text) {
        Ok(_) => Ok(text),
        Err(defect) => Err(not_editable(
            from,
            format!("with berth's entry it {defect}"),
        )),
    }
}

impl<'a> Planner<'a> {
    fn place(&mut self) -> Result<Placement, Problem> {
        let first = self.folder.others().next();
        if let Some(first) = first.filter(|first| first.name.as_str() < DERIVED) {
            loaded(first)?;
        }
        if let Some(first) = first.and_then(File::loaded)
            && let Some(delegate) = Delegate::of(first, self.folder)
        {
            self.check_multus_ports(first);
            return self.place_under_multus(first, delegate);
        }
        let source = match self.source()? {
            Ok(source) => source,
            Err(left) => return Ok(Placement::Lingering(left)),
        };
        if let Some(by_hand) = self.stand_aside(source, source.network())? {
            return Ok(by_hand);
        }
        let Some(cause) = self.in_place_cause(source) else {
            return self.write_derived(source);
        };
        if wrappers::is_istios_own(source) {
            self.edit_original(source.network());
        }
        self.edit_in_place(source, "", cause)
    }

    fn place_under_multus(
        &mut self,
        multus: &'a Config,
        delegate: Delegate<'a>,
    ) -> Result<Placement, Problem> {
        match delegate {
            Delegate::File(DERIVED) if self.folder.file(DERIVED).is_none_or(File::is_ours) => {
                self.follow_source()
            }
            Delegate::Embedded { pointer, network } if DerivedFrom::of(network).is_some() => {
                let placement = self.follow_source()?;
                self.renew_embedded(multus, &pointer, network);
                Ok(placement)
            }
            Delegate::Embedded { pointer, network } => {
                if let Some(by_hand) = self.stand_aside(multus, network)? {
                    return Ok(by_hand);
                }
                self.edit_original(network);
                self.edit_in_place(multus, &pointer, InPlaceCause::Multus)
            }
            Delegate::File(name) => {
                let config = loaded(self.folder.file(name).ok_or(Problem::NoPrimary)?)?;
                if let Some(by_hand) = self.stand_aside(config, config.network())? {
                    return Ok(by_hand);
                }
                if !config.network().is_list() {
                    let why = "it holds a single plugin, and Multus loads it by this name";
                    return Err(not_editable(config, why));
                }
                self.edit_in_place(config, "", InPlaceCause::Multus)
            }
            Delegate::Elsewhere(reference) => {
                if let Some(by_hand) = self.stand_aside(multus, multus.network())? {
                    return Ok(by_hand);
                }
                self.withdraw();
                let why = format!("Multus's pod network {reference:?} is not in this folder");
                Err(not_editable(multus, why))
            }
        }
    }

    /// Keeps berth's file for the Multus that has adopted it.
    fn follow_source(&mut self) -> Result<Placement, Problem> {
        match self.source()? {
            Err(left) => Ok(Placement::Lingering(left)),
            Ok(source) => match self.stand_aside(source, source.network())? {
                Some(by_hand) => Ok(by_hand),
                None => self.write_derived(source),
            },
        }
    }

    /// The primary's file, or how much longer to wait for the one that has gone.
    fn source(&mut self) -> Result<Result<&'a Config, Duration>, Problem> {
        let folder = self.folder;
        let is_multus = |config: &Config| wrappers::is_multus(config.network());
        let first = (folder.others()).find(|file| !file.loaded().is_some_and(is_multus));
        let note = (folder.ours()).and_then(|ours| DerivedFrom::of(ours.network()));
        let former = note.as_ref().map(DerivedFrom::source);

        if let Some(former) = former
            && first.is_none_or(|first| stem(&first.name) > stem(former))
            && folder.file(former).is_none()
            && folder.quiet_for < SOURCE_GRACE
        {
            return Ok(Err(SOURCE_GRACE - folder.quiet_for));
        }
        let former = folder.others().find(|file| Some(&*file.name) == former);
        let source = match (first.map(loaded), former.and_then(File::loaded)) {
            (Some(Ok(first)), _) => Some(first),
            (Some(Err(broken)), Some(former)) => {
                self.problems.push(broken);
                Some(former)
            }
            (Some(Err(broken)), None) => return Err(broken),
            (None, _) => None,
        };
        match source.filter(|source| !source.network().is_loopback()) {
            Some(source) => Ok(Ok(source)),
            None => {
                if folder.file(DERIVED).is_some_and(File::is_ours) {
                    self.draft.remove(DERIVED);
                }
                Err(Problem::NoPrimary)
            }
        }
    }

    /// Withdraws from a network that already names berth, or that berth cannot join.
    fn stand_aside(
        &mut self,
        config: &Config,
        network: Network<'_>,
    ) -> Result<Option<Placement>, Problem> {
        let by_hand = Some(config).filter(|_| mark::names_berth_by_hand(network));
        let drop_in = (self.folder.drop_in(network.name())).filter(|_| network.is_list());
        let outcome = match by_hand.or(drop_in) {
            Some(config) => Ok(Some(Placement::ByHand {
                file: config.name.clone(),
            })),
            None if network.can_chain() => return Ok(None),
            None => Err(Problem::Version {
                file: config.name.clone(),
                version: network.version().to_owned(),
            }),
        };
        self.withdraw();
        outcome
    }

    fn in_place_cause(&self, source: &Config) -> Option<InPlaceCause> {
        if source.name.as_str() < DERIVED {
            return Some(InPlaceCause::SortsFirst);
        }
        let ours = self.folder.ours().map(Config::network);
        let adopted = self.folder.files.iter().any(File::is_copy_of_ours)
            || ours.is_some_and(|ours| !foreign_entries(ours).is_empty());
        let edited = EDITORS.iter().any(|editor| source.network().has(editor));
        let expected = ours.is_none() && self.settings.wrapper_expected;
        (!adopted && (edited || expected)).then_some(InPlaceCause::Editor)
    }

    fn write_derived(&mut self, source: &Config) -> Result<Placement, Problem> {
        let folder = self.folder;
        let clean = in_place::leave(&source.text, "")
            .and_then(|text| Config::parse(&source.name, &text).ok())
            .ok_or_else(|| not_editable(source, "its berth entry was changed by hand"))?;
        let copies = folder.files.iter().filter(|file| file.is_copy_of_ours());
        let ingredients = Ingredients {
            source: &clean,
            primary: folder.primary_of(source, clean.network()),
            current: folder.ours().map(Config::network),
            borrowed: (copies.filter_map(File::loaded))
                .filter_map(wrappers::copier_entry)
                .collect(),
        };
        let (list, portmap_kept) = derive(&ingredients, self.settings);
        self.note_portmap(source, portmap_kept);
        if folder.ours().is_none_or(|ours| ours.json != list) {
            let text = readable(source, DERIVED, format!("{list:#}\n"))?;
            self.draft.write(DERIVED, text, &source.name);
        }
        for config in folder.configs() {
            if InPlace::of(config.network()).is_some() {
                restore(&mut self.draft, &config.name);
            }
        }
        Ok(Placement::Derived {
            source: source.name.clone(),
        })
    }

    /// Unless told to watch, the thin Multus copies berth's file only when it starts.
    fn renew_embedded(&mut self, multus: &Config, at: &str, embedded: Network<'_>) {
        let Some(ours) = self.draft.config(DERIVED) else {
            return;
        };
        // Multus can be set to force the version, so that stays as it is.
        let mut renewed = ours.json.clone();
        if let (Some(version), Some(forced)) =
            (renewed.get_mut("cniVersion"), embedded.0.get("cniVersion"))
        {
            forced.clone_into(version);
        }
        if renewed != *embedded.0
            && let Some(text) = splice::replace(&multus.text, at, &renewed)
        {
            match readable(multus, &multus.name, text) {
                Ok(text) => self.draft.write(&multus.name, text, &multus.name),
                Err(problem) => self.problems.push(problem),
            }
        }
    }

    /// Edits the file from which a wrapper makes its `copy`, so that its next copy holds berth.
    fn edit_original(&mut self, copy: Network<'_>) {
        let joinable = |original: &&Config| {
            let network = original.network();
            network.is_list() && network.can_chain() && !mark::names_berth_by_hand(network)
        };
        if let Some(original) = wrappers::primary_file(self.folder, copy.name()).filter(joinable)
            && let Err(problem) = self.join(original, "")
        {
            self.problems.push(problem);
        }
    }

    fn edit_in_place(
        &mut self,
        config: &Config,
        at: &str,
        cause: InPlaceCause,
    ) -> Result<Placement, Problem> {
        let joined = self.join(config, at);
        self.withdraw();
        let (file, portmap_kept) = joined?;
        self.note_portmap(config, portmap_kept);
        Ok(Placement::InPlace { file, cause })
    }

    /// Returns the name that the file ends up with, and why portmap stays, if it does.
    fn join(&mut self, config: &Config, at: &str) -> Result<(String, Option<String>), Problem> {
        let folder = self.folder;
        if (folder.file(&config.name)).is_some_and(|file| file.is_symlink) {
            return Err(not_editable(config, "it is a symbolic link"));
        }
        let network = Network(config.json.pointer(at).unwrap_or(&Value::Null));
        let renames = at.is_empty() && !network.is_list();
        let written_by_us =
            |file: &File| (file.loaded()).is_some_and(|list| InPlace::of(list.network()).is_some());
        if renames && !folder.file(&list_name(config)).is_none_or(written_by_us) {
            let why = format!("it holds a single plugin, and {} exists", list_name(config));
            return Err(not_editable(config, why));
        }
        let extension = config.name.rsplit('.').next().filter(|_| renames);
        let primary = folder.primary_of(config, network);
        let (text, portmap_kept) = in_place::join(
            &config.text,
            at,
            extension.unwrap_or("conf"),
            primary,
            self.settings,
        )
        .ok_or_else(|| not_editable(config, "its berth entry was changed by hand"))?;
        if renames {
            let text = readable(config, &list_name(config), text)?;
            return Ok((self.draft.write_list(config, text), portmap_kept));
        }
        let text = readable(config, &config.name, text)?;
        self.draft.write(&config.name, text, &config.name);
        Ok((config.name.clone(), portmap_kept))
    }

    /// Takes berth out of every file that this plan has not put it in.
    fn withdraw(&mut self) {
        let files = self.folder.files.iter();
        let untouched: Vec<&File> = files
            .filter(|file| !file.is_ours() && !self.draft.touches(&file.name))
            .collect();
        retire(&mut self.draft);
        for file in untouched {
            restore(&mut self.draft, &file.name);
        }
    }

    fn note_portmap(&mut self, config: &Config, kept: Option<String>) {
        self.problems.extend(kept.map(|why| Problem::PortmapKept {
            file: config.name.clone(),
            why,
        }));
    }

    fn check_multus_ports(&mut self, multus: &Config) {
        let asks = multus.network().plugins().first().is_some_and(takes_ports);
        if self.settings.host_ports && !asks {
            self.problems.push(Problem::MultusWithoutPorts {
                file: multus.name.clone(),
            });
        }
    }
}
