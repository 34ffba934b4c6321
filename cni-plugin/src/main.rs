//! `berth`, the chained CNI plugin: the protocol, and nothing else.

// Rust's own start-up reads /proc/self/maps and sets up a signal stack: a tenth of a whole call.
#![no_main]

mod call;
mod error;
mod verbs;

use std::env;
use std::ffi::c_int;
use std::io::{self, Write};

use berth_conflist::version::Version;
use nix::libc::{EXIT_FAILURE, EXIT_SUCCESS};
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::call::Config;

// SAFETY: with `no_main`, nothing else defines this symbol.
#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    // SAFETY: ignoring a signal runs no handler. A closed pipe then fails the write, as usual in Rust.
    let _ = unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) };
    if !env::vars_os().any(|(name, _)| name.as_encoded_bytes().starts_with(b"CNI_")) {
        let versions = Version::ALL.map(Version::as_str).join(", ");
        let about = format!(
            "CNI plugin berth {}\nCNI versions: {versions}",
            env!("CARGO_PKG_VERSION")
        );
        return print(&about, EXIT_SUCCESS);
    }
    let config = Config::read();
    let version = config
        .as_ref()
        .ok()
        .and_then(|config| config.version().ok())
        .unwrap_or(Version::NEWEST);
    match verbs::run(config, version) {
        Ok(Some(result)) => print(&result.to_string(), EXIT_SUCCESS),
        Ok(None) => EXIT_SUCCESS,
        Err(error) => print(&error.to_json(version).to_string(), EXIT_FAILURE),
    }
}

fn print(text: &str, status: c_int) -> c_int {
    let written = io::stdout().write_all(format!("{text}\n").as_bytes());
    written.map_or(EXIT_FAILURE, |()| status)
}

/// Runtimes keep a plugin's stderr in their own log. A closed one is no reason to fail.
fn warn(what: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "berth: {what}");
}
