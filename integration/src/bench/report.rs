//! Prints each figure beside its target as soon as it is known.

use std::thread::available_parallelism;
use std::time::{Duration, Instant};

use nix::sys::utsname::uname;

use crate::contender::Contender;

#[derive(Default)]
pub struct Report {
    heading: String,
    met: usize,
    missed: usize,
    /// Each comparison's label, berth's figure and the best other one.
    pub compared: Vec<(String, [f64; 2])>,
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

/// What `work` returns, and the ms that it took.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let started = Instant::now();
    (work(), milliseconds(started.elapsed()))
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

impl Report {
    pub fn begin() -> Self {
        let system = uname().expect("the kernel's release");
        let cores = available_parallelism().map_or(1, usize::from);
        println!("Kernel {}, {cores} cores.", system.release().display());
        Self::default()
    }

    /// A row of figures for the first of [`Contender::ALL`]; `target` is berth's lead over the best
    /// other one.
    pub fn comparison(&mut self, label: &str, figures: &[f64], target: Option<f64>) {
        let names = Contender::ALL.map(|contender| format!("{:>13}", contender.name));
        self.heading(format!(
            "Medians in ms, from spawn to exit; the last three columns are portmap's backends\n\
             {:44}{}{:>8}{:>8}",
            "",
            names.concat(),
            "lead",
            "target"
        ));
        let best = figures[1..].iter().copied().fold(f64::INFINITY, f64::min);
        let lead = best / figures[0];
        self.compared.push((label.to_owned(), [figures[0], best]));
        let cells: String = figures
            .iter()
            .map(|figure| format!("{figure:13.2}"))
            .collect();
        let judged = target.map(|target| format!("{target:7}x  {}", self.verdict(lead >= target)));
        println!(
            "{label:44}{cells:52}{lead:7.1}x{}",
            judged.unwrap_or_default()
        );
    }

    /// One figure at two sizes, which `sizes` names; the second should not pass `most` times the first.
    pub fn growth(&mut self, sizes: [&str; 2], label: &str, figures: [f64; 2], most: Option<f64>) {
        let ([small, large], [before, after]) = (sizes, figures);
        self.heading(format!(
            "{:56}{small:>13}{large:>13}{:>8}{:>8}",
            "", "ratio", "at most"
        ));
        let ratio = after / before;
        let judged = most.map(|most| format!("{most:7}x  {}", self.verdict(ratio <= most)));
        println!(
            "{label:56}{before:13.2}{after:13.2}{ratio:7.2}x{}",
            judged.unwrap_or_default()
        );
    }

    /// A figure of berth's alone, which should not pass `most`.
    pub fn limit(&mut self, label: &str, figure: f64, unit: &str, most: Option<f64>) {
        self.heading(format!("{:56}{:>10}{:>16}", "", "berth", "at most"));
        let judged = most.map(|most| format!("{most:9}  {}", self.verdict(figure <= most)));
        println!(
            "{label:56}{figure:10.2} {unit:6}{}",
            judged.unwrap_or_default()
        );
    }

    /// The median of `samples` in ms against `most`, and the worst of them.
    pub fn latency(&mut self, label: &str, samples: Vec<f64>, most: f64) {
        let worst = samples.iter().copied().fold(0.0, f64::max);
        let spread = format!("  worst of {}", samples.len());
        self.limit(label, median(samples), "ms", Some(most));
        self.limit(&spread, worst, "ms", None);
    }

    pub fn end(self) {
        println!("\nTargets: {} met, {} missed.", self.met, self.missed);
    }

    fn heading(&mut self, heading: String) {
        if heading != self.heading {
            println!("\n{heading}");
            self.heading = heading;
        }
    }

    fn verdict(&mut self, met: bool) -> &'static str {
        if met {
            self.met += 1;
            "met"
        } else {
            self.missed += 1;
            "MISSED"
        }
    }
}
