//! The program in the lab's pods: `lab-pod [ADDRESS:PORT]`.
//!
//! It answers as the rig's hosts do, over TCP and UDP on port 80. If `/reports` is mounted, it
//! leaves there when it started and whether its one try to connect to `ADDRESS:PORT` succeeded.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::time::Duration;
use std::{env, fs, io, thread};

use anyhow::Result;
use nix::time::{ClockId, clock_gettime};
use nix::unistd::gethostname;

/// Shorter than TCP's first retransmission, so that it judges a single packet.
const ONE_TRY: Duration = Duration::from_millis(900);

fn main() -> Result<()> {
    let started = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME)?);
    let name: &str = gethostname()?.to_string_lossy().into_owned().leak();
    let (streams, datagrams) = (
        TcpListener::bind("0.0.0.0:80")?,
        UdpSocket::bind("0.0.0.0:80")?,
    );
    thread::spawn(move || answer_datagrams(&datagrams, name));
    let server = thread::spawn(move || {
        for stream in streams.incoming().flatten() {
            thread::spawn(move || answer_stream(stream, name));
        }
    });

    let peer: Option<SocketAddr> = env::args().nth(1).map(|peer| peer.parse()).transpose()?;
    let reached = peer.map(|peer| TcpStream::connect_timeout(&peer, ONE_TRY).is_ok());
    let reports = Path::new("/reports");
    if reports.exists() {
        let report = serde_json::json!({"started": started, "reached": reached});
        fs::write(reports.join(name), report.to_string())?;
    }
    server
        .join()
        .map_err(|_| anyhow::anyhow!("the server failed"))
}

fn answer_stream(mut stream: TcpStream, name: &str) -> io::Result<()> {
    let answer = format!("{} {name}", stream.peer_addr()?.ip());
    while stream.read(&mut [0; 1024])? > 0 {
        stream.write_all(answer.as_bytes())?;
    }
    Ok(())
}

fn answer_datagrams(socket: &UdpSocket, name: &str) {
    while let Ok((_, caller)) = socket.recv_from(&mut [0; 16]) {
        // An answer that has no route is the caller's problem.
        let _ = socket.send_to(format!("{} {name}", caller.ip()).as_bytes(), caller);
    }
}
