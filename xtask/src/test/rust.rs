//! The Rust tests of the shared build.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::steps::Scope;
use crate::machine::vulkan::Environment;
use crate::machine::{Machine, Need};
use crate::shell::{self, Failures, Run};
use crate::workspace::{self, TestProgram};

/// The folder of the crate whose tests need a Vulkan driver.
const VULKAN_BACKEND: &str = "backend-vulkan";
/// In other crates, a test that needs a Vulkan driver has this in its name.
const ON_VULKAN: &str = "on_vulkan";

/// The Vulkan backend's tests that use cooperative matrices where the device has them.
const TENSOR_CORE_TESTS: &[&str] = &["tests::halves::", "tests::integers::", "::fragments_that", "::tensor_cores_that"];
/// The Vulkan backend's tests that `--quick` runs.
const QUICK_VULKAN_TESTS: &[&str] = &["suite::broadcasting", "suite::matmuls", "suite::rows", "suite::sessions"];

/// The tests of all crates but the Vulkan backend.
pub(super) fn tests(machine: &Machine, scope: Scope) -> Result<()> {
    let programs = machine.build()?.test_programs.iter().filter(|program| !program.folder.ends_with(VULKAN_BACKEND));
    let with_vulkan = scope != Scope::Quick && machine.has(Need::Vulkan);
    let arguments: &[&str] = if with_vulkan { &[] } else { &["--skip", ON_VULKAN] };
    let environment = machine.vulkan_environment();
    run_programs(programs, |command| environment.apply(command), arguments)
}

pub(super) fn doctests(machine: &Machine) -> Result<()> {
    let mut test = workspace::cargo("test --doc --no-fail-fast", machine.has(Need::Mpi))?;
    machine.vulkan_environment().apply_to_tests(&mut test);
    if !machine.has(Need::Vulkan) {
        // A doctest is named after its file.
        test.args(["--", "--skip", VULKAN_BACKEND]);
    }
    test.run()
}

/// The Vulkan backend's tests, on the machine's driver.
pub(super) fn vulkan_tests(machine: &Machine, scope: Scope) -> Result<()> {
    let driver = machine.driver()?;
    let mut arguments = Vec::new();
    if scope == Scope::Quick {
        ensure_filters_match(machine, QUICK_VULKAN_TESTS)?;
        arguments.extend(QUICK_VULKAN_TESTS);
    } else if scope == Scope::Standard && driver.is_software && machine.has(Need::TensorCores) {
        // The step `tensor-cores` runs these on a software driver that covers more.
        for filter in TENSOR_CORE_TESTS {
            arguments.extend(["--skip", filter]);
        }
    }
    run_programs(vulkan_programs(machine)?, |command| driver.environment.apply(command), &arguments)
}

/// The tests of the f16 and int8 kernels, on a software driver that has cooperative matrices.
pub(super) fn tensor_core_tests(machine: &Machine) -> Result<()> {
    ensure_filters_match(machine, TENSOR_CORE_TESTS)?;
    let lavapipe = Environment::lavapipe()?;
    let configure = |mut command: Command| {
        // With this, a test fails if the device turns out to have none.
        command.env("FERRULE_TEST_MATRIX_UNITS", "1");
        lavapipe.apply(command)
    };
    run_programs(vulkan_programs(machine)?, configure, TENSOR_CORE_TESTS)
}

fn vulkan_programs<'a>(machine: &'a Machine) -> Result<impl Iterator<Item = &'a TestProgram>> {
    Ok(machine.build()?.test_programs.iter().filter(|program| program.folder.ends_with(VULKAN_BACKEND)))
}

/// A filter that matches nothing would pass, so a renamed test could drop out unseen.
fn ensure_filters_match(machine: &Machine, filters: &[&str]) -> Result<()> {
    let mut names = String::new();
    for program in vulkan_programs(machine)? {
        names += &shell::command(&program.executable).arg("--list").read()?;
    }
    for filter in filters {
        ensure!(names.contains(filter), "no test of {VULKAN_BACKEND} matches {filter:?}: update {}", file!());
    }
    Ok(())
}

/// Runs each program as `cargo test --no-fail-fast` would.
fn run_programs<'a>(
    programs: impl Iterator<Item = &'a TestProgram>,
    configure: impl Fn(Command) -> Command,
    arguments: &[&str],
) -> Result<()> {
    let mut failures = Failures::default();
    for program in programs {
        let folder = program.folder.strip_prefix(shell::root()).unwrap_or(&program.folder);
        let title = format!("{} in {}", program.name, folder.display());
        shell::say(format!("---- {title}"));
        let mut test = configure(Command::new(&program.executable));
        test.current_dir(&program.folder).env("CARGO_MANIFEST_DIR", &program.folder);
        failures.record(test.args(arguments).run().context(title));
    }
    failures.finish()
}
