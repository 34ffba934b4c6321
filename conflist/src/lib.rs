//! CNI configs, results and chains, as berth reads and writes them.

pub mod cache;
pub mod chain;
pub mod entry;
pub mod file;
pub mod invoke;
pub mod json;
pub mod result;
pub mod version;
