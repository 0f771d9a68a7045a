//! Python with the scripts' requirements, and the reference models that `zoo.py` writes.

use std::fs;
use std::path::{self, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{self, Run};

/// Where Python and the models are.
#[derive(clap::Args)]
pub(crate) struct Zoo {
    /// A Python that already has xtask/scripts/requirements.txt [default: $FERRULE_PYTHON, else target/venv]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<PathBuf>,
    /// Where the models are kept [default: $FERRULE_ZOO, else target/zoo]
    #[arg(long, value_name = "DIR")]
    zoo: Option<PathBuf>,
}

/// A row of `zoo.py list`.
struct Listed {
    name: String,
    needs_pytorch: bool,
}

fn chosen(flag: &Option<PathBuf>, variable: &str) -> Option<PathBuf> {
    let path = flag.clone().or_else(|| std::env::var_os(variable).map(PathBuf::from))?;
    // Commands start in the workspace's folder. A bare name may be a program on PATH.
    Some(if path.components().count() > 1 { path::absolute(&path).unwrap_or(path) } else { path })
}

impl Zoo {
    /// The folder that holds one folder for each model.
    pub(crate) fn folder(&self) -> PathBuf {
        shell::root().join(chosen(&self.zoo, "FERRULE_ZOO").unwrap_or_else(|| shell::target().join("zoo")))
    }

    /// Python with the basic requirements.
    pub(crate) fn python(&self) -> Result<Command> {
        self.python_with("requirements.txt")
    }

    /// Python with PyTorch too.
    pub(crate) fn python_with_pytorch(&self) -> Result<Command> {
        self.python_with("requirements-export.txt")
    }

    /// One of the scripts in `xtask/scripts`.
    pub(crate) fn script(&self, name: &str) -> Result<Command> {
        let mut python = self.python()?;
        python.arg(format!("xtask/scripts/{name}"));
        Ok(python)
    }

    /// The user's Python as it is, or our own after installing `requirements` unless they are there unchanged.
    fn python_with(&self, requirements: &str) -> Result<Command> {
        if let Some(python) = chosen(&self.python, "FERRULE_PYTHON") {
            return Ok(shell::command(python));
        }
        let venv = shell::target().join("venv");
        let python = venv.join(if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" });
        let wanted = shell::root().join("xtask/scripts").join(requirements);
        let installed = venv.join(requirements);
        if !python.exists() || fs::read(&installed).ok() != Some(fs::read(&wanted)?) {
            eprintln!("installing {requirements} into {}", venv.display());
            let made = shell::command("python3").args(["-m", "venv"]).arg(&venv).run();
            made.context("the scripts need Python 3.11 or newer, with venv")?;
            shell::command(&python).args(["-m", "pip", "install", "--quiet", "-r"]).arg(&wanted).run()?;
            fs::copy(wanted, installed)?;
        }
        Ok(shell::command(python))
    }

    fn list(&self) -> Result<Vec<Listed>> {
        let table = self.script("zoo.py")?.arg("list").read()?;
        let rows = table.lines().filter_map(|line| {
            let mut words = line.split_whitespace();
            Some(Listed { name: words.next()?.into(), needs_pytorch: words.next()? == "export" })
        });
        Ok(rows.collect())
    }

    /// Writes those of the named models that are missing, and returns their names. No names means all.
    pub(crate) fn get(&self, names: &[impl ToString]) -> Result<Vec<String>> {
        let listed = self.list()?;
        let folder = self.folder();
        let names: Vec<String> = match names {
            [] => listed.iter().map(|model| model.name.clone()).collect(),
            _ => names.iter().map(ToString::to_string).collect(),
        };
        let missing: Vec<&String> = names.iter().filter(|name| !folder.join(name).exists()).collect();
        if listed.iter().any(|model| model.needs_pytorch && missing.contains(&&model.name)) {
            self.python_with_pytorch()?;
        }
        if !missing.is_empty() {
            self.script("zoo.py")?.args(["get", "--dir"]).arg(folder).args(missing).run()?;
        }
        Ok(names)
    }

    /// What a model is, if it only stands in for the one of that name.
    pub(crate) fn stand_in(&self, name: &str) -> Option<String> {
        Some(fs::read_to_string(self.folder().join(name).join("note.txt")).ok()?.trim().to_string())
    }
}
