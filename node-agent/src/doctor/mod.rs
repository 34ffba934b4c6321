//! What is wrong with a node, or will be. [`Snapshot::take`] is the only I/O; every check is pure.

mod checks;
mod cluster;
mod code;
mod managers;
mod port;
mod report;
mod snapshot;

pub use cluster::Cluster;
pub use port::explain;
pub use report::Report;
pub use snapshot::Snapshot;
