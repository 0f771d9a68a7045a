//! Runs the examples in the manual's pages and the READMEs.
//!
//! Blocks of `rust`, `python` and `c` run unless they are marked `ignore`, and blocks of `sh` if they are marked `run`.
//! The blocks of one language in a page are one program, so each may use what those before it have made.

pub(crate) mod released;

use std::collections::BTreeMap;
use std::env::consts::EXE_SUFFIX;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::c::{Linking, Prefix};
use crate::machine::{Machine, Need};
use crate::shell::{self, Failures, Run};
use crate::zoo::Zoo;
use crate::{files, python};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Markdown files [default: all]
    pages: Vec<String>,
    #[command(flatten)]
    zoo: Zoo,
}

/// `cargo xtask manual`.
pub(crate) fn run(options: &Options) -> Result<()> {
    check(&Machine::new(&options.zoo), &options.pages)
}

/// Runs the examples of the chosen pages, or of all if none is chosen.
pub(crate) fn check(machine: &Machine, chosen: &[String]) -> Result<()> {
    let sandbox = Sandbox::new(machine, "manual")?;
    let mut pages = chosen.to_vec();
    if pages.is_empty() {
        pages = files::list()?.into_iter().filter(|path| path.ends_with(".md") && !is_doctest(path)).collect();
    }
    let mut failures = Failures::default();
    for page in &pages {
        let text = fs::read_to_string(shell::root().join(page)).with_context(|| format!("cannot read {page}"))?;
        for (language, blocks) in examples(&text) {
            failures.record(sandbox.run(page, language, &blocks));
        }
    }
    failures.finish()
}

/// Whether the page is a README that its crate includes as documentation, and has only Rust for rustdoc to run.
fn is_doctest(page: &str) -> bool {
    let Some(folder) = page.strip_suffix("README.md") else { return false };
    let read = |path: &str| fs::read_to_string(shell::root().join(path)).unwrap_or_default();
    read(&format!("{folder}src/lib.rs")).contains(r#"include_str!("../README.md")"#)
        && examples(&read(page)).keys().all(|&language| language == "rust")
}

/// The code of the blocks that are to run, by language.
fn examples(page: &str) -> BTreeMap<&str, Vec<String>> {
    let mut lines = page.lines();
    let mut examples = BTreeMap::<_, Vec<_>>::new();
    while let Some(fence) = lines.find_map(|line| line.strip_prefix("```")) {
        let code = lines.by_ref().take_while(|line| *line != "```").flat_map(|line| [line, "\n"]).collect();
        match fence.split([' ', ',']).collect::<Vec<_>>().as_slice() {
            [language @ ("rust" | "python" | "c")] | [language @ "sh", "run"] => {
                examples.entry(*language).or_default().push(code)
            }
            _ => {}
        }
    }
    examples
}

/// Nests each block in the scope of the one before. As in rustdoc, a line that starts with `# ` is hidden code.
fn rust_program(blocks: &[String]) -> String {
    let mut program = "#![allow(unused)]\nfn main() -> Result<(), Box<dyn std::error::Error>> {\n".to_owned();
    for block in blocks {
        program += "{\n";
        for line in block.lines() {
            let code = line.strip_prefix("# ").unwrap_or(line);
            // A doctest ends with this, to name its error type.
            if !code.starts_with("Ok::<") {
                program += &format!("{code}\n");
            }
        }
        if block.contains("fn main(") {
            program += "assert_eq!(std::process::Termination::report(main()), std::process::ExitCode::SUCCESS);\n";
        }
    }
    format!("{program}{}\nOk(())\n}}\n", "}".repeat(blocks.len()))
}

/// A folder in which examples are compiled against the shared build, and run.
struct Sandbox<'a> {
    machine: &'a Machine<'a>,
    folder: PathBuf,
    c_library: Prefix,
}

impl<'a> Sandbox<'a> {
    fn new(machine: &'a Machine<'a>, name: &str) -> Result<Self> {
        machine.build()?;
        let folder = shell::target().join(name);
        Ok(Self { machine, c_library: Prefix::install("release", folder.join("c"))?, folder })
    }

    /// Runs a page's blocks of one language.
    fn run(&self, page: &str, language: &str, blocks: &[String]) -> Result<()> {
        if language == "python" && !self.machine.has(Need::Python) {
            shell::say(format!("{page}: {language}, skipped"));
            return Ok(());
        }
        shell::say(format!("{page}: {language}"));
        let folder = self.working_folder()?;
        let context = || format!("the {language} examples of {page}");
        let mut example = self.prepare(&folder, language, blocks).with_context(context)?;
        example.current_dir(&folder).read().with_context(context)?;
        Ok(())
    }

    /// A folder with nothing but `assets`, which examples name as they would in the checkout.
    fn working_folder(&self) -> Result<PathBuf> {
        let folder = files::empty_folder(self.folder.join("page"))?;
        for asset in files::list()?.iter().filter(|path| path.starts_with("assets/")) {
            files::copy(shell::root().join(asset), folder.join(asset))?;
        }
        Ok(folder)
    }

    /// Writes the blocks into `folder`, compiles them if need be, and returns the command that runs them.
    fn prepare(&self, folder: &Path, language: &str, blocks: &[String]) -> Result<Command> {
        let (file, code) = match language {
            "rust" => ("example.rs", rust_program(blocks)),
            "python" => ("example.py", blocks.concat()),
            "c" => ("example.c", blocks.concat()),
            _ => ("example.sh", blocks.concat()),
        };
        let source = folder.join(file);
        files::write(&source, &code)?;
        let program = folder.join(format!("program{EXE_SUFFIX}"));
        match language {
            "rust" => self.machine.build()?.rustc(&code).arg(&source).arg("-o").arg(&program).run()?,
            "c" => self.c_library.compile(&source, &program, Linking::Shared)?,
            "python" => {
                let mut python = python::with_package(self.machine)?;
                python.arg(source);
                return Ok(python);
            }
            _ => {
                let mut bash = Command::new("bash");
                bash.env("PATH", shell::prepend_path("PATH", shell::target().join("release"))?);
                bash.args(["-e", "-o", "pipefail"]).arg(source);
                return Ok(bash);
            }
        }
        Ok(self.machine.vulkan_environment().apply(Command::new(program)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_say_which_blocks_run() {
        let blocks = [("rust", 1), ("rust ignore", 2), ("sh", 3), ("sh run", 4), ("", 5), ("rust", 6), ("c,ignore", 7)];
        let page = blocks.map(|(fence, code)| format!("text\n```{fence}\n{code}\n```\n")).concat();
        let expected = [("rust", vec!["1\n".into(), "6\n".into()]), ("sh", vec!["4\n".to_owned()])];
        assert_eq!(examples(&page), expected.into());
    }
}
