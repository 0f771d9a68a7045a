//! Keeps the library loaded after ONNX Runtime has unregistered it, because its signal and fork handlers stay installed.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Apple's loader never unloads a library that has thread-local storage.
    let is_apple = env::var("CARGO_CFG_TARGET_VENDOR").is_ok_and(|vendor| vendor == "apple");
    if env::var_os("CARGO_CFG_UNIX").is_some() && !is_apple {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    }
}
