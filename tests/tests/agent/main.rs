//! Black-box tests of the built agent, a module per topic.

mod chain;
mod doctor;
mod fabric;
mod faults;
mod firewall;
mod formats;
mod limits;
mod model;
mod pods;
mod source;
