//! The flags that every command takes.

use std::net::SocketAddr;
use std::path::PathBuf;

use crate::output::Format;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Shared options")]
pub struct Flags {
    /// The agent's settings, in YAML; reloaded on change
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Where the runtime reads CNI configs [default: found on the host]
    #[arg(long, global = true, value_name = "DIR")]
    pub cni_conf_dir: Option<PathBuf>,

    /// Where the runtime finds CNI plugins [default: found on the host]
    #[arg(long, global = true, value_name = "DIR")]
    pub cni_bin_dir: Option<PathBuf>,

    /// Where the runtime caches CNI results
    #[arg(
        long,
        global = true,
        value_name = "DIR",
        default_value = "/var/lib/cni"
    )]
    pub cni_cache_dir: PathBuf,

    /// Where the host's CNI folders are mounted [default: /host if --cni-conf-dir is there, else /]
    #[arg(long, global = true, value_name = "DIR")]
    pub host_root: Option<PathBuf>,

    /// The agent's HTTP address
    #[arg(
        long,
        global = true,
        env = "BERTH_LISTEN",
        value_name = "IP:PORT",
        default_value = "127.0.0.1:19780"
    )]
    pub listen: SocketAddr,

    /// How to print the report
    #[arg(
        long,
        short,
        global = true,
        value_name = "FORMAT",
        default_value = "text"
    )]
    pub output: Format,

    /// How to write logs [default: as --output]
    #[arg(long, global = true, value_name = "FORMAT")]
    pub log_format: Option<Format>,

    /// error, warn, info, debug or trace [default: info for run, else warn]
    #[arg(long, global = true, value_name = "LEVEL")]
    pub log_level: Option<tracing::Level>,
}
