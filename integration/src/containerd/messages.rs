//! The few CRI messages and fields that the lab uses. Tags are those of `runtime.v1`.

use prost::Message;

#[derive(Clone, Message)]
pub struct Empty {}

/// Every request or response that only names a sandbox or a container.
#[derive(Clone, Message)]
pub struct Id {
    #[prost(string, tag = 1)]
    pub id: String,
}

#[derive(Clone, Message)]
pub struct RunPodSandbox {
    #[prost(message, required, tag = 1)]
    pub config: SandboxConfig,
}

#[derive(Clone, Message)]
pub struct SandboxConfig {
    #[prost(message, required, tag = 1)]
    pub metadata: SandboxMetadata,
    #[prost(string, tag = 2)]
    pub hostname: String,
    #[prost(message, repeated, tag = 5)]
    pub port_mappings: Vec<PortMapping>,
    #[prost(message, required, tag = 8)]
    pub linux: Empty,
}

#[derive(Clone, Message)]
pub struct SandboxMetadata {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub uid: String,
    #[prost(string, tag = 3)]
    pub namespace: String,
}

/// The protocol is left at its default, TCP.
#[derive(Clone, Message)]
pub struct PortMapping {
    #[prost(int32, tag = 2)]
    pub container_port: i32,
    #[prost(int32, tag = 3)]
    pub host_port: i32,
}

#[derive(Clone, Message)]
pub struct SandboxStatusResponse {
    #[prost(message, required, tag = 1)]
    pub status: SandboxStatus,
}

#[derive(Clone, Message)]
pub struct SandboxStatus {
    #[prost(message, required, tag = 5)]
    pub network: SandboxNetwork,
}

#[derive(Clone, Message)]
pub struct SandboxNetwork {
    #[prost(string, tag = 1)]
    pub ip: String,
}

#[derive(Clone, Message)]
pub struct CreateContainer {
    #[prost(string, tag = 1)]
    pub sandbox: String,
    #[prost(message, required, tag = 2)]
    pub config: ContainerConfig,
    #[prost(message, required, tag = 3)]
    pub sandbox_config: SandboxConfig,
}

#[derive(Clone, Message)]
pub struct ContainerConfig {
    #[prost(message, required, tag = 1)]
    pub metadata: Name,
    #[prost(message, required, tag = 2)]
    pub image: Name,
    #[prost(string, repeated, tag = 3)]
    pub command: Vec<String>,
    #[prost(message, repeated, tag = 7)]
    pub mounts: Vec<Mount>,
    #[prost(message, required, tag = 15)]
    pub linux: Empty,
}

#[derive(Clone, Message)]
pub struct Mount {
    #[prost(string, tag = 1)]
    pub container_path: String,
    #[prost(string, tag = 2)]
    pub host_path: String,
}

#[derive(Clone, Message)]
pub struct Name {
    #[prost(string, tag = 1)]
    pub name: String,
}

#[derive(Clone, Message)]
pub struct ImageStatus {
    #[prost(message, required, tag = 1)]
    pub image: Name,
}

#[derive(Clone, Message)]
pub struct ImageStatusResponse {
    #[prost(message, optional, tag = 1)]
    pub image: Option<Id>,
}

#[derive(Clone, Message)]
pub struct ExecSync {
    #[prost(string, tag = 1)]
    pub container: String,
    #[prost(string, repeated, tag = 2)]
    pub command: Vec<String>,
}

#[derive(Clone, Message)]
pub struct ExecSyncResponse {
    #[prost(string, tag = 1)]
    pub stdout: String,
    #[prost(string, tag = 2)]
    pub stderr: String,
    #[prost(int32, tag = 3)]
    pub exit_code: i32,
}
