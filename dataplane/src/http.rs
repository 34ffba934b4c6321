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
    // An HTTP/1.0 response is never chunked.
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let (mut bytes, mut piece) = (Vec::new(), [0; 8192]);
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(ErrorKind::TimedOut.into());
        }
        stream.set_read_timeout(Some(left))?;
        let length = match stream.read(&mut piece) {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                continue;
            }
            read => read?,
        };
        bytes.extend(&piece[..length]);
        match parse(&bytes, length == 0)? {
            Some(response) => return Ok(response),
            None if length == 0 => return Err(ErrorKind::UnexpectedEof.into()),
            None if bytes.len() > MAX_RESPONSE_BYTES => return Err(ErrorKind::FileTooLarge.into()),
            None => {}
        }
    }
}

/// The response, once it is whole: by its stated length, or else by the connection's end.
pub fn parse(bytes: &[u8], ended: bool) -> io::Result<Option<Response>> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut head = httparse::Response::new(&mut headers);
    let parsed = head.parse(bytes).map_err(io::Error::other)?;
    let (httparse::Status::Complete(start), Some(code)) = (parsed, head.code) else {
        return Ok(None);
    };
    let stated = (head.headers.iter())
        .find(|header| header.name.eq_ignore_ascii_case("content-length"))
        .and_then(|header| str::from_utf8(header.value).ok()?.parse::<usize>().ok());
    let body = &bytes[start..];
    let whole = stated.map_or(ended, |length| body.len() >= length);
    Ok(whole.then(|| Response {
        code,
        body: body.to_vec(),
    }))
}
