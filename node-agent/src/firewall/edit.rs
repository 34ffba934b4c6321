//! Changes to other programs' tables.

use super::{Action, Match, Rule, Test};

/// A change to one table.
#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    DeleteRule {
        chain: String,
        rule: Rule,
    },
    /// The chain goes with its rules. Whatever jumps to it must go in the same call.
    DeleteChain(String),
    /// Native nftables only.
    DeleteTable,
    InsertRule {
        chain: String,
        /// The next rule's handle, or in iptables its number once the deletions are done. `None`
        /// for the chain's end.
        before: Option<u64>,
        accept: Accept,
    },
}

/// The one kind of rule that berth puts among other programs': it passes the packets of its own links.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Accept {
    pub link_prefix: &'static str,
    /// What comes in by those links, as opposed to what leaves by them.
    pub inbound: bool,
    /// It passes them out of its own chain only.
    pub returns: bool,
    pub comment: &'static str,
}

impl Accept {
    pub fn is(&self, rule: &Rule) -> bool {
        let action = if self.returns {
            Action::Return
        } else {
            Action::Accept
        };
        rule.comment == self.comment && rule.action == action && self.has_matches_of(rule)
    }

    pub fn has_matches_of(&self, rule: &Rule) -> bool {
        let links = vec![format!("{}*", self.link_prefix)];
        let test = if self.inbound {
            Test::InLink(links)
        } else {
            Test::OutLink(links)
        };
        let negated = false;
        rule.matches == [Match { negated, test }]
    }
}
