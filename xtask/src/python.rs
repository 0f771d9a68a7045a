//! The Python package, put together from Cargo's own build of the extension, and its tests.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::shell::{self, Run, VALIDATE};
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
    shell::cargo("build --release --locked --package ferrule-python").run()?;
    pytest(&options.zoo)?.args(&options.pytest).run()
}

/// A Python that can import the package, with the extension that was built last.
pub(crate) fn with_package(zoo: &Zoo) -> Result<Command> {
    let site = shell::target().join("python");
    let package = shell::empty_folder(site.join("ferrule"))?;
    for entry in fs::read_dir(shell::root().join("bindings/python/python/ferrule"))? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            shell::copy(entry.path(), package.join(entry.file_name()))?;
        }
    }
    let built = shell::target().join(format!("release/{DLL_PREFIX}ferrule_python{DLL_SUFFIX}"));
    shell::copy(built, package.join(if cfg!(windows) { "_native.pyd" } else { "_native.abi3.so" }))?;
    let mut python = zoo.python()?;
    python.env("PYTHONPATH", site).env(VALIDATE, "1");
    Ok(python)
}

pub(crate) fn pytest(zoo: &Zoo) -> Result<Command> {
    let mut python = with_package(zoo)?;
    python.current_dir(shell::root().join("bindings/python")).args(["-m", "pytest", "--quiet"]);
    Ok(python)
}

/// Holds the stubs to what the extension really has.
pub(crate) fn check_stubs(zoo: &Zoo) -> Result<()> {
    with_package(zoo)?.args(["-m", "mypy.stubtest", "--mypy-config-file", "mypy.ini", "ferrule._native"]).run()
}
