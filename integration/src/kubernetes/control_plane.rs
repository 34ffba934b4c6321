//! etcd, the API server, the controllers and the scheduler, in the caller's own namespaces.

use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::{env, thread};

use anyhow::{Result, ensure};
use berth_tests::agent::{http, http_get};
use berth_tests::isolate::PATH;
use berth_tests::{Outcome, ROUTER, Running, eventually_within, files};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{KUBECONFIG, PROGRAMS, SERVICE_CIDR};
use crate::SLOW;
use crate::machine::report_log;
use crate::machine::root::uuid;

/// The API server makes its own certificate here, and signs service accounts with the same key.
const CERTIFICATES: &str = "/run/rig/shared/pki";
const STATE: &str = "/run/rig/control-plane";
/// Of `kubectl proxy`, which makes polling cheap.
const PROXY_PORT: u16 = 8001;
/// Carries the administrator's kubeconfig into the VM.
const HANDED_OVER: &str = "BERTH_VM_KUBECONFIG";
const API_SERVER: &str = "kube-apiserver";

pub struct ControlPlane {
    daemons: Mutex<Vec<(&'static str, Running)>>,
}

impl ControlPlane {
    /// Starts it on a [`Lan`](crate::Lan)'s own address, with more `flags` for the API server.
    pub fn start(flags: &[String]) -> Self {
        let plane = Self::start_api(flags);
        let common = format!("--kubeconfig={KUBECONFIG} --leader-elect=false --secure-port=0");
        plane.spawn("kube-scheduler", &common);
        plane.spawn(
            "kube-controller-manager",
            &format!(
                "{common} --service-account-private-key-file={CERTIFICATES}/apiserver.key
                 --root-ca-file={CERTIFICATES}/apiserver.crt --flex-volume-plugin-dir={STATE}/volumes"
            ),
        );
        plane
    }

    /// etcd and the API server alone, so that objects stay as they are written.
    pub fn start_api(flags: &[String]) -> Self {
        assert!(
            Path::new(PROGRAMS).exists(),
            "no Kubernetes: run `scripts/tools kubernetes`"
        );
        write_credentials();
        let key = format!("{CERTIFICATES}/apiserver.key");
        let plane = Self {
            daemons: Mutex::default(),
        };
        plane.spawn(
            "etcd",
            &format!("--data-dir={STATE}/etcd --unsafe-no-fsync"),
        );
        plane.spawn(
            API_SERVER,
            &format!(
                "--etcd-servers=http://127.0.0.1:2379 --advertise-address={ROUTER}
                 --external-hostname={ROUTER} --service-cluster-ip-range={SERVICE_CIDR}
                 --cert-dir={CERTIFICATES} --token-auth-file={STATE}/tokens.csv
                 --authorization-mode=RBAC --allow-privileged
                 --service-account-issuer=https://kubernetes.default.svc
                 --service-account-key-file={key} --service-account-signing-key-file={key}
                 --kubelet-preferred-address-types=InternalIP {}",
                flags.join(" ")
            ),
        );
        eventually_within(SLOW, || Ok(Path::new(&key).metadata()?));
        plane.spawn(
            "kubectl",
            &format!("proxy --address={ROUTER} --port={PROXY_PORT} --accept-hosts={ROUTER}"),
        );
        eventually_within(SLOW, || plane.fetch("/readyz"));
        plane
    }

    /// The environment variable with which [`ControlPlane::join`] finds it.
    pub fn hand_over(&self) -> (&'static str, String) {
        (HANDED_OVER, self.kubectl("config view --raw --flatten"))
    }

    /// In the VM: the one that runs outside.
    pub fn join() -> Self {
        files::write(
            KUBECONFIG,
            env::var(HANDED_OVER).expect("a control plane outside the VM"),
        );
        Self {
            daemons: Mutex::default(),
        }
    }

