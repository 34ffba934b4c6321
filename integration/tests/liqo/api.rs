//! The API server, as its administrator reaches it from the VM. kubectl is too slow there.

use berth_integration::kubernetes::proxy_address;
use berth_tests::agent::http;
use serde_json::Value;

pub const GROUP: &str = "networking.liqo.io";
pub const LIQO: &str = "/apis/networking.liqo.io/v1beta1";

#[track_caller]
pub fn get(path: &str) -> Value {
    call("GET", path, "json", &Value::Null)
}

#[track_caller]
pub fn list(path: &str) -> Vec<Value> {
    serde_json::from_value(get(path)["items"].take()).expect("a list")
}

#[track_caller]
pub fn post(path: &str, object: &Value) -> Value {
    call("POST", path, "json", object)
}

#[track_caller]
pub fn patch(path: &str, change: &Value) {
    call("PATCH", path, "merge-patch+json", change);
}

/// Creates or updates an object of the collection at `path`.
#[track_caller]
pub fn apply(path: &str, object: &Value) {
    let name = text(&object["metadata"]["name"]);
    let path = format!("{path}/{name}?fieldManager=lab&force=true");
    call("PATCH", &path, "apply-patch+yaml", object);
}

#[track_caller]
pub fn delete(path: &str) {
    call("DELETE", path, "json", &Value::Null);
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}

#[track_caller]
fn call(method: &str, path: &str, kind: &str, body: &Value) -> Value {
    let body = if body.is_null() {
        String::new()
    } else {
        body.to_string()
    };
    let content = (&*format!("application/{kind}"), &*body);
    let (code, answer) = http(&proxy_address(), method, path, Some(content)).expect("an answer");
    assert!(code < 300, "{method} {path} gave {code}: {answer}");
    serde_json::from_str(&answer).expect("JSON")
}
