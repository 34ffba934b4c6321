//! What an agent's own token may do. Each write is a dry run.

use serde_json::json;

use super::*;

pub fn is_confined(cluster: &Kubernetes, own: &Worker, other: &Worker, taint: &str) {
    scenario("RBAC and the admission policy");
    let api = &cluster.api;
    let checked = api.kubectl("get validatingadmissionpolicies --output jsonpath={..typeChecking}");
    assert_eq!(
        checked, "{} {}",
        "the API server warns of the policies' expressions"
    );
    let bound = format!(
        "--bound-object-kind=Pod --bound-object-name={}",
        agent_pod(cluster, own)
    );
    let [token, unbound] = [&bound, ""]
        .map(|flags| api.kubectl(&format!("create token berth-agent -n {NAMESPACE} {flags}")));
    let kubectl = |token: &str, words: &str, stdin: &str| {
        api.try_run(&format!("kubectl --token={} {words}", token.trim()), stdin)
    };
    let refused = |outcome: Outcome, why: &str| {
        assert!(
            !outcome.success() && outcome.stderr.contains(why),
            "not refused with {why:?}: {outcome}"
        );
    };

    kubectl(&token, "get pods -n default", "").text();
    for words in [
        "get pods -n kube-system".to_owned(),
        format!("get secrets -n {NAMESPACE}"),
        format!("delete --raw {}?dryRun=All", own.path()),
        format!(
            "delete --raw /api/v1/namespaces/default/pods/{}?dryRun=All",
            web_name(own)
        ),
    ] {
        refused(kubectl(&token, &words, ""), "cannot");
    }

    // kubectl reads an object before it patches it, which the agent has no need to.
    api.kubectl("create clusterrole reader --verb=get --resource=nodes,nodes/status");
    api.kubectl(
        "create clusterrolebinding reader --clusterrole=reader --group=system:serviceaccounts",
    );
    let patch = |token: &str, target: &str, body: &Value| {
        kubectl(
            token,
            &format!("patch node {target} --dry-run=server --patch {body}"),
            "",
        )
    };
    api.kubectl(&format!(
        "taint node {} example.com/theirs:PreferNoSchedule",
        own.name
    ));
    let (node, status) = (
        own.name.clone(),
        format!("{} --subresource=status", own.name),
    );
    let ours = json!({"metadata": {"annotations": {"berth.cni/sources": "{}"}}});
    let condition = |kind| json!({"status": {"conditions": [{"type": kind, "status": "False"}]}});
    let add_taint = |key| {
        json!({"spec": {"taints": [
            {"key": "example.com/theirs", "effect": "PreferNoSchedule"}, {"key": key, "effect": "NoSchedule"},
        ]}})
    };
    patch(&token, &status, &ours).text();
    patch(&token, &status, &condition("BerthReady")).text();
    let kubelets = "volumes.kubernetes.io/controller-managed-attach-detach";
    let deletion = json!({"status": {"conditions": [{"type": "Ready", "$patch": "delete"}]}});
    for (token, target, body, why) in [
        (
            &token,
            &other.name,
            ours.clone(),
            "only the Node that it runs on",
        ),
        (&unbound, &node, ours, "only the Node that it runs on"),
        (
            &token,
            &node,
            json!({"metadata": {"annotations": {"example.com/x": "y"}}}),
            "only annotations under",
        ),
        (
            &token,
            &status,
            json!({"metadata": {"annotations": {kubelets: "false"}}}),
            "only annotations under",
        ),
        (
            &token,
            &node,
            json!({"metadata": {"labels": {"berth.cni/mode": "manage"}}}),
            "labels",
        ),
        (
            &token,
            &status,
            json!({"metadata": {"labels": {"kubernetes.io/os": null}}}),
            "labels",
        ),
        (
            &token,
            &node,
            json!({"metadata": {"finalizers": ["berth.cni/hold"]}}),
            "finalizers",
        ),
        (
            &token,
            &node,
            add_taint(taint),
            "only remove its start-up taint",
        ),
        (
            &token,
            &node,
            json!({"spec": {"taints": []}}),
            "only remove its start-up taint",
        ),
        (
            &token,
            &node,
            json!({"spec": {"unschedulable": true}}),
            "the rest of",
        ),
        (
            &token,
            &status,
            json!({"status": {"capacity": {"pods": "1"}}}),
            "the rest of",
        ),
        (
            &token,
            &status,
            condition("Ready"),
            "only the BerthReady condition",
        ),
        (&token, &status, deletion, "only the BerthReady condition"),
    ] {
        refused(patch(token, target, &body), why);
    }
    api.kubectl(&format!("taint node {} example.com/theirs-", own.name));

    let post = |about: &Worker, component: &str| {
        let event = json!({
            "apiVersion": "v1", "kind": "Event", "metadata": {"name": "x"},
            "involvedObject": {"kind": "Node", "name": about.name},
            "source": {"component": component, "host": own.name},
        });
        kubectl(
            &token,
            "create --raw /api/v1/namespaces/default/events?dryRun=All -f -",
            &event.to_string(),
        )
    };
    post(own, "berth-agent").text();
    refused(post(other, "berth-agent"), "only in its own name");
    refused(post(own, "kubelet"), "only in its own name");
}
