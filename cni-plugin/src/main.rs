//! `berth`, the chained CNI plugin: the protocol, and nothing else.

mod call;
mod error;
mod verbs;

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;

use berth_conflist::version::Version;

use crate::call::Config;

fn main() -> ExitCode {
    if !env::vars_os().any(|(name, _)| name.as_encoded_bytes().starts_with(b"CNI_")) {
        let versions = Version::ALL.map(Version::as_str).join(", ");
        let about = format!(
            "CNI plugin berth {}\nCNI versions: {versions}",
            env!("CARGO_PKG_VERSION")
        );
        return print(&about, ExitCode::SUCCESS);
    }
    let config = Config::read();
    let version = config
        .as_ref()
        .ok()
        .and_then(|config| config.version().ok())
        .unwrap_or(Version::NEWEST);
    match verbs::run(config, version) {
        Ok(Some(result)) => print(&result.to_string(), ExitCode::SUCCESS),
        Ok(None) => ExitCode::SUCCESS,
        Err(error) => print(&error.to_json(version).to_string(), ExitCode::FAILURE),
    }
}

fn print(text: &str, status: ExitCode) -> ExitCode {
    let written = io::stdout().write_all(format!("{text}\n").as_bytes());
    written.map_or(ExitCode::FAILURE, |()| status)
}

/// Runtimes keep a plugin's stderr in their own log. A closed one is no reason to fail.
fn warn(what: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "berth: {what}");
}
