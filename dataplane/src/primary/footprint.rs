//! What each CNI puts on a node, as data, in parts: Canal is a part of Calico and a part of flannel.
//!
//! In a name, a `*` at the start or the end stands for any text.

use crate::netlink::Link;

#[derive(Debug, PartialEq, Eq)]
pub struct Footprint {
    /// Programs that keep this part going.
    pub daemons: &'static [&'static str],
    /// Its own links, each with its driver.
    pub links: &'static [(&'static str, &'static str)],
    pub routing: Routing,
    /// iptables chains. The rules that enter them count too.
    pub chains: &'static [&'static str],
    /// Its rules in other chains, by comment.
    pub comments: &'static [&'static str],
    /// Its rules in other chains that have no comment, exactly as `iptables-save` prints them.
    pub rules: &'static [&'static str],
    /// nftables tables.
    pub tables: &'static [&'static str],
    pub ipsets: &'static [&'static str],
    /// Files and folders; a relative path is in the CNI config folder.
    pub files: &'static [&'static str],
}

impl Footprint {
    pub fn has(&self, link: &Link) -> bool {
        self.links
            .iter()
            .any(|(name, kind)| fits(name, &link.name) && fits(kind, &link.kind))
    }
}

/// The routes and policy rules that a part makes, beyond the routes over its own links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    None,
    /// Plain routes to each peer's pods, which only their destination gives away.
    Direct,
    /// BIRD's and Felix's routes, `tunl0`, and WireGuard's table.
    Calico,
    /// A table for each gateway, and rules into it.
    Liqo,
}

const NOTHING: Footprint = Footprint {
    daemons: &[],
    links: &[],
    routing: Routing::None,
    chains: &[],
    comments: &[],
    rules: &[],
    tables: &[],
    ipsets: &[],
    files: &[],
};

/// Calico's veths and policy.
pub static FELIX: Footprint = Footprint {
    daemons: &["calico-node", "calico-felix", "calico"],
    links: &[
        ("cali*", "veth"),
        ("bpfin.cali", "veth"),
        ("bpfout.cali", "veth"),
    ],
    chains: &["cali-*"],
    comments: &["cali:*"],
    tables: &["calico"],
    ipsets: &["cali40*", "cali60*", "cali4t*", "cali6t*"],
    files: &[
        "calico-kubeconfig",
        "/var/lib/calico",
        "/run/calico",
        "/var/log/calico",
        "/var/lib/cni/networks/k8s-pod-network",
    ],
    ..NOTHING
};

/// Calico's routes between nodes.
pub static CALICO: Footprint = Footprint {
    daemons: FELIX.daemons,
    links: &[
        ("vxlan.calico", "vxlan"),
        ("vxlan-v6.calico", "vxlan"),
        ("wireguard.cali", "wireguard"),
        ("wg-v6.cali", "wireguard"),
    ],
    routing: Routing::Calico,
    ..NOTHING
};

pub static FLANNEL: Footprint = Footprint {
    daemons: &["flanneld*"],
    links: &[
        ("flannel.*", "vxlan"),
        ("flannel-v6.*", "vxlan"),
        ("flannel-wg*", "wireguard"),
        ("flannel.ipip", "ipip"),
    ],
    routing: Routing::Direct,
    chains: &["FLANNEL-FWD", "FLANNEL-POSTRTG"],
    comments: &["flanneld masq", "flanneld forward"],
    tables: &["flannel-ipv4", "flannel-ipv6"],
    files: &["/run/flannel", "/var/lib/cni/flannel"],
    ..NOTHING
};

/// The bridge plugin's default bridge, which flannel delegates to.
pub static CNI0: Footprint = Footprint {
    links: &[("cni0", "bridge")],
    ..NOTHING
};

/// The firewall plugin, which bridge configs often chain.
pub static FIREWALL: Footprint = Footprint {
    chains: &["CNI-FORWARD", "CNI-ISOLATION-STAGE-*"],
    ..NOTHING
};

pub static WEAVE: Footprint = Footprint {
    daemons: &["weaver", "weave-npc"],
    links: &[
        ("vethwe*", "veth"),
        ("vethwedu", "dummy"),
        ("weave", "bridge"),
        ("datapath", "openvswitch"),
        ("vxlan-6784", "vxlan"),
    ],
    chains: &["WEAVE", "WEAVE-*"],
    comments: &["Block non-local access to Weave Net control port"],
    rules: &[
        "-i weave -o weave -j ACCEPT",
        "-i weave ! -o weave -j ACCEPT",
        "-o weave -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
        "-o weave -m state --state NEW -j NFLOG --nflog-group 86",
        "-o weave -j DROP",
        "-i docker0 -o weave -j DROP",
        "! -p esp -m policy --dir out --pol none -m mark --mark 0x20000/0x20000 -j DROP",
    ],
    ipsets: &["weave-*", "weaver-no-masq-local"],
    files: &["/var/lib/weave"],
    ..NOTHING
};

pub static KINDNET: Footprint = Footprint {
    daemons: &["kindnetd"],
    routing: Routing::Direct,
    chains: &["KIND-MASQ-AGENT"],
    tables: &["kindnet-*"],
    files: &["/run/cni-ipam-state"],
    ..NOTHING
};

/// Enough to recognise Cilium. Its BPF programs are for its own cleanup to remove.
pub static CILIUM: Footprint = Footprint {
    daemons: &["cilium-agent"],
    links: &[("cilium_*", "*")],
    chains: &["CILIUM_*"],
    files: &["/run/cilium"],
    ..NOTHING
};

pub static LIQO: Footprint = Footprint {
    daemons: &["liqo-component", "liqo-fabric", "liqonet", "fabric"],
    links: &[("liqo.*", "*")],
    routing: Routing::Liqo,
    tables: &["*-masquerade-bypass", "*-remap-ipmapping-fabric*"],
    ..NOTHING
};

/// Whether `name` is one that `pattern` stands for.
pub fn fits(pattern: &str, name: &str) -> bool {
    let (any_start, rest) = pattern
        .strip_prefix('*')
        .map_or((false, pattern), |rest| (true, rest));
    match (any_start, rest.strip_suffix('*')) {
        (true, Some(middle)) => name.contains(middle),
        (true, None) => name.ends_with(rest),
        (false, Some(start)) => name.starts_with(start),
        (false, None) => name == pattern,
    }
}
