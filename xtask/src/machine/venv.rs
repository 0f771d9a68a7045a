//! The Python environments in `target/venv` and `target/jobs-venv`.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, fs};

use anyhow::{Result, bail};

use super::conda;
use crate::shell::{self, Run};

/// The requirements of all scripts, in `xtask/scripts`.
pub(crate) const REQUIREMENTS: &str = "requirements.txt";

/// The names under which to look for Python 3.11 or newer.
const INTERPRETERS: &[&str] = &["python3", "python", "python3.13", "python3.12", "python3.11"];

/// A way to make an environment that has pip.
pub(super) enum Method {
    Venv(&'static str),
    /// Debian's Python has no `ensurepip` without `python3-venv`, but its own pip can install into an environment.
    VenvWithOuterPip(&'static str),
    Conda,
}

impl Method {
    pub(super) fn find() -> Result<Self> {
        for &python in INTERPRETERS {
            let accepts = |arguments: &[&str]| shell::command(python).args(arguments).probe().is_some();
            if !accepts(&["-c", "import sys, venv; sys.exit(sys.version_info < (3, 11))"]) {
                continue;
            }
            if accepts(&["-m", "ensurepip", "--version"]) {
                return Ok(Self::Venv(python));
            }
            // `pip --python` came with pip 22.3.
            if accepts(&["-c", "import pip, sys; sys.exit([int(n) for n in pip.__version__.split('.')[:2]] < [22, 3])"])
            {
                return Ok(Self::VenvWithOuterPip(python));
            }
        }
        if conda::installer().is_none() {
            bail!("there is no Python 3.11 or newer with venv and pip, and {}", conda::MISSING);
        }
        Ok(Self::Conda)
    }

    fn create(&self, folder: &Path) -> Result<()> {
        match self {
            Self::Venv(outer) => shell::command(outer).args(["-m", "venv", "--clear"]).arg(folder).run(),
            Self::VenvWithOuterPip(outer) => {
                shell::command(outer).args(["-m", "venv", "--clear", "--without-pip"]).arg(folder).run()?;
                let mut pip = shell::command(outer);
                pip.args(["-m", "pip", "--python"]).arg(python(folder)).args(["install", "--quiet", "pip"]).run()
            }
            Self::Conda => conda::create(folder, &["python=3.12", "pip"]),
        }
    }
}

fn folder() -> PathBuf {
    shell::target().join("venv")
}

fn python(folder: &Path) -> PathBuf {
    folder.join(if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" })
}

fn source(requirements: &str) -> PathBuf {
    shell::root().join("xtask/scripts").join(requirements)
}

pub(super) fn is_current(requirements: &str) -> bool {
    is_installed(&folder(), requirements)
}

/// Whether a file of requirements was installed as it is now. The environment keeps a copy of each.
fn is_installed(folder: &Path, requirements: &str) -> bool {
    let Ok(installed) = fs::read(folder.join(requirements)) else { return false };
    python(folder).exists() && fs::read(source(requirements)).is_ok_and(|wanted| wanted == installed)
}

/// The environment's Python, after installing a file of requirements if need be.
pub(crate) fn python_with(requirements: &str) -> Result<PathBuf> {
    install(&folder(), requirements)
}

/// A Python with the libraries of `jobs.py`, whose versions conflict with those of the other scripts.
pub(crate) fn python_for_jobs() -> Result<PathBuf> {
    match env::var_os("FERRULE_JOBS_PYTHON") {
        Some(python) => Ok(python.into()),
        None => install(&shell::target().join("jobs-venv"), "requirements-jobs.txt"),
    }
}

fn install(folder: &Path, requirements: &str) -> Result<PathBuf> {
    static INSTALLING: Mutex<()> = Mutex::new(());
    let _lock = INSTALLING.lock();
    if !is_installed(folder, requirements) {
        shell::say(format!("installing {requirements} into {}", folder.display()));
        if shell::command(python(folder)).args(["-m", "pip", "--version"]).probe().is_none() {
            Method::find()?.create(folder)?;
        }
        let mut pip = shell::command(python(folder));
        pip.args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile", "-r"]);
        pip.arg(source(requirements)).run()?;
        fs::copy(source(requirements), folder.join(requirements))?;
    }
    Ok(python(folder))
}
