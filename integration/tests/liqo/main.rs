//! berth beside Liqo: the API server runs here, and the nodes in the VM, whose kernel has Geneve.

mod api;
mod cluster;
mod control_plane;
mod observe;
mod peer;
mod programs;
mod scenarios;
mod stand_in;

use berth_integration::{Lan, SLOW, vm};
use berth_tests::isolated_for;

use self::cluster::Cluster;
use self::programs::Release;

fn run(release: Release) {
    isolated_for(SLOW * 6, || {
        if vm::is_guest() {
            return scenarios::all(&mut Cluster::boot(release));
        }
        let lan = Lan::create();
        let api = control_plane::start(release);
        control_plane::an_agent_writes_only_its_own_status(&api);
        lan.run_guest(SLOW * 5);
    });
}

#[test]
fn kubernetes_with_a_stand_in_for_liqo() {
    run(Release::StandIn);
}

#[test]
#[ignore = "needs Liqo's programs"]
fn real_liqo_1_0_1() {
    run(Release::V1_0_1);
}

#[test]
#[ignore = "needs Liqo's programs"]
fn real_liqo_1_2_0() {
    run(Release::V1_2_0);
}
