//! berth under real containerd, with no Kubernetes.

mod lab;