    /// A program with the administrator's kubeconfig: one of Kubernetes' by name, or any by path.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", format!("{PROGRAMS}:{PATH}"));
        command.env("HOME", STATE).env("KUBECONFIG", KUBECONFIG);
        command
    }

    /// Runs a command line, split at spaces, with that kubeconfig.
    pub fn try_run(&self, line: &str, stdin: &str) -> Outcome {
        let mut words = line.split_whitespace();
        let mut command = self.command(words.next().expect("a program"));
        Running::start(command.args(words), stdin).wait()
    }

    /// Requires that `kubectl WORDS` succeeds, and returns what it printed.
    #[track_caller]
    pub fn kubectl(&self, words: &str) -> String {
        self.try_run(&format!("kubectl {words}"), "").text()
    }

    /// The same for helm.
    #[track_caller]
    pub fn helm(&self, words: &str) -> String {
        self.try_run(&format!("helm {words}"), "").text()
    }

    /// Creates or updates an object.
    #[track_caller]
    pub fn apply(&self, object: &Value) {
        let apply = "kubectl apply --server-side --force-conflicts --validate=false --filename -";
        self.try_run(apply, &object.to_string()).text();
    }

    /// The object at an API path, such as `/api/v1/nodes/n1`. Cheap enough to poll.
    pub fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.fetch(path)?)?)
    }

    /// Sends `POST`, `DELETE`, or `PATCH` as a merge patch. Much cheaper than kubectl.
    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: &Value) {
        let kind = if method == "PATCH" {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let sent = http(
            &proxy_address(),
            method,
            path,
            Some((kind, &body.to_string())),
        );
        let (code, answer) = sent.expect("asking the API server");
        assert!(
            (200..300).contains(&code),
            "{method} {path} gave {code}: {answer}"
        );
    }

    /// A condition of the object at `path`, if its status is `True`.
    pub fn condition(&self, path: &str, kind: &str) -> Result<Value> {
        let object = self.get(path)?;
        let mut conditions = object["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten();
        let found = conditions.find(|condition| condition["type"] == kind);
        let found = found.cloned().unwrap_or_default();
        ensure!(
            found["status"] == "True",
            "{path} is not {kind}: {}",
            object["status"]
        );
        Ok(found)
    }

    /// Freezes the API server, so that requests hang, or lets it go on.
    pub fn freeze(&self, frozen: bool) {
        let signal = if frozen {
            Signal::SIGSTOP
        } else {
            Signal::SIGCONT
        };
        let mut daemons = self.daemons.lock().expect("the list of daemons");
        for (_, daemon) in daemons.iter_mut().filter(|(name, _)| *name == API_SERVER) {
            daemon.signal(signal);
        }
    }

    fn fetch(&self, path: &str) -> Result<String> {
        let (code, body) = http_get(&proxy_address(), path)?;
        ensure!(code == 200, "{path} gave {code}: {body}");
        Ok(body)
    }

    fn spawn(&self, program: &'static str, flags: &str) {
        let daemon = Running::start(self.command(program).args(flags.split_whitespace()), "");
        self.daemons
            .lock()
            .expect("the list of daemons")
            .push((program, daemon));
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        if thread::panicking() {
            for (name, daemon) in self
                .daemons
                .get_mut()
                .unwrap_or_else(PoisonError::into_inner)
            {
                report_log(name, &daemon.log());
            }
        }
    }
}

/// Where plain HTTP reaches the API as its administrator.
pub fn proxy_address() -> String {
    format!("{ROUTER}:{PROXY_PORT}")
}

/// Every component is the administrator; pods get service accounts, under RBAC.
fn write_credentials() {
    let token = uuid().expect("making a token");
    let token = token.trim();
    files::write(
        format!("{STATE}/tokens.csv"),
        format!("{token},admin,admin,system:masters\n"),
    );
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": {
            "server": format!("https://{ROUTER}:6443"),
            "certificate-authority": format!("{CERTIFICATES}/apiserver.crt"),
        }}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
    });
    files::write(KUBECONFIG, kubeconfig.to_string());
}
