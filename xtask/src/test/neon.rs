//! The CPU kernels' tests at the NEON level, cross-compiled and run under qemu.

use anyhow::Result;

use crate::machine::{ARM_EMULATOR, ARM_LINKER, ARM_TARGET};
use crate::sanitize::KERNEL_TESTS;
use crate::shell::{self, Run, cargo};

/// The families of the backend suite that hardly touch SIMD code, and would take long under emulation.
const SKIPPED: [&str; 5] = ["views", "indexing", "random_graphs", "structure", "sessions"];

pub(super) fn test() -> Result<()> {
    if cfg!(target_arch = "aarch64") {
        shell::say("This machine has NEON, so the Rust tests cover it.");
        return Ok(());
    }
    let mut test = cargo(&format!("test --locked --no-fail-fast {KERNEL_TESTS} --target {ARM_TARGET} -- --exact"));
    test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", ARM_LINKER);
    test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", format!("{ARM_EMULATOR} -L /usr/aarch64-linux-gnu"));
    test.envs([("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_INCREMENTAL", "0"), ("FERRULE_SIMD", "neon")]);
    for family in SKIPPED {
        test.args(["--skip", family]);
    }
    test.run()
}
