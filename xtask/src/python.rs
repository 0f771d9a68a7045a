//! The Python package, put together from Cargo's own build of the extension, and its tests.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::files;
use crate::machine::{Cached, Machine, Need};
use crate::shell::{self, Run};
use crate::zoo::Zoo;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    zoo: Zoo,
    /// Arguments for pytest, after `--`.
    #[arg(last = true)]
    pytest: Vec<String>,
}

/// `cargo xtask pytest`.
pub(crate) fn run(options: &Options) -> Result<()> {
    pytest(&Machine::new(&options.zoo), &options.pytest)
}

/// A Python that can import the package.
pub(crate) fn with_package(machine: &Machine) -> Result<Command> {
    add_package(machine, machine.zoo.python()?)
}

/// Lets any Python import the package.
pub(crate) fn add_package(machine: &Machine, python: Command) -> Result<Command> {
    static SITE: Cached<PathBuf> = Cached::new();
    machine.build()?;
    let mut python = machine.vulkan_environment().apply(python);
    python.env("PYTHONPATH", SITE.get(assemble_package)?);
    Ok(python)
}

/// Copies the Python sources and the extension into a package, and returns the folder to import it from.
fn assemble_package() -> Result<PathBuf> {
    let site = shell::target().join("python");
    let package = files::empty_folder(site.join("ferrule"))?;
    for entry in fs::read_dir(shell::root().join("bindings/python/python/ferrule"))? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            files::copy(entry.path(), package.join(entry.file_name()))?;
        }
    }
    let extension = shell::target().join(format!("release/{DLL_PREFIX}ferrule_python{DLL_SUFFIX}"));
    files::copy(extension, package.join(if cfg!(windows) { "_native.pyd" } else { "_native.abi3.so" }))?;
    Ok(site)
}

pub(crate) fn pytest(machine: &Machine, arguments: &[String]) -> Result<()> {
    let mut python = with_package(machine)?;
    python.current_dir(shell::root().join("bindings/python")).args(["-m", "pytest", "--quiet"]);
    if !machine.has(Need::Vulkan) {
        python.args(["-k", "not vulkan"]);
    }
    python.args(arguments).run()
}

/// Compares the type stubs with what the extension really has.
pub(crate) fn check_stubs(machine: &Machine) -> Result<()> {
    with_package(machine)?.args(["-m", "mypy.stubtest", "--mypy-config-file", "mypy.ini", "ferrule._native"]).run()
}
