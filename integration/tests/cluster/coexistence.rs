//! The part of `make test-real`'s coexistence scenario that a stand-in can play.

use berth_integration::scenario::coexistence::Coexistence;
use berth_integration::{Replayed, SLOW, isolated_cluster};
use berth_tests::Kind;

#[test]
fn routed_pods_answer_every_caller_as_berth_comes_and_goes() {
    isolated_cluster(SLOW * 4, || {
        let primary = Replayed {
            kind: Kind::CalicoVxlan,
            machines: 2,
        };
        let lab = Coexistence::prepare(Box::new(primary));
        lab.install_berth();
        lab.expect_every_caller_answered();
        lab.expect_pod_routes(true);
        lab.uninstall_berth();
        lab.expect_pod_routes(false);
        lab.expect_every_caller_answered();
    });
}
