//! Listing the workspace's files, and writing files along with their folders.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::shell::{self, Run};

/// The workspace's files that git does not ignore, relative to its folder. It needs no git checkout.
pub(crate) fn list() -> Result<Vec<String>> {
    let root = shell::root();
    let mut git = shell::command("git");
    git.args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"]);
    if root.join(".git").exists()
        && let Some(listed) = git.probe()
    {
        // Git still lists a file whose deletion is not staged.
        return Ok(listed.split_terminator('\0').filter(|path| root.join(path).is_file()).map(Into::into).collect());
    }
    let gitignore = fs::read_to_string(root.join(".gitignore")).unwrap_or_default();
    let mut found = Vec::new();
    walk("", &gitignore, &mut found)?;
    found.sort();
    Ok(found)
}

fn walk(folder: &str, gitignore: &str, found: &mut Vec<String>) -> Result<()> {
    for entry in fs::read_dir(shell::root().join(folder))? {
        let entry = entry?;
        let path = format!("{folder}{}", entry.file_name().to_string_lossy());
        // Cargo, pytest and other tools mark their folders with this file.
        if is_ignored(&path, gitignore) || entry.path().join("CACHEDIR.TAG").exists() {
            continue;
        }
        if entry.file_type()?.is_dir() {
            walk(&format!("{path}/"), gitignore, found)?;
        } else {
            found.push(path);
        }
    }
    Ok(())
}

/// Understands the patterns that our `.gitignore` has: `/PATH` from the root, and `NAME` at any depth.
fn is_ignored(path: &str, gitignore: &str) -> bool {
    gitignore.lines().chain([".git"]).any(|line| {
        let pattern = line.trim_end_matches('/');
        match pattern.strip_prefix('/') {
            Some(from_root) => path == from_root,
            None => path.rsplit('/').next() == Some(pattern),
        }
    })
}

/// Makes a folder, in the place of any that is there.
pub(crate) fn empty_folder(folder: PathBuf) -> Result<PathBuf> {
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// Writes a file, and makes the folders above it.
pub(crate) fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
    let path = path.as_ref();
    make_parent(path)?;
    fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))
}

/// Copies a file, and makes the folders above the copy.
pub(crate) fn copy(from: PathBuf, to: PathBuf) -> Result<()> {
    make_parent(&to)?;
    fs::copy(&from, to).with_context(|| format!("cannot copy {}", from.display()))?;
    Ok(())
}

fn make_parent(path: &Path) -> Result<()> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    Ok(())
}

/// The paths in a folder. One that cannot be read counts as empty.
pub(crate) fn children(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(folder) else { return Vec::new() };
    entries.flatten().map(|entry| entry.path()).collect()
}

/// Whether the last component of a path starts with `prefix`.
pub(crate) fn name_starts_with(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_from_the_root_or_at_any_depth() {
        let gitignore = "/target/\n__pycache__/\n";
        for path in ["target", "a/__pycache__", ".git"] {
            assert!(is_ignored(path, gitignore), "{path}");
        }
        for path in ["a/target", "targets", ".github"] {
            assert!(!is_ignored(path, gitignore), "{path}");
        }
    }
}
