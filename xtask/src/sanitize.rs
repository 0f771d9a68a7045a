//! The CPU kernels' tests under AddressSanitizer.

use anyhow::Result;

use crate::shell::{self, Run, cargo};

/// Cargo's arguments for the tests that exercise the CPU kernels.
pub(crate) const KERNEL_TESTS: &str =
    "--package ferrule-cpu-kernels --package ferrule-backend-cpu --lib --test suite --test kernels";

#[derive(clap::Args, Default)]
pub(crate) struct Options {
    /// Arguments for the tests, after `--`.
    #[arg(last = true)]
    tests: Vec<String>,
}

/// `cargo xtask sanitize`.
pub(crate) fn run(options: &Options) -> Result<()> {
    // Naming the target keeps the sanitizer out of build scripts and macros.
    let host = shell::command("rustc").args(["--print", "host-tuple"]).read()?;
    let mut test = cargo(&format!("test --locked {KERNEL_TESTS} --target {}", host.trim()));
    test.env("CARGO_TARGET_DIR", shell::target().join("sanitized"));
    test.envs([("RUSTC_BOOTSTRAP", "1"), ("RUSTFLAGS", "-Zsanitizer=address"), ("FERRULE_ISOLATE_BUFFERS", "1")]);
    // The optimiser would remove stray reads whose values are not used.
    test.envs([("CARGO_PROFILE_DEV_OPT_LEVEL", "0"), ("ASAN_OPTIONS", "allocator_may_return_null=1")]);
    test.arg("--").args(&options.tests).run()
}
