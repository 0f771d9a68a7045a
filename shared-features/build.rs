//! Does nothing, but Cargo applies `[build-dependencies]` only to a crate that has a build script.

fn main() {}
