//! berth under containerd, Kubernetes and a VM; the demo and the benchmark.

pub mod berth;
pub mod containerd;
pub mod fabric;
mod image;
pub mod kubernetes;
pub mod load;
pub mod machine;
pub mod primary;
pub mod recorder;
pub mod scenario;
pub mod vm;
pub mod workload;

use std::time::Duration;

pub use containerd::{Containerd, CriPod, Release};
pub use kubernetes::{ControlPlane, Kubernetes, Proxy, Worker, isolated_cluster};
pub use load::Endpoint;
pub use machine::{Lan, Machine};
pub use primary::{Primary, Real, Replayed};
pub use workload::Workload;

/// For something that waits on containerd or Kubernetes, on a busy machine.
pub const SLOW: Duration = Duration::from_secs(180);
