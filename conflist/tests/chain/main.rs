//! The chain, on real folders. Multus, Istio, Linkerd and Cilium are stand-ins.

mod derived;
mod in_place;
mod node;
mod properties;
mod wrappers;
