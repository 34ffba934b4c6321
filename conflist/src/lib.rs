//! CNI configs, results and chains, as berth reads and writes them.

pub mod entry;
pub mod json;
pub mod result;
pub mod version;
