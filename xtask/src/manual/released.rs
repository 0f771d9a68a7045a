//! Programs that were written for the last release must keep working with today's crates.
//!
//! They are taken from git: the code blocks of the released manual and its example backend, which are run, and its
//! other examples, which are type-checked.

use std::env::consts::EXE_SUFFIX;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Sandbox, examples};
use crate::files;
use crate::machine::{Machine, Need};
use crate::shell::{self, Failures, Run};

/// The commit of the last release.
pub(crate) const COMMIT: &str = "46b46842e9e1400be43f4c5183b62c770d0e78dd";

/// Where that commit has its example backend and its other examples.
const BACKEND: &str = "runtime/examples/third_party_backend.rs";
const EXAMPLES: &str = "api/examples/";

/// The released examples use one table of the crate `font8x8`. Its type is all that a type check needs.
const FONT8X8: &str = "pub mod legacy { pub const BASIC_LEGACY: [[u8; 8]; 128] = [[0; 8]; 128]; }";

/// The upgrade steps of `CHANGELOG.md` that the released examples need: a text, and what replaces it.
const UPGRADE_STEPS: &[(&str, &str)] =
    &[("Stream<'s>", "Stream"), ("struct Decoder<'s>", "struct Decoder"), ("impl Decoder<'_>", "impl Decoder")];

pub(crate) fn is_in_history() -> bool {
    shell::command("git").args(["cat-file", "-e", &format!("{COMMIT}:{BACKEND}")]).probe().is_some()
}

pub(crate) fn check(machine: &Machine) -> Result<()> {
    let sandbox = Sandbox::new(machine, "released")?;
    let listed = shell::command("git").args(["ls-tree", "-r", "--name-only", "--full-tree", COMMIT]).read()?;
    let mut failures = Failures::default();
    for page in listed.lines().filter(|path| path.ends_with(".md")) {
        let released = read_released(page)?;
        let current = fs::read_to_string(shell::root().join(page)).unwrap_or_default();
        for (language, blocks) in examples(&released) {
            // The step `manual` runs what has not changed.
            if examples(&current).get(language) != Some(&blocks) {
                failures.record(sandbox.run(&format!("the released {page}"), language, &blocks));
            }
        }
    }
    let folder = files::empty_folder(sandbox.folder.join("sources"))?;
    failures.record(run_backend(machine, &folder).with_context(|| format!("the released {BACKEND}")));
    let paths: Vec<&str> = listed.lines().filter(|path| path.starts_with(EXAMPLES)).collect();
    failures.record(type_check_examples(machine, &folder, &paths));
    failures.finish()
}

fn read_released(path: &str) -> Result<String> {
    shell::command("git").args(["show", &format!("{COMMIT}:{path}")]).read()
}

/// Runs the example backend's `main`, and its tests, which include the backend suite.
fn run_backend(machine: &Machine, folder: &Path) -> Result<()> {
    shell::say(format!("the released {BACKEND}"));
    let code = read_released(BACKEND)?;
    let source = folder.join(BACKEND);
    let program = folder.join(format!("backend{EXE_SUFFIX}"));
    files::write(&source, &code)?;
    for kind in ["--crate-type=bin", "--test"] {
        machine.build()?.rustc(&code).args([kind, "--cap-lints=allow"]).arg(&source).arg("-o").arg(&program).run()?;
        shell::command(&program).run()?;
    }
    Ok(())
}

fn type_check_examples(machine: &Machine, folder: &Path, paths: &[&str]) -> Result<()> {
    let mut all_code = String::new();
    for path in paths {
        let code = UPGRADE_STEPS.iter().fold(read_released(path)?, |code, (old, new)| code.replace(old, new));
        files::write(folder.join(path), &code)?;
        all_code += &code;
    }
    let build = machine.build()?;
    let font = folder.join("libfont8x8.rlib");
    files::write(folder.join("font8x8.rs"), FONT8X8)?;
    build.rustc("").arg("--crate-type=lib").arg(folder.join("font8x8.rs")).arg("-o").arg(&font).run()?;

    let is_program = |path: &&&str| path.ends_with("/main.rs") || !path[EXAMPLES.len()..].contains('/');
    let programs: Vec<&&str> = paths.iter().filter(is_program).collect();
    ensure!(!programs.is_empty(), "{COMMIT} has no examples in {EXAMPLES}");
    let mut failures = Failures::default();
    for path in programs {
        shell::say(format!("the released {path}"));
        let mut rustc = build.rustc(&all_code);
        if build.library("font8x8").is_none() {
            rustc.arg(format!("--extern=font8x8={}", font.display()));
        }
        if machine.has(Need::Mpi) {
            rustc.arg(r#"--cfg=feature="mpi""#);
        }
        rustc.args(["--emit=metadata", "--cap-lints=allow", "--out-dir"]).arg(folder).arg(folder.join(path));
        // The command itself is too long to be worth showing.
        failures.record(rustc.run().map_err(|_| anyhow::anyhow!("the released {path} does not compile")));
    }
    failures.finish()
}
