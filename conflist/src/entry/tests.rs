use std::time::Duration;

use serde_json::json;

use super::*;

fn refusal(entry: Value) -> String {
    Entry::parse(&entry).unwrap_err().to_string()
}

fn conditions(words: Value) -> Vec<Condition> {
    let entry = Entry::parse(&json!({ "conditionsV4": words })).unwrap();
    entry.policy.conditions_v4
}

#[test]
fn keys_match_in_any_case_and_null_is_absent() {
    let entry =
        json!({"MASQALL": true, "snat": null, "HoldSeconds": 0, "waitseconds": 0.5, "other": 1});
    let entry = Entry::parse(&entry).unwrap();
    assert_eq!(entry.policy.masquerade, Masquerade::All);
    assert_eq!(entry.gate.hold, None);
    assert_eq!(entry.gate.wait, Duration::from_millis(500));
}

#[test]
fn masq_all_needs_snat() {
    let entry = Entry::parse(&json!({"masqAll": true, "snat": false})).unwrap();
    assert_eq!(entry.policy.masquerade, Masquerade::None);
}

#[test]
fn refusals_name_the_key_and_the_value() {
    for (entry, start) in [
        (json!({"snat": "yes"}), r#"snat is "yes""#),
        (json!({"markMasqBit": 32}), "markMasqBit is 32"),
        (json!({"backend": "ebpf"}), r#"backend is "ebpf""#),
        (json!({"primary": "flanel"}), r#"primary is "flanel""#),
        (json!({"waitSeconds": -1}), "waitSeconds is -1"),
        (json!({"waitFor": ["a", "b/c"]}), r#"waitFor[1] is "b/c""#),
        (json!({"routes": [{}]}), "routes[0].dst is missing"),
        (
            json!({"routes": [{"dst": "10.0.0.1/8"}]}),
            r#"routes[0].dst is "10.0.0.1/8""#,
        ),
        (
            json!({"routes": [{"dst": "10.0.0.0/8", "via": "x"}]}),
            r#"routes[0].via is "x""#,
        ),
        (
            json!({"routes": [{"dst": "::/0", "gw": "10.0.0.1"}]}),
            r#"routes[0].gw is "10.0.0.1""#,
        ),
        (
            json!({"conditionsV4": ["-m", "mark"]}),
            r#"conditionsV4 is ["-m","mark"]"#,
        ),
        (
            json!({"conditionsV6": ["-s", "10.0.0.1"]}),
            r#"conditionsV6 is ["-s","10.0.0.1"]"#,
        ),
    ] {
        let message = refusal(entry);
        assert!(message.starts_with(start), "{message}");
    }
}

#[test]
fn both_syntaxes_give_the_same_conditions() {
    for (iptables, nftables) in [
        (
            json!(["!", "-d", "192.0.2.0/24"]),
            json!(["ip", "daddr", "!=", "192.0.2.0/24"]),
        ),
        (
            json!(["-s", "10.0.0.1,10.1.2.3/255.255.0.0"]),
            json!(["ip saddr {10.0.0.1,10.1.0.0/16}"]),
        ),
        (
            json!(["--in-interface=eth+"]),
            json!(["meta", "iifname", "\"eth*\""]),
        ),
        (
            json!(["!", "-i", "lo", "--src", "10.0.0.1"]),
            json!(["iif ne lo ip saddr == 10.0.0.1"]),
        ),
    ] {
        let parsed = conditions(iptables);
        assert!(!parsed.is_empty());
        assert_eq!(parsed, conditions(nftables));
    }
}

#[test]
fn mappings_take_containerds_spelling() {
    let args = json!({"portMappings": [{"HostPort": 1, "ContainerPort": 2, "Protocol": "UDP", "HostIP": ""}]});
    let wanted = Mapping {
        host_port: 1,
        container_port: 2,
        protocol: Protocol::Udp,
        host_ip: None,
    };
    assert_eq!(mappings(&args).unwrap(), [wanted]);
}

#[test]
fn random_condition_words_never_panic_and_what_parses_can_be_stored() {
    let words = [
        "!",
        "-s",
        "-d",
        "-i",
        "--src=",
        "ip",
        "ip6",
        "meta",
        "saddr",
        "daddr",
        "iifname",
        "!=",
        "{",
        "}",
        ",",
        "10.0.0.0/8",
        "10.0.0.0/33",
        "::1",
        "eth+",
        "\"é*\"",
        "*",
        "",
        " ",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..20_000 {
        let picked: Vec<_> = (0..random.usize(1..6))
            .map(|_| random.choice(words))
            .collect();
        match Entry::parse(&json!({ "conditionsV4": picked })) {
            Ok(entry) => {
                accepted += entry.policy.conditions_v4.len();
                let stored: Policy = serde_json::from_value(json!(entry.policy)).unwrap();
                assert_eq!(stored, entry.policy);
            }
            Err(error) => assert_eq!(error.key, "conditionsV4"),
        }
    }
    assert!(accepted > 0);
}
