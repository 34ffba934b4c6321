//! YAML, with a bound on what aliases can make of a small file.

use serde::de::DeserializeOwned;
use serde_saphyr::{DuplicateKeyPolicy, Error, Options, budget, options};

/// Keys, values and collections: twice what the most routes take, with every key given.
const MAX_NODES: usize = 131_072;
const MAX_DEPTH: usize = 64;
const MAX_TEXT_BYTES: usize = 16 << 20;

/// berth's own config, in which a repeated key is a slip.
pub fn strict<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    serde_saphyr::from_str_with_options(text, bounded(DuplicateKeyPolicy::Error))
}

/// Another program's config. The error is dropped, since it would quote the file's secrets.
pub fn foreign<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_saphyr::from_str_with_options(text, bounded(DuplicateKeyPolicy::LastWins)).ok()
}

fn bounded(repeated_keys: DuplicateKeyPolicy) -> Options {
    options! {
        duplicate_keys: repeated_keys,
        budget: budget! {
            max_nodes: MAX_NODES,
            max_depth: MAX_DEPTH,
            max_total_scalar_bytes: MAX_TEXT_BYTES,
            // Hundreds of routes may rightly share one anchor.
            enforce_alias_anchor_ratio: false,
        },
    }
}
