//! The lab proves itself without berth, so that a failure elsewhere is berth's.

use berth_integration::{Endpoint, Kubernetes, SLOW, Workload};
use berth_tests::{Kind, POD_PORT, eventually, eventually_within, isolated_for};

#[test]
fn a_pod_returns_after_a_reboot() {
    isolated_for(SLOW * 3, || {
        let mut cluster = Kubernetes::start(Kind::Flannel, 2);
        let web = Workload::named("web").host_port(8080);
        let address = cluster.run(&web, &cluster.workers[1]);
        let direct = Endpoint {
            pod: "web",
            address: &address,
            port: POD_PORT,
        };
        assert_eq!(
            eventually(|| direct.answers(&cluster.workers[0])),
            "10.244.1.0"
        );

        cluster.workers[1].reboot();
        let worker = &cluster.workers[1];
        assert!(web.report(worker).is_err());
        cluster.bring_up(worker);
        let mapped = Endpoint {
            pod: "web",
            address: worker.address(),
            port: 8080,
        };
        eventually_within(SLOW, || mapped.answers(&cluster.lan));
    });
}
