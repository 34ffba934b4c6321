//! A stand-in for the control socket of Calico's BIRD.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::{fs, thread};

use crate::host::Host;

pub const CONTROL: &str = "/run/calico/bird.ctl";

/// Makes the socket anew. Dropping it leaves what a BIRD that has ended leaves.
pub fn listen(host: &Host) -> UnixListener {
    let path = host.file(CONTROL);
    fs::create_dir_all(host.file("/run/calico")).expect("making BIRD's folder");
    // There is none at first.
    let _ = fs::remove_file(&path);
    UnixListener::bind(path).expect("making BIRD's socket")
}

/// Answers as a BIRD that has `tunnelled` routes for `tunl0`.
pub fn serve(host: &Host, tunnelled: usize, is_recovering: impl Fn() -> bool + Send + 'static) {
    let listener = listen(host);
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            // A client may leave at any time.
            let _ = answer(&client, tunnelled, is_recovering());
        }
    });
}

fn answer(mut client: &UnixStream, tunnelled: usize, is_recovering: bool) -> io::Result<()> {
    writeln!(client, "0001 BIRD v0.3.3+birdv1.6.8 ready.")?;
    let mut question = String::new();
    BufReader::new(client).read_line(&mut question)?;
    if question.starts_with("show route") {
        let all = tunnelled + 4;
        return writeln!(
            client,
            "0014 {tunnelled} of {all} routes for {all} networks"
        );
    }
    if is_recovering {
        writeln!(client, "0024-Graceful restart recovery in progress")?;
    }
    writeln!(client, "0013 Daemon is up and running")
}
