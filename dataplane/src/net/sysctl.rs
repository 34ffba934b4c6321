//! A link's sysctls, in the calling thread's namespace.

use std::{fmt, fs};

use crate::netlink::{Error, Family, Result};

/// A sysctl and the value that it should have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    pub family: Family,
    /// A link's name, or `all`.
    pub link: String,
    pub key: &'static str,
    pub value: &'static str,
}

impl Setting {
    /// Whether it has another value. One that this kernel lacks has none.
    pub fn differs(&self) -> bool {
        fs::read_to_string(self.path()).is_ok_and(|value| value.trim() != self.value)
    }

    pub fn write(&self) -> Result<()> {
        fs::write(self.path(), self.value).map_err(Error::io(&format!("set {self}")))
    }

    fn name(&self) -> String {
        let family = match self.family {
            Family::V4 => "ipv4",
            Family::V6 => "ipv6",
        };
        format!("net/{family}/conf/{}/{}", self.link, self.key)
    }

    fn path(&self) -> String {
        format!("/proc/sys/{}", self.name())
    }
}

/// As `sysctl -w` takes it.
impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name(), self.value)
    }
}
