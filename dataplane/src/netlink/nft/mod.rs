//! nftables in the `inet` family: a table as data, how it differs from the kernel's, and the
//! transaction that mends it.

mod commit;
mod layout;
mod monitor;
mod read;
mod rule;

pub use self::commit::Change;
pub use self::layout::{Extent, Layout, LayoutPlan};
pub use self::monitor::{Monitor, Touched};
pub use self::read::read_elements;
pub use self::rule::{Field, Rule};

/// A table without its elements.
#[derive(Clone, Debug)]
pub struct Table {
    pub name: &'static str,
    pub sets: Vec<Set>,
    pub chains: Vec<Chain>,
}

/// A set is known by its name alone: give it a new one when its types change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Set {
    pub name: &'static str,
    pub key: Vec<Type>,
    pub holds: Holds,
    /// Whether its elements can be made to expire.
    pub timed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holds {
    Nothing,
    Verdict,
    Data(Vec<Type>),
}

/// One part of a key or value, numbered as `nft` numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Ipv4Address = 7,
    Ipv6Address = 8,
    Protocol = 12,
    Port = 13,
}

#[derive(Clone, Debug)]
pub struct Chain {
    pub name: String,
    pub hook: Option<Hook>,
    pub rules: Vec<Rule>,
    /// Whether each writer adds rules of its own, in any order.
    pub shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hook {
    pub nat: bool,
    pub point: HookPoint,
    pub priority: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HookPoint {
    Prerouting = 0,
    Input = 1,
    Forward = 2,
    Output = 3,
    Postrouting = 4,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
}

/// What a set holds under a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Element {
    pub value: Value,
    pub comment: Option<String>,
    /// It has been given a time to go.
    pub expiring: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Nothing,
    Verdict(Verdict),
    Data(Vec<u8>),
}

impl Type {
    pub fn address(family: super::Family) -> Self {
        match family {
            super::Family::V4 => Self::Ipv4Address,
            super::Family::V6 => Self::Ipv6Address,
        }
    }
}

impl Chain {
    pub fn new(name: impl Into<String>, rules: impl IntoIterator<Item = Rule>) -> Self {
        Self {
            name: name.into(),
            hook: None,
            rules: rules.into_iter().collect(),
            shared: false,
        }
    }

    pub fn nat(self, point: HookPoint, priority: i32) -> Self {
        let hook = Some(Hook {
            nat: true,
            point,
            priority,
        });
        Self { hook, ..self }
    }

    pub fn filter(self, point: HookPoint, priority: i32) -> Self {
        let hook = Some(Hook {
            nat: false,
            point,
            priority,
        });
        Self { hook, ..self }
    }
}

/// Joins the parts of a key or value; each fills whole 4-byte registers.
pub fn concatenate(parts: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for part in parts {
        bytes.extend(*part);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}
