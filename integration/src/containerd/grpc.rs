//! Unary gRPC over a Unix socket: all that CRI needs.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::{HeaderMap, Request};
use percent_encoding::percent_decode;
use prost::Message;
use tokio::net::UnixStream;

/// A compression flag and a length precede each message.
const PREFIX: usize = 5;
const LIMIT: Duration = Duration::from_secs(120);

/// Calls `method`, such as `RuntimeService/Status`, on a connection of its own.
pub fn call<R: Message + Default>(
    socket: &Path,
    method: &str,
    request: &impl Message,
) -> Result<R> {
    let mut framed = vec![0];
    framed.extend(u32::try_from(request.encoded_len())?.to_be_bytes());
    request.encode(&mut framed)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let reply = runtime
        .block_on(async { tokio::time::timeout(LIMIT, exchange(socket, method, framed)).await? })
        .with_context(|| method.to_owned())?;
    Ok(R::decode(
        reply.get(PREFIX..).context("the reply holds no message")?,
    )?)
}

async fn exchange(socket: &Path, method: &str, message: Vec<u8>) -> Result<Vec<u8>> {
    let (client, connection) = h2::client::handshake(UnixStream::connect(socket).await?).await?;
    tokio::spawn(connection);
    let request = Request::post(format!("http://localhost/runtime.v1.{method}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(())?;
    let (response, mut sender) = client.ready().await?.send_request(request, false)?;
    sender.send_data(message.into(), true)?;

    let (head, mut body) = response.await?.into_parts();
    let mut reply = Vec::new();
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        reply.extend(chunk);
    }
    // A call that fails at once has its status in the headers, and no trailers.
    check_status(&body.trailers().await?.unwrap_or(head.headers))?;
    Ok(reply)
}

fn check_status(fields: &HeaderMap) -> Result<()> {
    if fields
        .get("grpc-status")
        .is_some_and(|status| status == "0")
    {
        return Ok(());
    }
    let message = fields
        .get("grpc-message")
        .context("the call ended without a status")?;
    bail!("{}", percent_decode(message.as_bytes()).decode_utf8_lossy())
}
