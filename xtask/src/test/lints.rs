//! Formats and lints.
//!
//! Clippy and rustdoc use the release profile, in which they share build scripts and macros with the build.

use std::process::Command;

use anyhow::Result;

use super::steps::Scope;
use crate::machine::{Machine, Need};
use crate::shell::{Failures, Run, cargo};
use crate::workspace;

/// Features of `api` that are linted alone. Those with large dependencies are kept for `--all`.
const LIGHT_FEATURES: &[&str] = &["cpu", "onnx", "parallel", "train", "files", "image", "logging"];
const HEAVY_FEATURES: &[&str] = &["vulkan", "hub"];

/// Selecting these beside `api` keeps their dependencies' features the same from one feature of `api` to the next,
/// so that Cargo checks them only once.
const BENEATH_API: &str = "-p ferrule-backend-cpu -p ferrule-onnx-import -p ferrule-parallel -p ferrule-train";

pub(super) fn rustfmt() -> Result<()> {
    cargo("fmt --all --check").run()?;
    cargo("fmt --check --manifest-path fuzz/Cargo.toml").run()
}

pub(super) fn clippy(machine: &Machine) -> Result<()> {
    deny_warnings(workspace::cargo("clippy --keep-going --all-targets", machine.has(Need::Mpi))?)
}

/// Fails on broken links and other warnings in the crates' documentation.
pub(super) fn rustdoc(machine: &Machine) -> Result<()> {
    // Naming an example turns on the features of dev-dependencies, so all that clippy has checked is reused.
    let mut doc = workspace::cargo("doc --keep-going --no-deps --lib --example linear_step", machine.has(Need::Mpi))?;
    doc.env("RUSTDOCFLAGS", "--deny warnings").run()
}

/// Lints the CPU-only program, and `api` with no feature and with each alone.
pub(super) fn features(scope: Scope) -> Result<()> {
    let clippy =
        |packages: &str| deny_warnings(cargo(&format!("clippy --release --locked --no-default-features {packages}")));
    let mut failures = Failures::default();
    failures.record(clippy("-p ferrule-cli"));
    failures.record(clippy(&format!("-p ferrule-api {BENEATH_API}")));
    let heavy = if scope == Scope::All { HEAVY_FEATURES } else { &[] };
    for feature in LIGHT_FEATURES.iter().chain(heavy) {
        failures.record(clippy(&format!("-p ferrule-api {BENEATH_API} --features ferrule-api/{feature}")));
    }
    failures.finish()
}

/// Lints and tests xtask itself, in the profile that it has already been built in.
pub(super) fn xtask(machine: &Machine) -> Result<()> {
    if machine.has(Need::Clippy) {
        deny_warnings(cargo("clippy --locked --package xtask --profile xtask --all-targets"))?;
    }
    cargo("test --quiet --locked --package xtask --profile xtask").run()
}

pub(super) fn python(machine: &Machine) -> Result<()> {
    let mut failures = Failures::default();
    for tool in ["ruff format --check", "ruff check", "mypy"] {
        failures.record(machine.zoo.python()?.arg("-m").args(tool.split(' ')).run());
    }
    failures.finish()
}

fn deny_warnings(mut clippy: Command) -> Result<()> {
    clippy.args(["--", "--deny", "warnings"]).run()
}
