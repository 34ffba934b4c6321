#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| berth_fuzz::run(berth_fuzz::agent::PARSERS, input));
