//! Runs the examples in the manual's pages and the READMEs.
//!
//! Blocks of `rust`, `python` and `c` run unless they are marked `ignore`, and blocks of `sh` if they are marked `run`.
//! The blocks of one language in a page are one program, so each may use what those before it have made.

use std::collections::BTreeMap;
use std::env::consts::EXE_SUFFIX;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::c::{Linking, Prefix};
use crate::shell::{self, Run};
use crate::zoo::Zoo;
use crate::{python, test};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Markdown files [default: all]
    pages: Vec<String>,
    #[command(flatten)]
    zoo: Zoo,
}

/// `cargo xtask manual`.
pub(crate) fn run(options: &Options) -> Result<()> {
    check(&options.zoo, &options.pages, test::has_mpi())
}

pub(crate) fn check(zoo: &Zoo, chosen: &[String], mpi: bool) -> Result<()> {
    let libraries = Libraries::read(&test::build(mpi).arg("--message-format=json-render-diagnostics").read()?)?;
    let prefix = Prefix::install("release", shell::target().join("manual/c"))?;
    let all = shell::files("*.md")?;
    for page in if chosen.is_empty() { &all } else { chosen } {
        let text = fs::read_to_string(shell::root().join(page)).with_context(|| format!("cannot read {page}"))?;
        for (language, blocks) in examples(&text) {
            eprintln!("{page}: {language}");
            let folder = playground()?;
            let source = folder.join("example");
            let program = folder.join(format!("program{EXE_SUFFIX}"));
            let write = |extension, code| {
                shell::write(source.with_extension(extension), code).map(|()| source.with_extension(extension))
            };
            let mut example = Command::new(&program);
            match language {
                "rust" => libraries.compile(&write("rs", rust_program(&blocks))?, &program)?,
                "c" => prefix.compile(&write("c", blocks.concat())?, &program, Linking::Shared)?,
                "python" => {
                    example = python::with_package(zoo)?;
                    example.arg(write("py", blocks.concat())?);
                }
                _ => example = bash(&write("sh", blocks.concat())?)?,
            }
            example.current_dir(&folder).read().with_context(|| format!("the {language} examples of {page}"))?;
        }
    }
    Ok(())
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

/// Each block in the scope of the one before. As in rustdoc, `# ` starts a line that counts but is not meant to be read.
fn rust_program(blocks: &[String]) -> String {
    let mut program = "#![allow(unused)]\nfn main() -> Result<(), Box<dyn std::error::Error>> {\n".to_owned();
    for block in blocks {
        let lines = block.lines().filter(|line| !line.trim_start_matches("# ").starts_with("Ok::<"));
        let code = lines.map(|line| line.strip_prefix("# ").unwrap_or(line)).collect::<Vec<_>>().join("\n");
        let call = "assert_eq!(std::process::Termination::report(main()), std::process::ExitCode::SUCCESS);";
        program += &format!("{{\n{code}\n{}\n", if code.contains("fn main(") { call } else { "" });
    }
    format!("{program}{}\nOk(())\n}}\n", "}".repeat(blocks.len()))
}

/// An empty folder but for `assets`, which examples name as they would in the checkout.
fn playground() -> Result<PathBuf> {
    let folder = shell::empty_folder(shell::target().join("manual/page"))?;
    for asset in shell::files("assets")?.iter() {
        shell::copy(shell::root().join(asset), folder.join(asset))?;
    }
    Ok(folder)
}

fn bash(script: &Path) -> Result<Command> {
    let mut bash = Command::new("bash");
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([shell::target().join("release")].into_iter().chain(env::split_paths(&path)))?;
    bash.env("PATH", path).args(["-e", "-o", "pipefail"]).arg(script);
    Ok(bash)
}

/// The crates that the workspace's build has made. Examples link to them, and so build nothing but themselves.
#[derive(Default)]
struct Libraries {
    crates: BTreeMap<String, String>,
    native_folders: Vec<String>,
}

impl Libraries {
    fn read(messages: &str) -> Result<Self> {
        let strings = |list: &Value| {
            list.as_array().into_iter().flatten().flat_map(Value::as_str).map(String::from).collect::<Vec<_>>()
        };
        let mut libraries = Self::default();
        for line in messages.lines() {
            let message: Value = serde_json::from_str(line)?;
            libraries.native_folders.extend(strings(&message["linked_paths"]));
            // What only build scripts and macros use is not optimised.
            let is_for_programs = message["profile"]["opt_level"] != "0";
            let rlib =
                strings(&message["filenames"]).into_iter().find(|file| file.ends_with(".rlib") && is_for_programs);
            libraries.crates.extend(message["target"]["name"].as_str().map(String::from).zip(rlib));
        }
        Ok(libraries)
    }

    fn compile(&self, source: &Path, program: &Path) -> Result<()> {
        let code = fs::read_to_string(source)?;
        let mut rustc = shell::command("rustc");
        rustc.args(["--edition=2024", "-o"]).args([program, source]);
        rustc.arg(format!("-Ldependency={}", shell::target().join("release/deps").display()));
        rustc.args(self.native_folders.iter().map(|folder| format!("-L{folder}")));
        let named = self.crates.iter().filter(|(name, _)| code.contains(&format!("{name}::")));
        rustc.args(named.map(|(name, rlib)| format!("--extern={name}={rlib}"))).run()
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
