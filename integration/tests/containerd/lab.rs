//! The lab proves itself without berth, so that a failure elsewhere is berth's.

use berth_integration::{Containerd, Endpoint, Lan, Primary, Release, Replayed, Workload};
use berth_tests::{Kind, ROUTER, eventually, isolated};

#[test]
fn every_release_runs_a_pod() {
    isolated(|| {
        let lan = Lan::create();
        for (number, release) in (1..).zip([Release::V1_6, Release::V1_7, Release::V2]) {
            let machine = lan.machine(number);
            Replayed {
                kind: Kind::CalicoVxlan,
                machines: 1,
            }
            .start(&machine);
            let runtime = Containerd::start(&machine, release);
            let pod = runtime.run_patiently(&Workload::named("web").host_port(8080));
            let mapped = Endpoint {
                pod: "web",
                address: machine.address(),
                port: 8080,
            };
            assert_eq!(eventually(|| mapped.answers(&lan)), ROUTER);
            assert_eq!(pod.exec("hostname").unwrap(), "web\n");
            pod.remove().unwrap();
            assert!(mapped.answers(&lan).is_err());
        }
    });
}
