//! berth on real Kubernetes. A cluster is costly, so a test takes one through many scenarios.

#[path = "operator/mod.rs"]
mod kubernetes_operator;
mod lab;
