//! `cargo xtask tidy`: the rules of the codebase that a machine can check.

mod crates;
mod sources;

use std::fs;

use anyhow::{Result, ensure};

use crate::shell::{self, Run};

pub(crate) fn run() -> Result<()> {
    let mut problems = crates::check()?;
    let listed = shell::command("git").args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"]).read()?;
    for path in listed.split_terminator('\0') {
        // Git still lists a file whose deletion is not staged.
        if let Ok(content) = fs::read(shell::root().join(path)) {
            problems.extend(sources::check(path, &content));
        }
    }
    problems.iter().for_each(|problem| eprintln!("{problem}"));
    ensure!(problems.is_empty(), "tidy found {} problems", problems.len());
    Ok(())
}
