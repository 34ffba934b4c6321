use serde_json::json;

use super::*;

const FULL: &str = "\
mode: observe
targets:
  - name: gateway
    address: 10.244.1.7
    probe: tcp:8083
  - name: vpn
    pods: {namespace: vpn, selector: app=gateway}
routes:
  - {dst: 10.71.0.0/16, mtu: 1340}
hostPorts: true
";

fn parse(text: &str) -> Result<Config, String> {
    Config::parse(Path::new("config.yaml"), text).map_err(|error| error.to_string())
}

#[test]
fn reads_every_key() {
    let config = parse(FULL).unwrap();
    let targets = config.targets.unwrap();
    assert_eq!((config.mode, config.host_ports), (Mode::Observe, true));
    assert_eq!(config.routes[0].mtu, Some(1340));
    assert_eq!(
        targets[0].destination,
        Destination::Address([10, 244, 1, 7].into())
    );
    assert_eq!(
        (targets[0].probe, targets[1].probe),
        (Probe::Tcp(8083), Probe::Icmp)
    );
}

#[test]
fn reads_files_as_people_save_them() {
    for text in [
        format!("\u{feff}{FULL}"),
        format!("\u{feff}{}", FULL.replace('\n', "\r\n")),
        format!("---\n{}", FULL.trim_end()),
        FULL.replace("observe", "Observe").replace("tcp", "TCP"),
    ] {
        assert_eq!(parse(&text), parse(FULL), "{text:?}");
    }
    for text in ["", "# nothing yet\n", "{}", "targets:\nroutes:\n"] {
        assert_eq!(parse(text), Ok(Config::default()), "{text:?}");
    }
}

#[test]
fn a_refusal_names_file_line_and_cause() {
    for (good, bad, line, cause) in [
        ("observe", "watch", 1, "\"watch\""),
        (" observe", "", 1, ""),
        ("10.244.1.7", "10.244.1.999", 4, "10.244.1.999"),
        ("10.244.1.7", "0.0.0.0", 4, "0.0.0.0"),
        ("tcp:8083", "tcp:0", 5, "tcp:0"),
        ("tcp:8083", "udp:53", 5, "udp:53"),
        ("probe", "prob", 5, "prob"),
        ("name: vpn", "name: gateway", 3, "two targets"),
        ("name: vpn", "name: \"a\\nb\"", 6, "a\\nb"),
        (
            "pods: {namespace: vpn, selector: app=gateway}",
            "probe: icmp",
            6,
            "exactly one",
        ),
        ("10.71.0.0/16", "10.71.0.1/16", 9, "host bits"),
        ("1340}", "1340}\n  - {dst: 10.71.0.0/16}", 9, "same dst"),
        ("hostPorts", "hostports", 10, "hostPorts"),
        ("hostPorts: true", "mode: remove", 10, "mode"),
        ("hostPorts: true", "hostPorts: [", 10, ""),
    ] {
        let error = parse(&FULL.replace(good, bad)).unwrap_err();
        let place = format!("line {line},");
        let right = error.starts_with("config.yaml: ") && error.contains(&place);
        assert!(right && error.contains(cause), "{bad:?}: {error}");
    }
}

#[test]
fn limits_are_stated() {
    let target = |n| json!({"name": format!("t{n}"), "address": "10.0.0.1"});
    let config = |count| json!({"targets": (0..count).map(target).collect::<Vec<_>>()}).to_string();
    assert!(parse(&config(MAX_TARGETS)).is_ok());
    assert!(
        parse(&config(MAX_TARGETS + 1))
            .unwrap_err()
            .contains("64 targets")
    );
    assert!(parse(&format!("routes: {}", "[".repeat(100_000))).is_err());
}

#[test]
fn damaged_text_is_refused_with_a_line_or_yields_valid_settings() {
    let pieces = [
        ":", "- ", "\n", "{", "]", "\"", "&a ", "*a", "!", "\t", "\0", "é", "---\n", "~",
    ];
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..1500 {
        let mut text: Vec<String> = FULL.chars().map(String::from).collect();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..text.len());
            text[at] = random
                .choice(pieces)
                .filter(|_| random.bool())
                .unwrap_or_default()
                .into();
        }
        match parse(&text.concat()) {
            Ok(config) => {
                let mut names = config.targets.iter().flatten().map(|target| &target.name);
                assert!(names.all(|name| !name.is_empty() && !name.contains(['"', '\n', '\0'])));
            }
            Err(error) => assert!(error.contains("line "), "{:?}: {error}", text.concat()),
        }
    }
}
