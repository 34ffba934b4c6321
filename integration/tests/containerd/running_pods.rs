//! Pods that keep running while berth comes, heals and goes.

use anyhow::{Result, ensure};
use berth_integration::berth::{Berth, REMOTE_NETWORK};
use berth_integration::{
    Containerd, CriPod, Endpoint, Lan, Machine, Primary, Release, Replayed, Workload,
};
use berth_tests::files::{self, BIN_DIR, CACHE_DIR, CONF_DIR, STATE_DIR};
use berth_tests::{Kind, ROUTER, eventually, steadily};
use serde_json::json;

under_each_release!(
    adopted_healed_and_handed_back,
    a_cut_off_pod_is_mended,
    an_earlier_boot_leaves_nothing_to_adopt
);

/// A node whose primary is up, with a pod that started under portmap.
struct Node {
    machine: Machine,
    primary: Replayed,
    runtime: Containerd,
    web: CriPod,
    lan: Lan,
}

impl Node {
    fn boot(kind: Kind, release: Release) -> Self {
        let (lan, primary) = (Lan::create(), Replayed { kind, machines: 1 });
        let machine = lan.machine(1);
        primary.start(&machine);
        let runtime = Containerd::start(&machine, release);
        let web = runtime.run_patiently(&Workload::named("web").host_port(8080));
        assert!(machine.ruleset().contains("CNI-DN-"));
        Self {
            machine,
            primary,
            runtime,
            web,
            lan,
        }
    }

    fn start_agent(&self) {
        let berth = Berth(&self.machine);
        berth.start(&json!({"routes": [{"dst": REMOTE_NETWORK}]}));
        berth.wait();
    }

    fn endpoint<'a>(&'a self, pod: &'a str, port: u16) -> Endpoint<'a> {
        Endpoint {
            pod,
            address: self.machine.address(),
            port,
        }
    }
}

fn has_route(pod: &CriPod) -> Result<()> {
    let routes = pod.exec("ip route")?;
    ensure!(
        routes.contains(REMOTE_NETWORK),
        "the pod has only:\n{routes}"
    );
    Ok(())
}

fn adopted_healed_and_handed_back(release: Release) {
    let node = Node::boot(Kind::Flannel, release);
    let (machine, lan, berth) = (&node.machine, &node.lan, Berth(&node.machine));
    let files_now =
        || [CONF_DIR, BIN_DIR, STATE_DIR].map(|folder| files::names(machine.file(folder)));
    let files_before = files_now();
    let (old, new) = (node.endpoint("web", 8080), node.endpoint("new", 8081));

    old.stays_up_during(lan, || {
        node.start_agent();
        eventually(|| berth.maps(8080));
        eventually(|| has_route(&node.web));
    });
    let second = node
        .runtime
        .run_patiently(&Workload::named("new").host_port(8081));
    eventually(|| berth.maps(8081));

    machine.nft("flush ruleset");
    for endpoint in [old, new] {
        assert_eq!(eventually(|| endpoint.answers(lan)), ROUTER);
    }

    old.stays_up_during(lan, || {
        new.stays_up_during(lan, || {
            berth.stop();
            berth.command("uninstall").text();
        });
    });
    assert!(!machine.ruleset().contains("berth"));
    assert_eq!(files_now(), files_before);
    assert!(has_route(&node.web).is_err() && has_route(&second).is_err());

    // portmap's own DEL finds the rules that it was handed.
    for pod in [&second, &node.web] {
        node.runtime.remove(pod.id()).unwrap();
    }
    assert!(!machine.ruleset().contains("CNI-DN-"));
}

fn a_cut_off_pod_is_mended(release: Release) {
    let node = Node::boot(Kind::CalicoVxlan, release);
    let (machine, web) = (&node.machine, node.endpoint("web", 8080));
    eventually(|| web.answers(&node.lan));
    let veth = machine.route_to(&node.web.address)["dev"].take();
    machine.ip(&format!("link set {} down", veth.as_str().unwrap()));
    assert!(web.answers(&node.lan).is_err());

    node.start_agent();
    assert_eq!(eventually(|| web.answers(&node.lan)), ROUTER);
    eventually(|| has_route(&node.web));
}

fn an_earlier_boot_leaves_nothing_to_adopt(release: Release) {
    let mut node = Node::boot(Kind::Flannel, release);
    node.machine.reboot();
    node.primary.start(&node.machine);
    let cached = files::names(node.machine.file(CACHE_DIR));
    assert!(cached.iter().any(|name| name.contains(node.web.id())));

    node.start_agent();
    steadily(|| {
        ensure!(
            Berth(&node.machine).maps(8080).is_err(),
            "a dead pod has the port"
        );
        Ok(())
    });
    let runtime = Containerd::start(&node.machine, release);
    runtime.run_patiently(&Workload::named("next").host_port(8080));
    let next = node.endpoint("next", 8080);
    // The runtime deletes the old sandbox only now, with the same port in its request.
    next.stays_up_during(&node.lan, || runtime.remove(node.web.id()).unwrap());
}
