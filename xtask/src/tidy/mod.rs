//! `cargo xtask tidy`: the rules of the codebase that a machine can check.

mod crates;
mod features;
mod links;
mod sources;

use std::fs;

use anyhow::{Result, ensure};

use crate::{files, shell};

pub(crate) fn run() -> Result<()> {
    let mut problems = crates::check()?;
    problems.extend(features::check()?);
    for path in files::list()? {
        let content = fs::read(shell::root().join(&path))?;
        problems.extend(sources::check(&path, &content));
        if path.ends_with(".md") {
            problems.extend(links::check(&path, &String::from_utf8_lossy(&content)));
        }
    }
    for problem in &problems {
        eprintln!("{problem}");
    }
    ensure!(problems.is_empty(), "tidy found {} problems", problems.len());
    Ok(())
}
