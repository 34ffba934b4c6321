//! berth on real Kubernetes. A cluster is costly, so a test takes one through many scenarios.

mod boot_races;
mod coexistence;
mod doctor;
#[path = "fabric/mod.rs"]
mod kubernetes_fabric;
#[path = "operator/mod.rs"]
mod kubernetes_operator;
