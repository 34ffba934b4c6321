//! Two boot races, each without berth and with it, in throwaway namespaces.

use std::io::{IsTerminal, stdout};
use std::process::ExitCode;

use berth_integration::scenario::Timeline;
use berth_integration::scenario::late_primary::{LatePrimary, PodRace, SourceRace};
use berth_integration::{Lan, Release};
use berth_tests::{Kind, isolate};

const INTRODUCTION: &str = "\
Two nodes boot in throwaway namespaces, with real containerd and real pods.
n1 holds a gateway pod. n2 reboots, and its primary CNI comes up late.
Stand-ins replay flannel's and Calico's start-up over the bridge and ptp plugins.";

fn main() -> ExitCode {
    isolate::enter();
    println!("{INTRODUCTION}");
    let lan = Lan::create();
    let shown = [
        contrast(
            &lan,
            "flannel: which source address reaches the gateway?",
            Kind::Flannel,
            |nodes| judge_source(nodes.race_for_source()),
        ),
        contrast(
            &lan,
            "Calico: a pod starts before the tunnel is ready",
            Kind::CalicoVxlan,
            |nodes| judge_pod(nodes.race_for_pod()),
        ),
    ];
    if shown.contains(&false) {
        eprintln!("\nThe races did not go as they should: wrong without berth, and right with it.");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

struct Run {
    timeline: Timeline,
    verdict: Result<String, String>,
}

/// Returns whether the race went wrong without berth, and right with it.
fn contrast(lan: &Lan, title: &str, kind: Kind, race: impl Fn(&mut LatePrimary) -> Run) -> bool {
    println!("\n{}", styled("1", title));
    let mut nodes = LatePrimary::prepare(lan, kind, Release::V2);
    let without = print("Without berth", race(&mut nodes));
    nodes.install_berth();
    let with = print("With berth", race(&mut nodes));
    with && !without
}

fn print(heading: &str, Run { timeline, verdict }: Run) -> bool {
    let line = match &verdict {
        Ok(text) => styled("32", &format!("Right: {text}")),
        Err(text) => styled("31", &format!("Wrong: {text}")),
    };
    println!("\n {heading}\n{timeline}  {line}");
    verdict.is_ok()
}

fn judge_source(
    SourceRace {
        timeline,
        told,
        truth,
    }: SourceRace,
) -> Run {
    let verdict = if told == truth {
        Ok(format!("the program uses {told}."))
    } else {
        Err(format!("the program keeps {told}, and never asks again."))
    };
    Run { timeline, verdict }
}

fn judge_pod(race: PodRace) -> Run {
    let verdict = match (race.early, race.reached) {
        (false, true) => Ok("the pod had a network from its first packet.".into()),
        (true, _) => Err("the pod started cut off from the cluster.".into()),
        (false, false) => Err("the pod's first packet was lost.".into()),
    };
    Run {
        timeline: race.timeline,
        verdict,
    }
}

fn styled(style: &str, text: &str) -> String {
    if stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none() {
        format!("\x1b[{style}m{text}\x1b[0m")
    } else {
        text.to_owned()
    }
}
