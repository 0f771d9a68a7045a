//! The CPU backend's tests at the NEON level, cross-compiled and run under qemu.

use anyhow::Result;

use crate::shell::{self, Run, cargo};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const LINKER: &str = "aarch64-linux-gnu-gcc";
const EMULATOR: &str = "qemu-aarch64";

/// The families of the backend suite that hardly touch vector code, and would take long under emulation.
const SKIPPED: [&str; 5] = ["views", "indexing", "random_graphs", "structure", "sessions"];

pub(crate) const MISSING: &str = "there is no way to run Arm code. On Debian, one comes with\n    \
    apt-get install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross\n    \
    rustup target add aarch64-unknown-linux-gnu";

/// Whether this machine needs the emulator: an Arm one tests NEON with the rest.
pub(crate) const IS_FOREIGN: bool = !cfg!(target_arch = "aarch64");

pub(crate) fn is_installed() -> bool {
    let library = shell::command("rustc").args(["--print", "target-libdir", "--target", TARGET]).read();
    library.is_ok_and(|folder| std::path::Path::new(folder.trim()).is_dir())
        && [LINKER, EMULATOR].iter().all(|program| shell::command(program).arg("--version").read().is_ok())
}

pub(crate) fn test() -> Result<()> {
    let mut test = cargo(&format!("test --locked --package ferrule-backend-cpu --test suite --target {TARGET} --"));
    test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", LINKER);
    test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", format!("{EMULATOR} -L /usr/aarch64-linux-gnu"));
    test.envs([("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_INCREMENTAL", "0"), ("FERRULE_SIMD", "neon")]);
    test.arg("--exact").args(SKIPPED.iter().flat_map(|family| ["--skip", family])).run()
}
