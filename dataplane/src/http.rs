//! One blocking GET of a health or status endpoint on this node.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

const MAX_RESPONSE_BYTES: usize = 64 * 1024 * 1024;

pub struct Response {
    pub code: u16,
    pub body: Vec<u8>,
}

/// `limit` bounds the whole exchange.
pub fn get(address: SocketAddr, path: &str, limit: Duration) -> io::Result<Response> {
    let deadline = Instant::now() + limit;
    let mut stream = TcpStream::connect_timeout(&address, limit)?;
    // An HTTP/1.0 response is never chunked, and ends with the connection.
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let (mut bytes, mut piece) = (Vec::new(), [0; 8192]);
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(ErrorKind::TimedOut.into());
        }
        stream.set_read_timeout(Some(left))?;
        match stream.read(&mut piece) {
            Ok(0) => return parse(bytes),
            Ok(_) if bytes.len() > MAX_RESPONSE_BYTES => return Err(ErrorKind::FileTooLarge.into()),
            Ok(length) => bytes.extend(&piece[..length]),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error),
        }
    }
}

fn parse(mut bytes: Vec<u8>) -> io::Result<Response> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut head = httparse::Response::new(&mut headers);
    match (head.parse(&bytes), head.code) {
        (Ok(httparse::Status::Complete(length)), Some(code)) => Ok(Response {
            code,
            body: bytes.split_off(length),
        }),
        _ => Err(io::Error::new(
            ErrorKind::InvalidData,
            "the answer is not HTTP",
        )),
    }
}
