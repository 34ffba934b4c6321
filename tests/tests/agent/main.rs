//! Black-box tests of the built agent, a module per topic.

mod chain;
mod doctor;
mod firewall;
mod model;
mod pods;
mod source;
