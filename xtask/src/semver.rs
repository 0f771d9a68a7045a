//! `cargo xtask semver REVISION`: whether what was written against a revision still compiles.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::c::HEADER;
use crate::files;
use crate::machine::{Machine, Need};
use crate::shell::{self, Run, cargo};
use crate::zoo::Zoo;

/// The packages that are no Rust library for users.
const WITHOUT_INTERFACE: &[&str] = &["ferrule-c", "ferrule-cli", "ferrule-examples", "ferrule-python", "xtask"];

const RUSTDOC_FLAGS: &str =
    "-Zunstable-options --output-format=json --document-private-items --document-hidden-items --cap-lints=allow";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The release to compare the working tree with: a tag, a branch or a commit
    revision: String,
}

pub(crate) fn run(Options { revision }: &Options) -> Result<()> {
    let missing = "this needs `cargo install --locked cargo-semver-checks`";
    cargo("semver-checks --version").read().context(missing)?;
    let old_header = shell::command("git").args(["show", &format!("{revision}:{HEADER}")]).read()?;

    let old = describe("old", |source| {
        let archive = source.with_extension("tar");
        shell::command("git").args(["archive", revision, "--output"]).arg(&archive).run()?;
        shell::command("tar").arg("-xmf").arg(&archive).arg("-C").arg(source).run()
    })?;
    let new = describe("new", |source| {
        for file in files::list()? {
            files::write(source.join(&file), fs::read(shell::root().join(&file))?)?;
        }
        Ok(())
    })?;

    let mut broken = Vec::new();
    for entry in fs::read_dir(&old)? {
        let file = entry?.file_name();
        // A release may add, and nothing else, whatever its version number says.
        let mut check = cargo("semver-checks --release-type minor");
        check.arg("--baseline-rustdoc").arg(old.join(&file)).arg("--current-rustdoc").arg(new.join(&file));
        if check.run().is_err() {
            broken.push(Path::new(&file).with_extension("").display().to_string());
        }
    }
    let new_header = fs::read_to_string(shell::root().join(HEADER))?;
    broken.extend(lost_declarations(&old_header, &new_header).iter().map(|lost| format!("ferrule.h: {lost}")));
    ensure!(broken.is_empty(), "these break what {revision} promised:\n    {}", broken.join("\n    "));
    eprintln!("The crates and the C header keep all that {revision} promised.");
    Ok(())
}

/// A folder with rustdoc's JSON for each library among the sources that `unpack` writes.
///
/// Both revisions are built with their own lock file, and in one place, so that they share the dependencies' build.
/// Cargo tells them apart by the files' times, which must therefore be new.
fn describe(name: &str, unpack: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = shell::target().join("semver");
    let source = files::empty_folder(folder.join("source"))?;
    let build = folder.join("build");
    unpack(&source)?;
    let written = files::empty_folder(build.join("doc"))?;
    let mut doc = cargo("doc --locked --no-deps --lib --workspace --features");
    doc.arg("ferrule-api/hub,ferrule-api/image,ferrule-runtime/suite");
    if Machine::new(&Zoo::default()).has(Need::Mpi) {
        doc.arg("--features=ferrule-api/mpi");
    }
    doc.args(WITHOUT_INTERFACE.iter().flat_map(|package| ["--exclude", package]));
    doc.env("RUSTC_BOOTSTRAP", "1").env("RUSTDOCFLAGS", RUSTDOC_FLAGS).env("CARGO_TARGET_DIR", &build);
    doc.current_dir(&source).run()?;

    let described = files::empty_folder(folder.join(name))?;
    for entry in fs::read_dir(written)? {
        let entry = entry?;
        if entry.path().extension().is_some_and(|extension| extension == "json") {
            fs::rename(entry.path(), described.join(entry.file_name()))?;
        }
    }
    ensure!(fs::read_dir(&described)?.next().is_some(), "rustdoc has described no crate");
    Ok(described)
}

/// Each function, constant and whole struct of the old header that the new one does not have word for word.
fn lost_declarations(old: &str, new: &str) -> Vec<String> {
    let kept: HashSet<String> = declarations(new).into_iter().collect();
    declarations(old).into_iter().filter(|declaration| !kept.contains(declaration)).collect()
}

fn declarations(header: &str) -> Vec<String> {
    let mut all = Vec::new();
    let mut current = Vec::new();
    let mut in_struct = false;
    let is_code = |line: &&str| !line.is_empty() && !line.starts_with(['/', '*']);
    for line in header.lines().map(str::trim).filter(is_code) {
        current.push(line);
        in_struct = if line.ends_with('{') { line.contains("struct") } else { in_struct && !line.starts_with('}') };
        let is_constant = line.contains('=');
        if !in_struct && (is_constant || line.starts_with('#') || line.ends_with([';', '{', '}'])) {
            all.push(std::mem::take(&mut current).join(" "));
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_may_gain_functions_and_constants_but_no_fields() {
        let old = "enum E {\n  A = 0,\n};\ntypedef struct S {\n  int a;\n} S;\n// Old.\nint f(int a,\n      int b);\n";
        let cases = [
            ("// Old.", "// New.\nint g(void);", None),
            ("A = 0,", "A = 0,\n  B = 1,", None),
            ("A = 0,", "A = 1,", Some("A = 0,")),
            ("int a;", "int a;\n  int b;", Some("typedef struct S { int a; } S;")),
            ("int b)", "long b)", Some("int f(int a, int b);")),
        ];
        for (before, after, lost) in cases {
            assert_eq!(lost_declarations(old, &old.replace(before, after)), lost.as_slice(), "{after}");
        }
    }
}
