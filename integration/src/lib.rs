//! berth under containerd, Kubernetes and a VM; the demo and the benchmark.
