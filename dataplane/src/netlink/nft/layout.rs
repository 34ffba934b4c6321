//! How a table's sets, chains and rules differ from those wanted.
//!
//! A rule's comment is a digest of the rule. Comments survive `nft list` and `nft -f`, which
//! expressions do not, and a release with other rules rewrites the chains that differ.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, Hash};

use super::{Chain, Change, Hook, Table};

/// Whether what is not wanted may stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    AtLeast,
    Exactly,
}

/// A table as observed.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub(super) dormant: bool,
    /// Everything that the reader wanted is in place.
    pub(super) suffices: bool,
    pub(super) sets: BTreeSet<String>,
    /// Each chain's hook point, priority and policy.
    pub(super) chains: BTreeMap<String, Option<(u32, i32, i32)>>,
    /// Each chain's comments, in order.
    pub(super) rules: BTreeMap<String, Vec<String>>,
}

/// Changes to elements go between the two lists.
#[derive(Clone, Debug, Default)]
pub struct LayoutPlan {
    pub build: Vec<Change>,
    pub prune: Vec<Change>,
}

impl Layout {
    pub fn suffices(&self) -> bool {
        self.suffices && !self.dormant
    }

    pub fn has_chain(&self, name: &str) -> bool {
        self.chains.contains_key(name) || self.rules.contains_key(name)
    }

    /// Rules cannot outlive their chain or their sets, so if all are in place, so is the rest.
    pub(super) fn assume_declared(&mut self, wanted: &Table) -> bool {
        let in_place = |chain: &Chain| {
            self.rules_to_add(chain, Extent::AtLeast)
                .is_some_and(|rules| rules.is_empty())
        };
        if !wanted.chains.iter().all(in_place) {
            return false;
        }
        self.sets
            .extend(wanted.sets.iter().map(|set| set.name.to_owned()));
        (self.chains).extend(
            wanted
                .chains
                .iter()
                .map(|chain| (chain.name.clone(), place(chain.hook))),
        );
        true
    }

    /// The rules to append, or `None` if the chain must be written afresh.
    fn rules_to_add(&self, chain: &Chain, extent: Extent) -> Option<Vec<Change>> {
        let observed = self.rules.get(&chain.name).map_or(&[][..], Vec::as_slice);
        let wanted: Vec<_> = chain.comments().collect();
        if !chain.shared {
            return (observed == wanted).then(Vec::new);
        }
        let has_extras = observed.len() > wanted.len()
            || observed.iter().any(|comment| !wanted.contains(comment));
        (extent == Extent::AtLeast || !has_extras).then(|| chain.additions(observed))
    }
}

impl Table {
    pub fn plan(&self, observed: Option<&Layout>, extent: Extent) -> LayoutPlan {
        let mut plan = LayoutPlan::default();
        if observed.is_none_or(|layout| layout.dormant) {
            plan.build.push(Change::AddTable);
        }
        let nothing = Layout::default();
        let observed = observed.unwrap_or(&nothing);
        let missing_sets = self
            .sets
            .iter()
            .filter(|set| !observed.sets.contains(set.name));
        plan.build.extend(missing_sets.cloned().map(Change::AddSet));

        // A rule can only jump to a chain that is declared already.
        let mut rules = Vec::new();
        for chain in &self.chains {
            let name = || chain.name.clone();
            let declared = observed.chains.get(&chain.name);
            let is_right = declared == Some(&place(chain.hook));
            if !is_right {
                plan.build
                    .extend(declared.map(|_| Change::DeleteChain(name())));
                plan.build.push(Change::AddChain(name(), chain.hook));
            }
            match observed.rules_to_add(chain, extent).filter(|_| is_right) {
                Some(missing) => rules.extend(missing),
                None => {
                    // Even a new chain, which a rival without the node lock may have just filled.
                    rules.push(Change::FlushChain(name()));
                    rules.extend(chain.additions(&[]));
                }
            }
        }
        plan.build.extend(rules);

        if extent == Extent::Exactly {
            let chains: BTreeSet<_> = self.chains.iter().map(|chain| &chain.name).collect();
            let extra = || {
                observed
                    .chains
                    .keys()
                    .filter(|name| !chains.contains(name))
                    .cloned()
            };
            plan.prune.extend(extra().map(Change::FlushChain));
            let sets = observed
                .sets
                .iter()
                .filter(|name| self.sets.iter().all(|set| set.name != *name));
            plan.prune.extend(sets.cloned().map(Change::DeleteSet));
            plan.prune.extend(extra().map(Change::DeleteChain));
        }
        plan
    }
}

impl Chain {
    fn comments(&self) -> impl Iterator<Item = String> {
        self.rules.iter().map(|rule| digest((self.hook, rule)))
    }

    fn additions(&self, present: &[String]) -> Vec<Change> {
        let rules = self.rules.iter().zip(self.comments());
        (rules.filter(|(_, comment)| !present.contains(comment)))
            .map(|(rule, comment)| Change::AddRule {
                chain: self.name.clone(),
                rule: rule.clone(),
                comment,
            })
            .collect()
    }
}

fn place(hook: Option<Hook>) -> Option<(u32, i32, i32)> {
    hook.map(|hook| (hook.point as u32, hook.priority, nix::libc::NF_ACCEPT))
}

fn digest(value: impl Hash) -> String {
    format!("{:016x}", fnv::FnvBuildHasher::default().hash_one(value))
}
