//! The stable code of each thing that `doctor` can find.

use berth_dataplane::finding::{Finding, Severity};
use clap::ValueEnum;

/// A code is its variant's name in kebab case, so none may be renamed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Code {
    NoPrimary,
    PrimaryNotReady,
    SourceChanged,
    BridgeAddressStale,
    ConfigBroken,
    ConfigStale,
    RuntimeConfigBroken,
    PluginMissing,
    CniVersionTooNew,
    TwoCnis,
    LeftoverConfigFirst,
    Leftovers,
    LeftoversHarmful,
    CidrOverlap,
    PodVethGone,
    PodVethDown,
    PodRouteMissing,
    HostportMissing,
    HostportShadowed,
    HostportConflict,
    HostportStale,
    HostportHidesListener,
    ForwardDrop,
    InputDrop,
    IptablesSplit,
    ModuleMissing,
    ForwardingOff,
    BridgeNetfilterOff,
    RpFilterStrict,
    MtuTooLarge,
    ConntrackFull,
    CalicoNodeAddress,
    NetworkManager,
    DaemonsetOnVirtualNode,
    LiqoMasqueraded,
    LiqoLinkInBird,
    LiqoFinalizer,
    LiqoFailedPeering,
}

impl Code {
    pub fn name(self) -> String {
        self.to_possible_value()
            .map(|value| value.get_name().to_owned())
            .unwrap_or_default()
    }

    pub fn finding(
        self,
        severity: Severity,
        object: impl Into<String>,
        evidence: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Finding {
        Finding {
            code: self.name(),
            ..Finding::new("", severity, object, evidence, remedy)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_manual_lists_exactly_these_codes() {
        let manual = include_str!("../../../docs/doctor.md");
        let section = manual
            .split("\n## ")
            .find(|section| section.starts_with("Findings"))
            .unwrap();
        let rows = section
            .lines()
            .filter_map(|line| line.strip_prefix("| `")?.split_once('`'));
        let listed: BTreeSet<_> = rows.map(|(code, _)| code.to_owned()).collect();
        assert_eq!(
            listed,
            Code::value_variants()
                .iter()
                .map(|code| code.name())
                .collect()
        );
    }
}
