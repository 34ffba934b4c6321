//! The routes that berth keeps in a pod.

use std::collections::HashMap;
use std::net::IpAddr;

use berth_conflist::entry::{self, IPV6_PRIORITY};
use ipnetwork::IpNetwork;
use nix::libc::{RT_SCOPE_LINK, RT_SCOPE_UNIVERSE};

use super::Step;
use crate::netlink::{MAIN_TABLE, Result, Route, RouteFilter};
use crate::sandbox::Inside;

/// Marks a route as berth's. No routing daemon has registered this number.
pub const PROTOCOL: u8 = 98;

/// Two routes in one place compete.
type Place = (IpNetwork, u32, Option<u32>);

pub struct Observed {
    link: u32,
    routes: Vec<Route>,
}

pub fn observe(pod: &mut Inside) -> Result<Observed> {
    let routes = pod.socket.routes(RouteFilter::default())?;
    Ok(Observed {
        link: pod.link.index,
        routes,
    })
}

/// `gateways` are the primary's, for a pod with no default route. A route of the primary's to
/// the same destination stays, behind berth's, and so is there again when berth's goes.
pub fn plan(wanted: &[entry::Route], gateways: &[IpAddr], observed: &Observed) -> Vec<Step> {
    let (ours, theirs): (Vec<_>, Vec<_>) = (observed.routes.iter().copied())
        .partition(|route| route.protocol == PROTOCOL && route.link == Some(observed.link));
    let mut ours: HashMap<_, _> = ours
        .into_iter()
        .map(|route| (place(&route), route))
        .collect();
    let mut steps = Vec::new();
    for route in wanted {
        let route = resolve(route, gateways, observed.link, &theirs);
        match ours.remove(&place(&route)) {
            None => steps.push(Step::AddRoute(route)),
            Some(found) if found != route => steps.push(Step::ReplaceRoute(route)),
            Some(_) => {}
        }
    }
    let mut unwanted: Vec<_> = ours.into_values().collect();
    unwanted.sort_by_key(place);
    steps.extend(unwanted.into_iter().map(Step::DeleteRoute));
    steps
}

/// The route as the kernel will list it.
fn resolve(wanted: &entry::Route, gateways: &[IpAddr], link: u32, theirs: &[Route]) -> Route {
    let ipv4 = wanted.dst.is_ipv4();
    let scope = wanted.scope.unwrap_or(RT_SCOPE_UNIVERSE);
    let on_link = |route: &&Route| route.link == Some(link) && route.destination.is_ipv4() == ipv4;
    let mut candidates = theirs
        .iter()
        .filter(on_link)
        .filter(|route| route.gateway.is_some());
    let default = candidates
        .clone()
        .find(|route| route.is_default() && route.table == MAIN_TABLE);
    let primarys = gateways
        .iter()
        .copied()
        .find(|gateway| gateway.is_ipv4() == ipv4);
    let gateway = match wanted.gw {
        None if scope >= RT_SCOPE_LINK => None,
        None => (default.and_then(|route| route.gateway).or(primarys))
            .or_else(|| candidates.clone().find_map(|route| route.gateway)),
        given => given,
    };
    let mut route = Route {
        gateway,
        link: Some(link),
        onlink: candidates.any(|route| route.gateway == gateway && route.onlink),
        table: wanted.table.unwrap_or(MAIN_TABLE),
        protocol: PROTOCOL,
        scope: if ipv4 { scope } else { RT_SCOPE_UNIVERSE },
        priority: wanted.priority.or((!ipv4).then_some(IPV6_PRIORITY)),
        mtu: wanted.mtu,
        advmss: wanted.advmss,
        ..Route::to(wanted.dst)
    };
    // IPv6 would merge two routes in one place into one with both next hops.
    if !ipv4 && theirs.iter().any(|other| place(other) == place(&route)) {
        route.priority = route
            .priority
            .map(|priority| priority.saturating_sub(1).max(1));
    }
    route
}

fn place(route: &Route) -> Place {
    (route.destination, route.table, route.priority)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn primarys(destination: &str, gateway: &str) -> Route {
        let destination: IpNetwork = destination.parse().unwrap();
        Route {
            gateway: gateway.parse().ok(),
            link: Some(2),
            priority: destination.is_ipv6().then_some(IPV6_PRIORITY),
            ..Route::to(destination)
        }
    }

    fn carry_out(steps: Vec<Step>, routes: &mut Vec<Route>) {
        for step in steps {
            match step {
                Step::AddRoute(route) => routes.insert(0, route),
                Step::ReplaceRoute(route) => {
                    *routes
                        .iter_mut()
                        .find(|old| place(old) == place(&route))
                        .unwrap() = route;
                }
                Step::DeleteRoute(route) => routes.retain(|old| *old != route),
                other => panic!("{other:?}"),
            }
        }
    }

    #[test]
    fn any_series_of_wishes_converges_and_leaves_the_primarys_routes() {
        let theirs = vec![
            primarys("0.0.0.0/0", "169.254.1.1"),
            primarys("10.1.0.0/16", "10.0.0.9"),
            primarys("::/0", "fe80::1"),
        ];
        let mut observed = Observed {
            link: 2,
            routes: theirs.clone(),
        };
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..500 {
            let mut wanted = Vec::new();
            for dst in [
                "0.0.0.0/0",
                "10.1.0.0/16",
                "10.2.0.0/16",
                "::/0",
                "fd00::/64",
            ] {
                let route = json!({"dst": dst, "mtu": random.choice([0, 1300, 1400]), "priority": random.choice([0, 5])});
                wanted.extend(random.bool().then(|| entry::Route::parse(&route).unwrap()));
            }
            carry_out(plan(&wanted, &[], &observed), &mut observed.routes);
            assert_eq!(plan(&wanted, &[], &observed), []);
            let (ours, rest): (Vec<Route>, Vec<Route>) = observed
                .routes
                .iter()
                .partition(|route| route.protocol == PROTOCOL);
            assert_eq!((ours.len(), rest), (wanted.len(), theirs.clone()));
            let next_hops = [theirs[0].gateway, theirs[2].gateway];
            assert!(ours.iter().all(|route| next_hops.contains(&route.gateway)));
        }
    }
}
