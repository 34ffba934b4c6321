//! What the agent finds out about its host.

pub mod folders;
