//! The node agent: proves source addresses and keeps pod networking right.

pub mod client;
pub mod commands;
pub mod config;
pub mod doctor;
pub mod firewall;
pub mod host;
pub mod http;
pub mod kube;
pub mod leftovers;
pub mod logging;
pub mod output;
pub mod probe;
pub mod reconcile;
pub mod runner;
pub mod state;
pub mod status;
