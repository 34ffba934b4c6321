//! A listener that slow or idle clients cannot fill.

use std::collections::VecDeque;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use axum::serve::Listener;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};

/// Past this, each new connection closes the oldest, so that a probe always gets in.
const MAX_CONNECTIONS: usize = 64;

pub struct Bounded {
    listener: TcpListener,
    open: VecDeque<Weak<socket2::Socket>>,
}

pub struct Connection {
    stream: TcpStream,
    /// A second handle on the socket, by which the listener can end the connection.
    _handle: Arc<socket2::Socket>,
}

impl Bounded {
    pub fn new(listener: TcpListener) -> Self {
        Self {
            listener,
            open: VecDeque::new(),
        }
    }
}

impl Listener for Bounded {
    type Io = Connection;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Connection, SocketAddr) {
        loop {
            // Lets connections be served, and closed ones be dropped, during a flood.
            tokio::task::yield_now().await;
            let (stream, peer) = Listener::accept(&mut self.listener).await;
            let Ok(handle) = socket2::SockRef::from(&stream).try_clone().map(Arc::new) else {
                continue;
            };
            self.open.retain(|handle| handle.strong_count() > 0);
            if self.open.len() >= MAX_CONNECTIONS
                && let Some(oldest) = self.open.pop_front().and_then(|handle| handle.upgrade())
            {
                // Fails only if the client has gone already.
                let _ = oldest.shutdown(Shutdown::Both);
            }
            self.open.push_back(Arc::downgrade(&handle));
            return (
                Connection {
                    stream,
                    _handle: handle,
                },
                peer,
            );
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
