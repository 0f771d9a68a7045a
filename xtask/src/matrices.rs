//! The Vulkan backend's tests of half precision and of bytes, on a software driver that has cooperative matrices.
//!
//! Debian's is too old for those, and so are its checking tools.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell::{self, Run, VALIDATE};

pub(crate) const MISSING: &str = "there is no Vulkan driver with cooperative matrices. A software one comes with\n    \
    micromamba create -p target/lavapipe -c conda-forge mesa-lavapipe spirv-tools vulkan-validation-layers";

fn prefix() -> PathBuf {
    shell::target().join("lavapipe")
}

fn driver() -> PathBuf {
    prefix().join(format!("share/vulkan/icd.d/lvp_icd.{}.json", env::consts::ARCH))
}

pub(crate) fn is_installed() -> bool {
    driver().exists()
}

/// `test` is the `cargo test` that has built the workspace's tests.
pub(crate) fn test(mut test: Command) -> Result<()> {
    let path = env::var_os("PATH").unwrap_or_default();
    // Only the tests may see these programs and libraries, which include some that a compiler would pick up.
    let path = env::join_paths([prefix().join("bin")].into_iter().chain(env::split_paths(&path)))?;
    let variables = [("PATH", path.into()), ("LD_LIBRARY_PATH", prefix().join("lib"))];
    let [path, libraries] = variables.map(|(name, value): (_, PathBuf)| format!("{name}={}", value.display()));
    test.arg("--config").arg(format!("target.'cfg(all())'.runner = ['env', {path:?}, {libraries:?}]"));
    test.env("VK_DRIVER_FILES", driver()).env("VK_LAYER_PATH", prefix().join("share/vulkan/explicit_layer.d"));
    test.envs([(VALIDATE, "1"), ("FERRULE_TEST_MATRIX_UNITS", "1")])
        .args(["--lib", "--", "tests::halves::", "tests::integers::"])
        .run()
}
