//! A stand-in for Liqo 1.0's two tunnel programs. It builds real Geneve links from the objects,
//! and has their habits: it acts only when an object changes, and never changes a link's id.

use std::collections::HashMap;

use berth_tests::Host;
use serde_json::{Value, json};

use crate::api::{self, LIQO, text};

pub const PORT: u16 = 6091;
const GATEWAYS: &str = "/api/v1/pods?labelSelector=networking.liqo.io/component%3Dgateway,networking.liqo.io/active%3Dtrue";

#[derive(Clone)]
pub enum Role {
    Fabric,
    Gateway { name: String, namespace: String },
}

pub struct StandIn {
    host: Host,
    node: String,
    role: Role,
    /// The version of each object that has been acted on.
    done: HashMap<String, String>,
}

impl StandIn {
    pub fn new(host: &Host, node: &str, role: Role) -> Self {
        Self {
            host: host.clone(),
            node: node.to_owned(),
            role,
            done: HashMap::new(),
        }
    }

    pub fn turn(&mut self) {
        match self.role.clone() {
            Role::Fabric => {
                self.on_change(GATEWAYS, Self::publish_source);
                self.on_change(&format!("{LIQO}/internalfabrics"), Self::link_to_gateway);
            }
            Role::Gateway { name, namespace } => {
                let fabric = format!("{LIQO}/namespaces/{namespace}/internalfabrics/{name}");
                self.on_change(&format!("{LIQO}/internalnodes"), |this, node| {
                    this.link_to_node(&api::get(&fabric), node);
                });
            }
        }
    }

    fn on_change(&mut self, path: &str, act: impl Fn(&Self, &Value)) {
        for object in api::list(path) {
            let [uid, version] =
                ["uid", "resourceVersion"].map(|key| text(&object["metadata"][key]));
            if self
                .done
                .insert(uid.to_owned(), version.to_owned())
                .as_deref()
                != Some(version)
            {
                act(self, &object);
            }
        }
    }

    /// Asks the kernel once, and takes whatever route there is.
    fn publish_source(&self, gateway: &Value) {
        let route = self
            .host
            .show(&format!("route get {}", text(&gateway["status"]["podIP"])));
        let change = json!({"status": {"nodeIP": {self.side(&gateway["spec"]["nodeName"]): route[0]["prefsrc"]}}});
        api::patch(
            &format!("{LIQO}/internalnodes/{}/status", self.node),
            &change,
        );
    }

    fn link_to_gateway(&self, fabric: &Value) {
        let node = api::get(&format!("{LIQO}/internalnodes/{}", self.node));
        let (link, address) = (
            &fabric["spec"]["interface"]["node"]["name"],
            &node["spec"]["interface"]["node"]["ip"],
        );
        self.ensure(
            fabric,
            &node,
            [link, address, &fabric["spec"]["gatewayIP"]].map(text),
        );
    }

    fn link_to_node(&self, fabric: &Value, node: &Value) {
        let remote = &node["status"]["nodeIP"][self.side(&node["metadata"]["name"])];
        let (link, address) = (
            &node["spec"]["interface"]["gateway"]["name"],
            &fabric["spec"]["interface"]["gateway"]["ip"],
        );
        if !remote.is_null() {
            self.ensure(fabric, node, [link, address, remote].map(text));
        }
    }

    fn side(&self, other: &Value) -> &'static str {
        if text(other) == self.node {
            "local"
        } else {
            "remote"
        }
    }

    fn ensure(&self, fabric: &Value, node: &Value, [link, address, remote]: [&str; 3]) {
        let found = self.host.show(&format!("-details link show {link}"));
        let mut commands = String::new();
        if found[0]["linkinfo"]["info_data"]["remote"] != remote {
            let [namespace, name] = ["namespace", "name"].map(|key| text(&fabric["metadata"][key]));
            let node = text(&node["metadata"]["name"]);
            let tunnel = api::get(&format!(
                "{LIQO}/namespaces/{namespace}/genevetunnels/{name}-{node}"
            ));
            let (id, mtu) = (&tunnel["spec"]["id"], &fabric["spec"]["mtu"]);
            if !found[0].is_null() {
                commands += &format!("link del {link};");
            }
            commands += &format!(
                "link add {link} mtu {mtu} type geneve id {id} remote {remote} dstport {PORT};"
            );
        }
        self.host.ip(&format!(
            "{commands} link set {link} up; addr replace {address}/32 dev {link}"
        ));
    }
}
