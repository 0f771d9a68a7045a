//! The CPU kernels' tests at the levels of NEON, cross-compiled and run under qemu.

use std::process::Command;

use anyhow::Result;

use crate::machine::{ARM_EMULATOR, ARM_LINKER, ARM_TARGET};
use crate::sanitize::KERNEL_TESTS;
use crate::shell::{self, Failures, Run, cargo};

/// The families of the backend suite that hardly touch SIMD code, and would take long under emulation.
const SKIPPED: [&str; 5] = ["views", "indexing", "random_graphs", "structure", "sessions"];

/// Older processors that qemu models, each with its best level. An instruction that one lacks ends the test.
const OLDER: [(&str, &str); 2] = [("cortex-a53", "neon"), ("neoverse-n1", "neon-dotprod")];

/// The tests of the kernels that differ between the levels.
const BY_LEVEL: [&str; 3] = ["gemm::", "integers::", "quantized"];

pub(super) fn test() -> Result<()> {
    if cfg!(target_arch = "aarch64") {
        shell::say("This machine has NEON, so the Rust tests cover it.");
        return Ok(());
    }
    let mut failures = Failures::default();
    let mut newest = tests_on("max", "neon-bf16");
    newest.arg("--exact");
    for family in SKIPPED {
        newest.args(["--skip", family]);
    }
    failures.record(newest.run());
    for (processor, level) in OLDER {
        failures.record(tests_on(processor, level).args(BY_LEVEL).run());
    }
    failures.finish()
}

/// The command, up to the tests' own arguments.
fn tests_on(processor: &str, level: &str) -> Command {
    let mut test = cargo(&format!("test --locked --no-fail-fast {KERNEL_TESTS} --target {ARM_TARGET} --"));
    let runner = format!("{ARM_EMULATOR} -cpu {processor} -L /usr/aarch64-linux-gnu");
    test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", ARM_LINKER);
    test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", runner);
    test.envs([("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_INCREMENTAL", "0"), ("FERRULE_SIMD", level)]);
    test
}
