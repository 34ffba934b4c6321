use berth_conflist::entry::Gate;
use berth_conflist::entry::PrimaryName::{self, *};

use super::calico::Progress;
use super::*;
use crate::netlink::Route;

const UPLINK: &str = "192.0.2.1";
const OWN: &str = "10.244.0.0";
const LEASE: &str = "FLANNEL_NETWORK=10.244.0.0/16\r\nFLANNEL_SUBNET=10.244.0.1/24\r\n\
                     FLANNEL_IPV6_NETWORK=fd00:244::/56\nFLANNEL_IPV6_SUBNET=fd00:244::1/64\n";

/// `name`, then any of `up`, `routed` and addresses.
fn link(text: &str) -> LinkState {
    let words: Vec<&str> = text.split(' ').collect();
    LinkState {
        name: words[0].to_owned(),
        index: 7,
        up: words.contains(&"up"),
        routed: words.contains(&"routed"),
        addresses: words.iter().filter_map(|word| word.parse().ok()).collect(),
    }
}

fn pending(primary: PrimaryName, started: bool, links: &[&str]) -> Option<Pending> {
    let signals = Signals {
        links: links.iter().map(|text| link(text)).collect(),
        subnet_env: started,
        calico: if started {
            Progress::Started
        } else {
            Progress::Silent
        },
        is_partial: false,
    };
    signals.pending_of(&Gate {
        primary: Some(primary),
        ..Gate::default()
    })
}

#[test]
fn each_primary_opens_on_its_own_signals() {
    let down = |name: &str| Some(Pending::Down(name.to_owned()));
    let bare = |name: &str| Some(Pending::Unaddressed(name.to_owned()));
    let cases: &[(PrimaryName, bool, &[&str], Option<Pending>)] = &[
        (
            Flannel,
            false,
            &["flannel.1 up 10.244.0.0"],
            Some(Pending::SubnetEnv(SUBNET_ENV.into())),
        ),
        (Flannel, true, &[], None),
        (
            Flannel,
            true,
            &["flannel.4096 10.244.0.0"],
            down("flannel.4096"),
        ),
        (
            Canal,
            true,
            &["flannel.1 up 10.244.0.0", "flannel-v6.1 up"],
            bare("flannel-v6.1"),
        ),
        (
            Flannel,
            true,
            &["flannel-wg up 10.244.0.0", "flannel.old"],
            None,
        ),
        (Calico, false, &["tunl0"], Some(Pending::Calico)),
        (Calico, true, &["tunl0"], None),
        (Calico, false, &["tunl0 up"], bare("tunl0")),
        (Calico, true, &["tunl0 up"], None),
        (Calico, true, &["tunl0 up routed"], bare("tunl0")),
        (
            Calico,
            true,
            &["tunl0", "vxlan.calico"],
            down("vxlan.calico"),
        ),
        (
            Calico,
            false,
            &["tunl0 up", "vxlan.calico up 10.244.0.0"],
            None,
        ),
        (
            Calico,
            false,
            &["tunl0 up routed", "wireguard.cali up 10.244.0.1"],
            bare("tunl0"),
        ),
        (Weave, true, &[], Some(Pending::Absent("weave".to_owned()))),
        (Weave, false, &["weave up 10.32.0.1"], None),
        (Kindnet, false, &[], None),
        (Cilium, false, &["cilium_host"], None),
    ];
    for (primary, started, links, wanted) in cases {
        assert_eq!(
            &pending(*primary, *started, links),
            wanted,
            "{primary} {links:?}"
        );
    }
}

