//! Python with the scripts' requirements, and the reference models that `zoo.py` writes.

use std::fs;
use std::path::{self, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::Result;

use crate::machine::venv;
use crate::shell::{self, Run};

/// The smallest model with pretrained weights from the hub.
pub(crate) const SMALL_MODEL: &str = "minilm";

/// Where Python and the models are.
#[derive(clap::Args, Default)]
pub(crate) struct Zoo {
    /// A Python that already has xtask/scripts/requirements.txt [default: $FERRULE_PYTHON, else target/venv]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<PathBuf>,
    /// Where the models are kept [default: $FERRULE_ZOO, else target/zoo]
    #[arg(long, value_name = "DIR")]
    zoo: Option<PathBuf>,
}

/// A row of `zoo.py list`.
struct ListedModel {
    name: String,
    needs_pytorch: bool,
}

fn flag_or_variable(flag: &Option<PathBuf>, variable: &str) -> Option<PathBuf> {
    let path = flag.clone().or_else(|| std::env::var_os(variable).map(PathBuf::from))?;
    // Commands start in the workspace's folder. A bare name may be a program on PATH.
    Some(if path.components().count() > 1 { path::absolute(&path).unwrap_or(path) } else { path })
}

impl Zoo {
    /// The folder that holds one folder for each model.
    pub(crate) fn folder(&self) -> PathBuf {
        shell::root().join(flag_or_variable(&self.zoo, "FERRULE_ZOO").unwrap_or_else(|| shell::target().join("zoo")))
    }

    /// The Python that the user has chosen, in which nothing is installed.
    pub(crate) fn own_python(&self) -> Option<PathBuf> {
        flag_or_variable(&self.python, "FERRULE_PYTHON")
    }

    /// Python with the basic requirements.
    pub(crate) fn python(&self) -> Result<Command> {
        self.python_with(venv::REQUIREMENTS)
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

    /// Python with the requirements in this file of `xtask/scripts`.
    pub(crate) fn python_with(&self, requirements: &str) -> Result<Command> {
        match self.own_python() {
            Some(python) => Ok(shell::command(python)),
            None => Ok(shell::command(venv::python_with(requirements)?)),
        }
    }

    fn list(&self) -> Result<Vec<ListedModel>> {
        let table = self.script("zoo.py")?.arg("list").read()?;
        let rows = table.lines().filter_map(|line| {
            let mut words = line.split_whitespace();
            Some(ListedModel { name: words.next()?.into(), needs_pytorch: words.next()? == "export" })
        });
        Ok(rows.collect())
    }

    /// The names of all models.
    pub(crate) fn names(&self) -> Result<Vec<String>> {
        Ok(self.list()?.into_iter().map(|model| model.name).collect())
    }

    /// Writes those of the named models that are missing, and returns the folders of all of them.
    pub(crate) fn get(&self, names: &[impl AsRef<str>]) -> Result<Vec<PathBuf>> {
        static WRITING: Mutex<()> = Mutex::new(());
        let _lock = WRITING.lock();
        let folder = self.folder();
        let missing: Vec<&str> = names.iter().map(AsRef::as_ref).filter(|name| !folder.join(name).exists()).collect();
        if !missing.is_empty() {
            if self.list()?.iter().any(|model| model.needs_pytorch && missing.contains(&model.name.as_str())) {
                self.python_with_pytorch()?;
            }
            self.script("zoo.py")?.args(["get", "--dir"]).arg(&folder).args(missing).run()?;
        }
        Ok(names.iter().map(|name| folder.join(name.as_ref())).collect())
    }

    /// What a model is, if it only stands in for the one of that name.
    pub(crate) fn stand_in(&self, name: &str) -> Option<String> {
        Some(fs::read_to_string(self.folder().join(name).join("note.txt")).ok()?.trim().to_string())
    }
}
