//! A client that keeps talking to a pod while something is done to the pod's node.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_tests::poll::{PATIENCE, stretched};
use berth_tests::{Host, Proto, eventually};

const PAUSE: Duration = Duration::from_millis(10);

/// Where a pod is expected to answer.
#[derive(Clone, Copy)]
pub struct Endpoint<'a> {
    pub pod: &'a str,
    pub address: &'a str,
    pub port: u16,
}

impl Endpoint<'_> {
    /// One short try over a new TCP connection. Returns the source address that the pod saw.
    pub fn answers(&self, client: &Host) -> Result<String> {
        let Self { pod, address, port } = *self;
        let answer = client.ask(Proto::Tcp, address, port);
        let answer = answer.with_context(|| format!("from {} to {address}:{port}", client.name))?;
        ensure!(answer.who == pod, "{} answered for {pod}", answer.who);
        Ok(answer.source)
    }

    /// Does `work` while `client` keeps asking, over one lasting connection and over new ones.
    /// Requires that the pod answers every request, from before the work until after it.
    #[track_caller]
    pub fn stays_up_during<T>(&self, client: &Host, work: impl FnOnce() -> T) -> T {
        eventually(|| self.answers(client));
        let (done, rounds) = (AtomicBool::new(false), AtomicUsize::new(0));
        thread::scope(|scope| {
            let talker = scope.spawn(|| self.talk(client, &done, &rounds));
            let two_more_rounds = || {
                let wanted = rounds.load(Ordering::Relaxed) + 2;
                while rounds.load(Ordering::Relaxed) < wanted && !talker.is_finished() {
                    sleep(PAUSE);
                }
            };
            let stop = SetOnDrop(&done);
            two_more_rounds();
            let result = work();
            two_more_rounds();
            drop(stop);
            if let Err(error) = talker.join().expect("the client") {
                panic!(
                    "{} lost a request after {rounds:?} rounds: {error:#}",
                    self.pod
                );
            }
            result
        })
    }

    fn talk(&self, client: &Host, done: &AtomicBool, rounds: &AtomicUsize) -> Result<()> {
        let lasting = client.connect(Proto::Tcp, self.address, self.port);
        while !done.load(Ordering::Relaxed) {
            let old = lasting
                .ask_within(PATIENCE)
                .context("on the lasting connection")?;
            let new = client.ask_within(PATIENCE, Proto::Tcp, self.address, self.port);
            for answer in [old, new.context("on a new connection")?] {
                ensure!(answer.who == self.pod, "{} answered", answer.who);
            }
            rounds.fetch_add(1, Ordering::Relaxed);
            sleep(stretched(PAUSE));
        }
        Ok(())
    }
}

/// Stops a scoped thread even if its owner panics.
pub(crate) struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
