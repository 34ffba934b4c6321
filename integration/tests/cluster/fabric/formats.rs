//! A fabric as format 1 left it. Agents of two releases meet in an upgrade, so both ends must match.

use berth_tests::files::{self, frozen};

use super::*;

/// An annotation's content, without what differs from run to run.
fn timeless(annotations: &Value, name: &str) -> Value {
    let text = annotations[name].as_str().unwrap_or("{}");
    let mut content: Value = serde_json::from_str(text).unwrap();
    for key in ["bootId", "agent"] {
        content[key] = Value::Null;
    }
    content
}

#[test]
fn a_fabric_of_format_1_carries_on() {
    isolated_cluster(SLOW * 3, || {
        let world = World::start(Kind::Flannel, 2);
        let (api, node) = (&world.lab.api, &world.lab.nodes[0]);
        let boot_id = node.exec("cat /proc/sys/kernel/random/boot_id").text();
        for (folder, target) in [("run", files::STATE_DIR), ("cache", "/var/cache/berth")] {
            files::thaw(
                &format!("1/fabric/{folder}"),
                node.file(target),
                boot_id.trim(),
            );
        }
        node.nft(&frozen("1/fabric/node.nft"));
        world.milan.pod.nft(&frozen("1/fabric/gateway.nft"));
        let expect_objects = |host: &Host, sample: &str| {
            eventually(|| {
                let held = holdings(host).join("\n");
                for line in frozen(sample).lines() {
                    ensure!(held.contains(line), "no {line:?} in:\n{held}");
                }
                Ok(())
            });
        };

        // With no API server, the files alone say that the mode is manage and what to build.
        api.kubectl("label node n1 berth.cni/mode=manage");
        api.freeze(true);
        world.lab.start_agents(&world.lab.config(&[MILAN]));
        expect_objects(node, "1/fabric/node.txt");
        api.freeze(false);
        world.expect_traffic(&world.milan);
        expect_objects(&world.milan.pod, "1/fabric/gateway.txt");

        let then: Value = serde_json::from_str(&frozen("1/annotations.json")).unwrap();
        eventually(|| {
            let now = &api.get("/api/v1/nodes/n1")?["metadata"]["annotations"];
            for name in ["berth.cni/sources", "berth.cni/status", "berth.cni/fabric"] {
                let (now, then) = (timeless(now, name), timeless(&then, name));
                ensure!(now == then, "{name} was {then}, and is {now}");
            }
            Ok(())
        });
    });
}
