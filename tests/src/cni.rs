//! Executes CNI plugins as a runtime does.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::isolate::{BIN, PATH, REFERENCE};
use crate::node::POD_PORT;
use crate::process::{Outcome, Running};

/// The plugin under test.
pub const PLUGIN: &str = "/run/rig/bin/berth";

/// A port mapping to [`POD_PORT`]; an empty `host_ip` means every address.
pub fn mapping(protocol: &str, host_ip: &str, port: u16) -> Value {
    let mut mapping = json!({"hostPort": port, "containerPort": POD_PORT, "protocol": protocol});
    if !host_ip.is_empty() {
        mapping["hostIP"] = host_ip.into();
    }
    mapping
}

pub fn tcp(port: u16) -> Value {
    mapping("tcp", "", port)
}

pub fn udp(port: u16) -> Value {
    mapping("udp", "", port)
}

pub fn tcp_and_udp(port: u16) -> [Value; 2] {
    [tcp(port), udp(port)]
}

/// One execution of a plugin, in the calling thread's network namespace.
#[derive(Clone)]
#[must_use]
pub struct Call {
    program: PathBuf,
    env: BTreeMap<String, String>,
    pub conf: Value,
}

impl Call {
    /// A call of the plugin under test that names no container.
    pub fn new(verb: &str, conf: Value) -> Self {
        let call = Self {
            program: PLUGIN.into(),
            env: BTreeMap::new(),
            conf,
        };
        call.env("PATH", PATH)
            .env("CNI_COMMAND", verb)
            .env("CNI_PATH", &format!("{BIN}:{REFERENCE}"))
    }

    pub fn program(mut self, program: impl Into<PathBuf>) -> Self {
        self.program = program.into();
        self
    }

    /// Calls a reference plugin instead.
    pub fn reference(self, name: &str) -> Self {
        self.program(format!("{REFERENCE}/{name}"))
            .set("type", name)
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.insert(name.to_owned(), value.to_owned());
        self
    }

    /// Sets a key of the configuration.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.conf[key] = value.into();
        self
    }

    pub fn ports(self, mappings: impl Into<Value>) -> Self {
        self.set("runtimeConfig", json!({"portMappings": mappings.into()}))
    }

    /// Leaves out a variable, or a key of the configuration.
    pub fn without(mut self, name: &str) -> Self {
        self.env.remove(name);
        if let Some(conf) = self.conf.as_object_mut() {
            conf.remove(name);
        }
        self
    }

    /// The program with its environment; the caller supplies stdin.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.env_clear().envs(&self.env);
        command
    }

    #[track_caller]
    pub fn spawn(&self) -> Running {
        Running::start(&mut self.command(), self.conf.to_string())
    }

    #[track_caller]
    pub fn run(&self) -> Outcome {
        self.spawn().wait()
    }

    /// Runs with `stdin` in the configuration's place.
    pub fn run_with(&self, stdin: impl AsRef<[u8]>) -> Outcome {
        Running::start(&mut self.command(), stdin).wait()
    }

    /// Requires success, and returns the result: null for a verb that prints none.
    #[track_caller]
    pub fn ok(&self) -> Value {
        self.run().ok()
    }

    /// Requires a CNI error.
    #[track_caller]
    pub fn refused(&self) -> CniError {
        self.run().refused()
    }
}

#[derive(Debug)]
pub struct CniError {
    pub code: u64,
    /// `msg` and `details`, as a runtime shows them.
    pub text: String,
}

impl Outcome {
    /// Requires a failure with a well-formed CNI error on stdout.
    #[track_caller]
    pub fn refused(&self) -> CniError {
        assert!(!self.success(), "wanted a CNI error; {self}");
        let error = self.json();
        let (Some(code @ 1..), Some(message)) = (error["code"].as_u64(), error["msg"].as_str())
        else {
            panic!("not a CNI error; {self}");
        };
        let details = error["details"].as_str().unwrap_or_default();
        let text = format!("{message}; {details}");
        CniError { code, text }
    }
}
