//! The demo's races: each shows its fault without berth first.

use berth_integration::berth::REMOTE_NETWORK;
use berth_integration::scenario::late_primary::LatePrimary;
use berth_integration::{Lan, Release};
use berth_tests::Kind;

under_each_release!(the_source_is_flannels, an_early_pod_waits_for_calico);

fn the_source_is_flannels(release: Release) {
    let mut nodes = LatePrimary::prepare(&Lan::create(), Kind::Flannel, release);
    let race = nodes.race_for_source();
    assert_eq!(
        (&*race.told, &*race.truth),
        ("192.0.2.12", "10.244.2.0"),
        "{}",
        race.timeline
    );

    nodes.install_berth();
    let race = nodes.race_for_source();
    assert_eq!(
        (&*race.told, &*race.truth),
        ("10.244.2.0", "10.244.2.0"),
        "{}",
        race.timeline
    );
}

fn an_early_pod_waits_for_calico(release: Release) {
    let mut nodes = LatePrimary::prepare(&Lan::create(), Kind::CalicoVxlan, release);
    let race = nodes.race_for_pod();
    assert!(
        race.early && !race.reached && race.route.is_none(),
        "{}",
        race.timeline
    );

    nodes.install_berth();
    let race = nodes.race_for_pod();
    assert!(!race.early && race.reached, "{}", race.timeline);
    assert_eq!(race.route, Some(format!("{REMOTE_NETWORK} via 10.244.2.1")));
}
