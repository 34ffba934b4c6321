//! What the fabrics leave in a namespace, as `ip` and `nft` show it.

use std::process::Command;

use anyhow::ensure;
use berth_tests::{Host, Running, eventually};

/// What a host holds of the fabrics', without the numbers that the kernel hands out.
pub fn holdings(host: &Host) -> Vec<String> {
    let script = r#"
        for family in -4 -6; do
            ip $family rule | grep '^97:'
            ip $family route show table all | grep -E 'table 16[0-9]{8}|berth' | grep -v 'proto kernel'
            ip $family -o addr | grep berth | grep -v fe80 | cut -d: -f2-
            ip $family neigh show nud permanent | grep berth
        done
        ip -d -o link | grep berth | cut -d: -f2-
        bridge fdb | grep berth
        grep . /proc/sys/net/ipv4/conf/*berth*/rp_filter /proc/sys/net/ipv4/conf/*berth*/forwarding
        for table in berth_fabric berth_gateway; do nft list table inet $table; done
        for save in iptables-nft-save ip6tables-nft-save iptables-legacy-save 'nft list ruleset'; do
            $save | grep 'berth fabric'
        done"#;
    let listed = host.try_run(&["sh", "-c", script], "").stdout;
    let mut lines: Vec<_> = listed.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

/// Hears every change to a host's links, addresses, routes, rules, fixed neighbours and nftables.
pub struct Witness<'a> {
    host: &'a Host,
    monitors: [Running; 2],
}

impl<'a> Witness<'a> {
    pub fn start(host: &'a Host) -> Self {
        let start = |line: &str| {
            let mut command = Command::new("stdbuf");
            host.enter(|| Running::start(command.arg("-oL").args(line.split(' ')), ""))
        };
        let monitors = ["ip -o monitor link address route rule neigh", "nft monitor"].map(start);
        let witness = Self { host, monitors };
        witness.catch_up("start");
        witness
    }

    /// Makes changes of its own until both monitors have shown one.
    fn catch_up(&self, mark: &str) {
        let rule = format!("iif witness-{mark} table 7");
        eventually(|| {
            self.host.ip(&format!("rule add {rule}; rule del {rule}"));
            self.host.nft(&format!(
                "add table ip witness-{mark}; delete table ip witness-{mark}"
            ));
            let heard = |monitor: &Running| monitor.log().contains(&format!("witness-{mark}"));
            ensure!(self.monitors.iter().all(heard), "the monitors are silent");
            Ok(())
        });
    }

    /// The changes to what the fabrics hold.
    pub fn changes(self) -> Vec<String> {
        self.catch_up("end");
        let log = self.monitors.each_ref().map(Running::log).concat();
        let is_ours = |line: &&str| {
            ["cniberth", "berthgw", "berth_", "proto 96", "proto 97"]
                .iter()
                .any(|word| line.contains(word))
                && !line.contains("NOARP")
        };
        log.lines().filter(is_ours).map(str::to_owned).collect()
    }
}
