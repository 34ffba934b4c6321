//! Failures, with the codes that the CNI specification gives them.

use std::io;

use berth_conflist::file::MAX_CALL_MIB;
use berth_conflist::json::Invalid;
use berth_conflist::version::Version;
use berth_dataplane::finding::Finding;
use berth_dataplane::netlink::{self, Errno};
use berth_dataplane::{attachment, gate, hostport, sandbox};
use serde_json::{Value, json};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Version(Invalid),
    #[error("{0}")]
    Variable(Invalid),
    #[error("cannot read the config: {0}")]
    Input(io::Error),
    #[error("the config is not valid JSON: {0}")]
    Syntax(#[from] serde_json::Error),
    #[error("the config is larger than the limit of {MAX_CALL_MIB} MiB")]
    TooLarge,
    #[error(transparent)]
    Config(#[from] Invalid),
    #[error(transparent)]
    Gate(#[from] gate::Error),
    #[error(transparent)]
    Attachment(#[from] attachment::Error),
    #[error("{}", .0.iter().map(Finding::to_string).collect::<Vec<_>>().join("; "))]
    Differs(Vec<Finding>),
}

impl From<netlink::Error> for Error {
    fn from(error: netlink::Error) -> Self {
        Self::Attachment(error.into())
    }
}

impl Error {
    /// Whether the same call may succeed later.
    pub fn is_passing(&self) -> bool {
        use attachment::Error::{Kernel, Ports};
        let (Self::Attachment(Kernel(error))
        | Self::Attachment(Ports(hostport::Error::Kernel(error)))) = self
        else {
            return false;
        };
        use Errno::{EAGAIN, EBUSY, EINTR, EMFILE, ENFILE, ENOBUFS, ENOMEM};
        matches!(
            error.errno(),
            Some(EAGAIN | EBUSY | EINTR | EMFILE | ENFILE | ENOBUFS | ENOMEM)
        )
    }

    pub fn to_json(&self, version: Version) -> Value {
        let mut error =
            json!({ "cniVersion": version.as_str(), "code": self.code(), "msg": self.to_string() });
        let finding = match self {
            Self::Differs(findings) => findings.first(),
            Self::Attachment(attachment::Error::Beyond(finding)) => Some(finding.as_ref()),
            _ => None,
        };
        if let Some(finding) = finding {
            error["details"] = finding.remedy.as_str().into();
        }
        error
    }

    fn code(&self) -> u32 {
        use attachment::Error::{Beyond, Sandbox};
        match self {
            Self::Version(_) => 1,
            Self::Variable(_)
            | Self::Attachment(Sandbox(
                sandbox::Error::Unreachable { .. } | sandbox::Error::Host(_),
            )) => 4,
            Self::Input(_) => 5,
            Self::Syntax(_) => 6,
            Self::TooLarge | Self::Config(_) => 7,
            Self::Gate(_) => 11,
            _ if self.is_passing() => 11,
            Self::Differs(_) => 100,
            Self::Attachment(Beyond(_)) => 101,
            Self::Attachment(_) => 102,
        }
    }
}
