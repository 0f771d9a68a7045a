//! `cargo xtask tidy`: the rules of the codebase that a machine can check.

mod crates;
mod sources;

use std::fs;

use anyhow::{Result, ensure};

use crate::shell;

pub(crate) fn run() -> Result<()> {
    let mut problems = crates::check()?;
    for path in shell::files(".")? {
        problems.extend(sources::check(&path, &fs::read(shell::root().join(&path))?));
    }
    for problem in problems.iter() {
        eprintln!("{problem}");
    }
    ensure!(problems.is_empty(), "tidy found {} problems", problems.len());
    Ok(())
}
