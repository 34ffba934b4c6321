//! The cluster scenarios against real flannel and Calico: `make test-real`.

use std::time::Duration;

use berth_integration::scenario::coexistence::Coexistence;
use berth_integration::scenario::{boot_race, fabric};
use berth_integration::{Primary, Real, SLOW, isolated_cluster, recorder, vm};
use berth_tests::{Kind, eventually_within};

const LIMIT: Duration = Duration::from_secs(4 * 3600);

/// berth is installed under one release of the primary, which restarts and is then upgraded.
fn coexists(kind: Kind) {
    let (previous, current) = (Real::previous(kind), Real::current(kind));
    let mut lab = Coexistence::prepare(Box::new(previous.clone()));
    lab.install_berth();
    lab.expect_every_caller_answered();
    for (running, next) in [(&previous, &previous), (&previous, &current)] {
        lab.without_loss(|| {
            next.prepare(&lab.cluster.api);
            for worker in &lab.cluster.workers {
                running.stop(worker);
                next.start(worker);
                eventually_within(SLOW, || recorder::health(kind, worker));
            }
            lab.expect_healthy();
        });
    }

    lab.start_pods("after");
    lab.retarget();
    lab.expect_every_caller_answered();
    lab.expect_pod_routes(true);
    if kind.name() != "flannel" {
        lab.expect_policy_enforced();
    }
    lab.expect_peace_after_repairs();
    let examinations = lab.examine();
    lab.uninstall_berth();
    lab.expect_pod_routes(false);
    lab.expect_every_caller_answered();
    for doctor in examinations {
        eprintln!("{}", doctor.text());
    }
}

#[test]
fn fabric_on_flannel() {
    isolated_cluster(LIMIT, || {
        fabric::survive(Box::new(Real::current(Kind::Flannel)), false)
    });
}

#[test]
fn fabric_on_calico() {
    isolated_cluster(LIMIT, || {
        fabric::survive(Box::new(Real::current(Kind::CalicoVxlan)), true)
    });
}

macro_rules! modes {
    ($($name:ident: $kind:ident, $rounds:literal, $within:path;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn boot_races() {
                $within(LIMIT, || boot_race::compare(Box::new(Real::current(Kind::$kind)), $rounds));
            }

            #[test]
            fn coexistence() {
                $within(LIMIT, || coexists(Kind::$kind));
            }
        }
    )*};
}

modes! {
    flannel_vxlan: Flannel, 20, isolated_cluster;
    flannel_host_gw: FlannelHostGw, 6, isolated_cluster;
    calico_vxlan: CalicoVxlan, 20, isolated_cluster;
    calico_ipip: CalicoIpip, 1, vm::with_workers_inside;
    calico_no_encap: CalicoNoEncap, 6, isolated_cluster;
    canal: Canal, 6, isolated_cluster;
}