#[test]
fn an_open_gate_has_every_awaited_link_and_no_bare_tunnel_with_routes() {
    let names = [
        "flannel.1",
        "flannel-wg",
        "tunl0",
        "vxlan.calico",
        "weave",
        "vpn0",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut opened = 0;
    for _ in 0..5000 {
        let states = ["", " up", " up routed", " 10.244.0.0", " up 10.244.0.0"];
        let links = names.iter().filter_map(|name| {
            let state = states[random.usize(..states.len())];
            random.bool().then(|| link(&format!("{name}{state}")))
        });
        let signals = Signals {
            links: links.collect(),
            subnet_env: random.bool(),
            calico: [
                Progress::Silent,
                Progress::Starting("BIRD"),
                Progress::AwaitsIpip,
                Progress::Started,
            ][random.usize(..4)],
            is_partial: false,
        };
        let gate = Gate {
            primary: random.choice(PrimaryName::ALL),
            wait_for: names
                .iter()
                .filter(|_| random.u8(..8) == 0)
                .map(|&name| name.into())
                .collect(),
            ..Gate::default()
        };
        if signals.pending(&gate).is_some() {
            continue;
        }
        opened += 1;
        let ready = |name: &String| {
            signals
                .links
                .iter()
                .any(|link| link.name == *name && link.is_ready())
        };
        assert!(gate.wait_for.iter().all(ready), "{gate:?} {signals:?}");
        let primary = Primary::of(gate.primary.unwrap());
        let bare = signals
            .tunnels(primary)
            .any(|link| link.routed && link.addresses.is_empty());
        assert!(!bare, "{gate:?} {signals:?}");
    }
    assert!(opened > 500);
}

fn hop(destination: &str, via: bool, protocol: u8, by: &str, source: &str) -> Hop {
    Hop {
        route: Route {
            gateway: via.then(|| "192.0.2.11".parse().unwrap()),
            protocol,
            ..Route::to(destination.parse().unwrap())
        },
        link: link(by),
        carrier: true,
        source: source.parse().ok(),
    }
}

fn proof(primary: PrimaryName) -> Proof {
    let leased = matches!(primary, Flannel | Canal);
    Proof {
        primary: Some(Primary::of(primary)),
        lease: Lease::parse(if leased { LEASE } else { "" }),
        tunnel_pending: None,
    }
}

#[test]
fn a_way_needs_the_primarys_route_and_the_right_source() {
    let eth0 = "eth0 up 192.0.2.1";
    let peer = "10.244.1.0/24";
    for (primary, hop, good) in [
        (
            Flannel,
            hop(peer, true, 3, "flannel.1 up 10.244.0.0", OWN),
            true,
        ),
        (
            Flannel,
            hop(peer, true, 3, "flannel.1 up 10.244.9.0", "10.244.9.0"),
            false,
        ),
        (
            Flannel,
            hop("10.244.0.0/16", false, 3, "flannel-wg up 10.244.0.0", OWN),
            true,
        ),
        (Flannel, hop(peer, true, 3, eth0, UPLINK), true),
        (
            Flannel,
            hop("fd00:244:0:1::/64", true, 3, eth0, "2001:db8::1"),
            true,
        ),
        (
            Flannel,
            hop("fd00:244:0:1::/64", true, 3, eth0, "fe80::1"),
            false,
        ),
        (Flannel, hop(peer, true, 16, eth0, UPLINK), false),
        (Flannel, hop("10.244.0.0/16", true, 3, eth0, UPLINK), false),
        (Flannel, hop("10.0.0.0/8", true, 3, eth0, UPLINK), false),
        (
            Flannel,
            hop("10.244.0.0/24", false, 2, "br7 up 10.244.0.1", "10.244.0.1"),
            true,
        ),
        (
            Canal,
            hop("10.244.0.5/32", false, 3, "cali12 up", UPLINK),
            true,
        ),
        (Calico, hop(peer, true, 12, "tunl0 up", UPLINK), false),
        (
            Calico,
            hop(peer, true, 12, "tunl0 up 10.244.0.0", OWN),
            true,
        ),
        (Calico, hop(peer, true, 80, eth0, UPLINK), true),
        (Calico, hop(peer, true, 3, eth0, UPLINK), false),
        (
            Weave,
            hop("10.32.0.0/12", false, 2, "weave up 10.32.0.1", "10.32.0.1"),
            true,
        ),
        (Weave, hop(peer, true, 3, eth0, UPLINK), false),
        (Kindnet, hop(peer, true, 3, eth0, UPLINK), true),
        (Kindnet, hop("10.0.0.0/8", true, 3, eth0, UPLINK), false),
        (
            Cilium,
            hop(peer, true, 2, "cilium_host up 10.244.0.0", OWN),
            true,
        ),
        (Cilium, hop("192.0.2.0/24", false, 2, eth0, UPLINK), false),
    ] {
        let verdict = proof(primary).judge(Some(&hop));
        assert_eq!(verdict.is_ok(), good, "{primary} {hop:?}: {verdict:?}");
    }
}

#[test]
fn no_known_primary_yields_the_default_route_or_a_tunnel_with_a_borrowed_source() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut ways = 0;
    for _ in 0..5000 {
        let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
        let destination = pick(&["0.0.0.0/0", "::/0", "10.0.0.0/8", "10.244.1.0/24"]);
        let name = pick(&[
            "eth0",
            "flannel.1",
            "tunl0",
            "weave",
            "cilium_host",
            "cali1",
            "veth1",
        ]);
        let by = format!("{name} up {}", pick(&["", OWN, UPLINK]));
        let source = pick(&["", OWN, UPLINK]);
        let hop = hop(
            destination,
            random.bool(),
            random.choice([2, 3, 12, 80]).unwrap(),
            &by,
            source,
        );
        let primary = random.choice(PrimaryName::ALL).unwrap();
        if let Ok(way) = proof(primary).judge(Some(&hop)) {
            ways += 1;
            assert!(!hop.route.is_default(), "{primary} {hop:?}");
            let own = hop.link.addresses.contains(&way.source);
            assert!(
                own || !Primary::of(primary).is_tunnel(name),
                "{primary} {hop:?}"
            );
        }
    }
    assert!(ways > 100);
}
