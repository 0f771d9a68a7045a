//! Installing programs from conda-forge, under `target/`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::shell::{self, Run};

pub(super) const MISSING: &str = "there is no micromamba, mamba or conda on PATH";

/// The first installer that is on `PATH`.
pub(super) fn installer() -> Option<&'static str> {
    ["micromamba", "mamba", "conda"].into_iter().find(|program| shell::is_on_path(program))
}

/// Makes an environment with these packages, in the place of any that is there.
pub(super) fn create(prefix: &Path, packages: &[&str]) -> Result<()> {
    let mut create = shell::command(installer().context(MISSING)?);
    if prefix.exists() {
        fs::remove_dir_all(prefix)?;
    }
    create.env("CONDA_PKGS_DIRS", shell::target().join("conda-packages"));
    create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"]);
    create.arg(prefix).args(packages).run()
}
