//! The plugin's input, and its records.

use super::*;

const MAPPINGS: usize = 131_072;

fn call(call: &Call, cap: Cap) -> Outcome {
    feed(call, call.conf.to_string(), cap)
}

fn feed(call: &Call, stdin: String, cap: Cap) -> Outcome {
    Running::start(&mut capped(call.command(), cap), stdin).wait()
}

/// Every TCP and UDP port, and then some on one address.
fn mappings(count: usize) -> Vec<Value> {
    let all = (1..=u16::MAX).flat_map(tcp_and_udp);
    all.chain((1..).map(|port| mapping("tcp", NODE, port)))
        .take(count)
        .collect()
}

/// `count` tests of `each` source networks. The last network of each test is the client's.
fn conditions(count: usize, each: usize) -> Vec<String> {
    let values: Vec<_> = (1..each).map(network).chain([CLIENT.to_owned()]).collect();
    vec![format!("ip saddr {{ {} }}", values.join(", ")); count]
}

#[test]
fn a_call_past_a_limit_is_refused() {
    isolated(|| {
        let node = Node::boot();
        let web = node.pod("web").ports([tcp(8080)]).start();
        let bad = node.pod("bad").ports([tcp(8080)]).wire();
        let observe = || {
            (
                node.ruleset(),
                files::tree(files::RECORDS),
                bad.run("ip -4 route"),
            )
        };
        let before = observe();
        let add = || bad.call("ADD");
        let addresses = json!({"ips": vec![json!({"address": "10.0.0.2/24"}); 4097]});
        for (past, words) in [
            (add().ports(mappings(MAPPINGS + 1)), "limit is 131072"),
            (add().set("routes", routes(ROUTES + 1)), "limit is 4096"),
            (add().set("prevResult", addresses), "limit is 4096"),
            (add().set("waitFor", vec!["lo"; 65]), "limit is 64"),
            (add().set("waitSeconds", 3601), "to 3600"),
            (add().set("holdSeconds", 31_536_001), "to 31536000"),
            (
                add().set("conditionsV4", conditions(1025, 1)),
                "limit is 1024 tests",
            ),
            (
                add().set("conditionsV4", conditions(3, 2731)),
                "limit is 8192 values",
            ),
            (
                add().set("conditionsV4", ["x".repeat(MIB)]),
                "not supported",
            ),
        ] {
            expect_refusal(&call(&past, TO_REFUSE), words);
        }
        for (stdin, words) in [
            (padded(add().conf, 16 * MIB + 1), "limit of 16 MiB"),
            (nested(128), "recursion limit"),
            (nested(MIB), "recursion limit"),
        ] {
            expect_refusal(&feed(&add(), stdin, TO_REFUSE), words);
        }
        let mut endless = capped(add().command(), TO_REFUSE);
        let said = endless
            .stdin(File::open("/dev/zero").unwrap())
            .output()
            .unwrap();
        assert!(
            String::from_utf8_lossy(&said.stdout).contains("limit of 16 MiB"),
            "{said:?}"
        );

        assert_eq!(observe(), before);
        node.client.expect(&web, NODE, 8080);
    });
}

#[test]
fn a_pod_may_have_every_port() {
    isolated_for(std::time::Duration::from_secs(900), || {
        let node = Node::boot();
        let media = node.pod("media").ports(mappings(MAPPINGS)).wire();
        call(&media.call("ADD"), TO_WORK).ok();
        for port in [1, 30_000, u16::MAX] {
            node.client.expect_both(&media, NODE, port);
        }
        call(&media.call("DEL"), TO_WORK).ok();
        media.is_forgotten().unwrap();
    });
}

#[test]
fn an_entry_at_every_other_limit_works() {
    isolated(|| {
        let node = Node::boot();
        let web = node.pod("web").ports([tcp(8080)]).wire();
        let deepest: Value = serde_json::from_str(&nested(126)).unwrap();
        let add = (web.call("ADD").set("unknown", deepest))
            .set("routes", routes(ROUTES))
            .set("waitFor", vec!["to-client"; 64])
            .set("waitSeconds", 3600)
            .set("holdSeconds", 31_536_000)
            .set("conditionsV4", conditions(1024, 8));
        let result = feed(&add, padded(&add.conf, 16 * MIB), TO_WORK).ok();
        assert!(result["routes"].as_array().unwrap().len() >= ROUTES);
        assert_eq!(web.run("ip -4 route").matches("mtu 1340").count(), ROUTES);
        node.client.expect(&web, NODE, 8080);
        call(&add.env("CNI_COMMAND", "CHECK"), TO_WORK).ok();
        call(&web.call("DEL"), TO_WORK).ok();
        web.is_forgotten().unwrap();
    });
}

#[test]
fn an_endless_record_does_not_hold_up_a_del() {
    isolated(|| {
        let node = Node::boot();
        let web = node.pod("web").ports([tcp(8080)]).start();
        let record = files::tree(files::RECORDS).remove(0);
        each_endless_file(&record, "limit of 32 MiB", |words| {
            let deleted = call(&web.call("DEL").env("CNI_PATH", isolate::BIN), TO_REFUSE);
            assert!(
                deleted.success() && deleted.stderr.contains(words),
                "{deleted}"
            );
            web.is_forgotten().unwrap();
            web.add();
        });
    });
}
