//! The provider for ONNX Runtime: real models and libraries through it, and its examples in C and Rust.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX, EXE_SUFFIX};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::machine::{Machine, Need, onnxruntime, venv};
use crate::shell::{self, Failures, Run};
use crate::zoo::Zoo;
use crate::{c, files, python};

pub(crate) const C_EXAMPLE: &str = "bindings/onnxruntime/examples/upscale.c";
const MODEL: &str = "assets/upscaler.onnx";

#[derive(clap::Args)]
pub(crate) struct JobsOptions {
    #[command(flatten)]
    zoo: Zoo,
    /// Arguments for jobs.py, after `--`, such as `--engine provider piper`.
    #[arg(last = true)]
    arguments: Vec<String>,
}

/// `cargo xtask jobs`.
pub(crate) fn run_jobs(options: &JobsOptions) -> Result<()> {
    jobs(&Machine::new(&options.zoo), true)?.args(&options.arguments).run()
}

/// Real libraries, with ferrule as ONNX Runtime's provider and in its place.
pub(crate) fn check_jobs(machine: &Machine, all: bool) -> Result<()> {
    let mut failures = Failures::default();
    for engine in ["provider", "ferrule"] {
        failures.record(jobs(machine, all)?.args(["--engine", engine]).run());
    }
    failures.finish()
}

/// `jobs.py`, for `all` jobs or for the light ones. Each has an environment of its own, and so its own references.
fn jobs(machine: &Machine, all: bool) -> Result<Command> {
    let python = if all { shell::command(venv::python_for_jobs()?) } else { machine.zoo.python()? };
    let mut jobs = python::add_package(machine, python)?;
    jobs.args(["xtask/scripts/jobs.py", "--work"]).arg(shell::target().join(if all { "jobs" } else { "light-jobs" }));
    if !all {
        jobs.arg("--light");
    }
    Ok(jobs)
}

/// `provider.py check`, which still needs the folders of its cases.
pub(crate) fn check_command(machine: &Machine, device: &str) -> Result<Command> {
    let mut python = python::with_package(machine)?;
    python.arg(shell::root().join("xtask/scripts/provider.py")).args(["check", "--device", device]);
    Ok(python)
}

/// The file name of the provider library.
pub(crate) fn library_name() -> String {
    format!("{DLL_PREFIX}ferrule_onnxruntime{DLL_SUFFIX}")
}

pub(crate) fn built_library() -> PathBuf {
    shell::target().join("release").join(library_name())
}

/// Runs both examples on the oldest ONNX Runtime that the provider serves. Each compares its own results.
pub(crate) fn check_examples(machine: &Machine) -> Result<()> {
    machine.build()?;
    let from_c = build_c_example(&files::empty_folder(shell::target().join("provider-example"))?)?;
    let devices: &[&str] = if machine.has(Need::Vulkan) { &["cpu", "vulkan:0"] } else { &["cpu"] };
    for device in devices {
        machine.on_device(device, shell::command(&from_c)).arg(built_library()).args([MODEL, device]).run()?;
        let mut from_rust = machine.on_device(device, shell::example("upscale_with_ort"));
        from_rust.args([onnxruntime::library(), built_library()]).args([MODEL, device]).run()?;
    }
    Ok(())
}

/// Compiles the C example into `folder`, and returns the program.
pub(crate) fn build_c_example(folder: &Path) -> Result<PathBuf> {
    let program = folder.join(format!("upscale{EXE_SUFFIX}"));
    let libraries = onnxruntime::library().with_file_name("");
    let mut cc = c::compiler();
    cc.arg("-o").arg(&program).arg(C_EXAMPLE).arg("-isystem").arg(onnxruntime::headers());
    cc.arg(onnxruntime::library()).arg(format!("-Wl,-rpath,{}", libraries.display())).run()?;
    Ok(program)
}
