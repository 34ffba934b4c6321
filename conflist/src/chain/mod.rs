//! berth's place in the node's CNI config folder.
//!
//! [`Folder::read`] observes, [`plan`] and [`plan_removal`] decide without I/O, and [`Writer`] is
//! the only code that changes the folder.

mod choose;
mod config;
mod derive;
mod draft;
mod folder;
mod in_place;
mod mark;
mod overview;
mod placement;
mod plan;
mod removal;
mod splice;
mod sync;
pub(crate) mod wrappers;

pub use choose::Active;
pub use config::Defect;
pub use derive::Settings;
pub use draft::Edit;
pub use folder::Folder;
pub use overview::Overview;
pub use placement::{InPlaceCause, Placement, Problem};
pub use plan::{Plan, SOURCE_GRACE, plan};
pub use removal::{Removal, plan_removal};
pub use sync::{Error, Writer, refresh};
pub use wrappers::EDITORS;

pub(crate) use config::Network;

/// The copy of the primary's config that berth keeps.
pub const DERIVED: &str = "01-berth.conflist";

/// The `type` of berth's entry, and so the name of its binary.
pub const BERTH: &str = "berth";

pub const PORTMAP: &str = "portmap";

/// No runtime loads a file of this name. The folder's lock makes one name enough.
const TEMPORARY: &str = ".berth.tmp";
