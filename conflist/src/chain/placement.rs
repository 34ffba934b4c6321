//! What a plan concludes: berth's place in the chain, and what stands in its way.

use std::time::Duration;

use super::config::Defect;

/// How berth is in the chain once the edits are made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Placement {
    Derived {
        source: String,
    },
    InPlace {
        file: String,
        cause: InPlaceCause,
    },
    /// The operator's own config names berth.
    ByHand {
        file: String,
    },
    /// The source has just gone. Look again after this long.
    Lingering(Duration),
    /// The problems say why.
    Undecided,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InPlaceCause {
    SortsFirst,
    Multus,
    Editor,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Problem {
    NoPrimary,
    Broken {
        file: String,
        defect: Defect,
    },
    /// The network's CNI version has no chaining, or is newer than berth.
    Version {
        file: String,
        version: String,
    },
    /// berth cannot honour portmap's entry, and runs beside it.
    PortmapKept {
        file: String,
        why: String,
    },
    /// Only an operator can add berth to this file.
    NotEditable {
        file: String,
        why: String,
    },
    /// Multus does not ask the runtime for hostPorts, so berth is given none.
    MultusWithoutPorts {
        file: String,
    },
}
