//! Links a static plugin at a fixed address, as Go's are: relocating it costs each call 0.2 ms.

fn main() {
    let features = std::env::var("CARGO_CFG_TARGET_FEATURE").unwrap_or_default();
    if features.split(',').any(|feature| feature == "crt-static") {
        println!("cargo::rustc-link-arg-bins=-no-pie");
        println!("cargo::rustc-link-arg-bins=-static");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
