//! Runs every target on its seeds and on seeded mutations of them, so that none can rot.

use std::path::Path;
use std::{fs, panic};

use fastrand::Rng;

use crate::{Parser, agent, chain, plugin, run, system};

fn replay(target: &str, parsers: &[Parser], mutations: usize) {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = fs::read_dir(package.join("seeds").join(target)).unwrap();
    let mut paths: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    paths.sort();
    let seeds: Vec<_> = paths.iter().map(|path| fs::read(path).unwrap()).collect();
    for (index, parser) in parsers.iter().enumerate() {
        let taken = seeds.iter().filter(|seed| parser(seed).is_some());
        assert_ne!(
            taken.count(),
            0,
            "no seed reaches parser {index} of {target}"
        );
    }

    let random = &mut Rng::with_seed(1);
    for _ in 0..mutations {
        let mut input = random.choice(&seeds).unwrap().clone();
        for _ in 0..random.usize(1..3) {
            let donor = random.choice(&seeds).unwrap();
            let new = piece(random, donor.len());
            input.splice(piece(random, input.len()), donor[new].iter().copied());
        }
        let outcome = panic::catch_unwind(|| run(parsers, &input));
        assert!(outcome.is_ok(), "the input: {}", input.escape_ascii());
    }
}

/// Mostly short, so that much of the input still parses.
fn piece(random: &mut Rng, length: usize) -> std::ops::Range<usize> {
    let (start, longest) = (random.usize(..=length), 1 << random.u32(..6));
    start..length.min(start + random.usize(..=longest))
}

#[test]
fn plugin() {
    replay("plugin", plugin::PARSERS, 3000);
}

#[test]
fn chain() {
    replay("chain", chain::PARSERS, 400);
}

#[test]
fn agent() {
    replay("agent", agent::PARSERS, 2000);
}

#[test]
fn system() {
    replay("system", system::PARSERS, 3000);
}
