//! What the kernel, its tools and the primaries' daemons say.

use berth_agent::firewall::{self, Backend, Family, Hook, Packet, Table, TableId, Tracer, portmap};
use berth_agent::host::processes::Process;
use berth_agent::host::sockets;
use berth_dataplane::http;
use berth_dataplane::netlink::{self, conntrack, nft};
use berth_dataplane::primary::Lease;

use crate::Parser;

pub const PARSERS: &[Parser] = &[
    iptables,
    nftables,
    subnet_env,
    http_reply,
    set_elements,
    flow,
    socket_line,
    command_line,
];

fn iptables(input: &[u8]) -> Option<()> {
    let text = String::from_utf8_lossy(input);
    let id = TableId::new(Backend::IptablesNft, Family::Ip, "nat");
    let table = firewall::parse_iptables(&id, &text);
    // A rule is deleted by its text.
    assert!(table.rules().all(|(_, rule)| text.contains(&rule.text)));

    let edits = portmap::removal(&table).into_iter();
    let edits = Vec::from_iter(edits.map(|edit| (id.clone(), edit)));
    let cleared = table.after(&Vec::from_iter(&edits));
    assert_eq!(portmap::removal(&cleared), []);
    judge(table)
}

fn nftables(input: &[u8]) -> Option<()> {
    let text = String::from_utf8_lossy(input);
    let id = TableId::new(Backend::Nftables, Family::Ip, portmap::TABLE);
    // The plain listing follows the JSON one.
    judge(firewall::parse_nftables(&id, &text, &text).ok()?)
}

/// Asks of a table what the agent and `doctor` ask.
fn judge(table: Table) -> Option<()> {
    for container in portmap::containers(&table) {
        let mut targets = container.ports.iter().map(|port| port.target.ip());
        assert!(targets.all(|target| container.targets.contains(&target)));
    }
    let has_rules = table.rules().next().is_some();
    let tracer = Tracer::new([&table]);
    let packet = Packet::tcp([192, 0, 2, 1].into(), 8080);
    for hook in [Hook::Prerouting, Hook::Forward] {
        let is_certain = tracer.certain_drop(hook, &packet).is_some();
        assert!(!is_certain || tracer.possible_drop(hook, &packet).is_some());
    }
    has_rules.then_some(())
}

fn subnet_env(input: &[u8]) -> Option<()> {
    let text = String::from_utf8_lossy(input);
    let lease = Lease::parse(&text);
    assert_eq!(Lease::parse(&text.replace('\n', "\r\n")), lease);
    (lease != Lease::default()).then_some(())
}

/// However a reply is cut into packets, it gives the same code.
fn http_reply(input: &[u8]) -> Option<()> {
    let whole = http::parse(input, true).ok()??;
    assert!(input.ends_with(&whole.body));
    for cut in (0..input.len()).step_by(7) {
        let early = http::parse(&input[..cut], false).expect("the start of a good reply");
        assert!(early.is_none_or(|early| early.code == whole.code));
    }
    Some(())
}

fn set_elements(input: &[u8]) -> Option<()> {
    let sizes = netlink::attributes(input).map(|(_, value)| 4 + value.len());
    assert!(sizes.sum::<usize>() <= input.len());
    let elements = nft::read_elements(input)?;
    let mut comments = elements.iter().flat_map(|(_, element)| &element.comment);
    assert!(comments.all(|comment| !comment.contains('\0')));
    (!elements.is_empty()).then_some(())
}

fn flow(input: &[u8]) -> Option<()> {
    conntrack::Flow::parse(input).map(drop)
}

fn socket_line(input: &[u8]) -> Option<()> {
    let listener = sockets::parse("tcp", "0A", &String::from_utf8_lossy(input))?;
    assert_eq!(listener.address.ip(), listener.address.ip().to_canonical());
    Some(())
}

fn command_line(input: &[u8]) -> Option<()> {
    let process = Process::new(0, &String::from_utf8_lossy(input))?;
    assert!(!process.name.contains(['/', ' ', '\0']));
    process.flag("cluster-cidr").map(drop)
}
