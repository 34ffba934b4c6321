//! Black-box tests of the built agent, a module per topic.

mod firewall;
mod model;
