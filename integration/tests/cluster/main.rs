//! berth on real Kubernetes. A cluster is costly, so a test takes one through many scenarios.

mod lab;
