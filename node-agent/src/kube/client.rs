//! Reaching the API server, and being patient with it.

use std::error::Error;
use std::fmt::Debug;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use kube::Api;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde::de::DeserializeOwned;

/// Short, because a connection begun before kube-proxy has its rules never completes.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

pub const NOT_FOUND: u16 = 404;
pub const CONFLICT: u16 = 409;

/// Which cluster a command talks to.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Access {
    /// With --cluster: the kubeconfig [default: $KUBECONFIG, ~/.kube/config, or the pod's own account]
    #[arg(long, value_name = "FILE", requires = "cluster")]
    kubeconfig: Option<PathBuf>,

    /// With --cluster: the kubeconfig's context
    #[arg(long, value_name = "NAME", requires = "cluster")]
    context: Option<String>,
}

/// A client from `$KUBECONFIG`, `~/.kube/config` or the pod's service account. It sends nothing yet.
pub async fn client() -> anyhow::Result<Client> {
    Access::default().client().await
}

/// The addresses to which [`client`] connects: the server's, or its proxy's.
pub async fn server_addresses() -> Result<Vec<IpAddr>, Failure> {
    let unreachable = |error: &dyn Error| Failure::Unreachable(causes(error));
    let config = Config::infer().await.map_err(|error| unreachable(&error))?;
    let url = config.proxy_url.unwrap_or(config.cluster_url);
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let found = in_time(tokio::net::lookup_host((host, 0))).await?;
    let found = found.map_err(|error| unreachable(&error))?;
    Ok(found.map(|address| address.ip()).collect())
}

impl Access {
    pub async fn client(&self) -> anyhow::Result<Client> {
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..KubeConfigOptions::default()
        };
        let config = match (&self.kubeconfig, &self.context) {
            (Some(file), _) => {
                let kubeconfig = Kubeconfig::read_from(file).map_err(|error| causes(&error));
                let kubeconfig = kubeconfig.map_err(anyhow::Error::msg)?;
                let config = Config::from_custom_kubeconfig(kubeconfig, &options).await;
                config.map_err(|error| causes(&error))
            }
            (None, Some(_)) => Config::from_kubeconfig(&options)
                .await
                .map_err(|error| causes(&error)),
            (None, None) => Config::infer().await.map_err(|error| causes(&error)),
        };
        let mut config = config
            .map_err(anyhow::Error::msg)
            .context("no usable Kubernetes credentials")?;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        Client::try_from(config).context("cannot make a Kubernetes client")
    }
}

/// Why a request failed, in one line.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("the API server answered {code}: {message}")]
    Refused { code: u16, message: String },
    #[error("cannot reach the API server: {0}")]
    Unreachable(String),
}

impl Failure {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            Self::Unreachable(_) => None,
        }
    }

    pub fn timed_out() -> Self {
        Self::Unreachable(format!("no answer in {} s", REQUEST_TIMEOUT.as_secs()))
    }
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused {
                code: status.code,
                message: status.message,
            },
            other => Self::Unreachable(causes(other.source().unwrap_or(&other))),
        }
    }
}

/// An error and its causes, without those that an outer message repeats.
fn causes(error: &dyn Error) -> String {
    let chain = std::iter::successors(error.source(), |&cause| cause.source());
    chain
        .map(ToString::to_string)
        .fold(error.to_string(), |text, cause| {
            if text.contains(&cause) {
                text
            } else {
                format!("{text}: {cause}")
            }
        })
}

/// Gives up on a future that waits for the API server.
pub async fn in_time<T>(answer: impl Future<Output = T>) -> Result<T, Failure> {
    tokio::time::timeout(REQUEST_TIMEOUT, answer)
        .await
        .map_err(|_| Failure::timed_out())
}

/// One request, bounded in time.
pub async fn ask<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Failure> {
    Ok(in_time(request).await??)
}

/// Growing pauses between attempts, spread so that a cluster's agents do not return all at once.
pub struct Retry(Duration);

impl Default for Retry {
    fn default() -> Self {
        Self(FIRST_PAUSE)
    }
}

impl Retry {
    pub async fn pause(&mut self) {
        tokio::time::sleep(self.0.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        self.0 = self.0.mul_f64(1.5).min(LONGEST_PAUSE);
    }
}

const PAGE: u32 = 250;

/// Visits a list a page at a time.
pub async fn each<K>(
    api: Api<K>,
    params: ListParams,
    mut visit: impl FnMut(K),
) -> Result<(), Failure>
where
    K: Clone + DeserializeOwned + Debug,
{
    let mut params = params.limit(PAGE);
    loop {
        let page = ask(api.list(&params)).await?;
        page.items.into_iter().for_each(&mut visit);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}
