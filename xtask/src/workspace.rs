//! The workspace's packages, and the one release build that all tests share.
//!
//! Cargo resolves features for the packages that a command selects, so another selection would compile the
//! dependencies again. Tests therefore start this build's programs directly, and link snippets to its libraries.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;

use crate::shell::{self, Run};

/// The examples that a test runs. Clippy checks the others, which saves linking them.
const EXAMPLES: &[&str] = &[
    "classify",
    "fine_tune",
    "generate",
    "llama",
    "sequence_classifier",
    "linear_step",
    "scattering",
    "search",
    "train_steps",
    "upscale_with_ort",
];

/// A package, as `cargo metadata` describes it.
#[derive(Deserialize)]
pub(crate) struct Package {
    pub(crate) name: String,
    pub(crate) manifest_path: PathBuf,
    pub(crate) license: Option<String>,
    pub(crate) description: Option<String>,
    pub(crate) readme: Option<PathBuf>,
    pub(crate) dependencies: Vec<Dependency>,
    pub(crate) features: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize)]
pub(crate) struct Dependency {
    pub(crate) name: String,
    /// The version requirement, such as `^0.1.0`.
    pub(crate) req: String,
}

pub(crate) fn packages() -> Result<Vec<Package>> {
    #[derive(Deserialize)]
    struct Metadata {
        packages: Vec<Package>,
    }
    let metadata = shell::cargo("metadata --no-deps --format-version 1").read()?;
    Ok(serde_json::from_str::<Metadata>(&metadata)?.packages)
}

/// A Cargo command with the packages, features and profile of the shared build. xtask has a profile of its own.
pub(crate) fn cargo(arguments: &str, mpi: bool) -> Result<Command> {
    let mut cargo = shell::cargo(&format!("{arguments} --release --locked --workspace --exclude xtask"));
    for package in packages()? {
        if mpi && package.features.contains_key("mpi") {
            cargo.arg(format!("--features={}/mpi", package.name));
        }
    }
    Ok(cargo)
}

/// What the shared build has made.
#[derive(Default)]
pub(crate) struct Build {
    pub(crate) test_programs: Vec<TestProgram>,
    /// The rlib of each crate, ours or a dependency.
    libraries: BTreeMap<String, PathBuf>,
    /// Where build scripts tell the linker to search.
    native_folders: Vec<String>,
}

pub(crate) struct TestProgram {
    /// The folder of its package, in which Cargo would start it.
    pub(crate) folder: PathBuf,
    /// The name of its Cargo target.
    pub(crate) name: String,
    pub(crate) executable: PathBuf,
}

/// A line of `cargo build --message-format=json`.
#[derive(Deserialize)]
#[serde(tag = "reason", rename_all = "kebab-case")]
enum Message {
    CompilerArtifact(Artifact),
    BuildScriptExecuted {
        linked_paths: Vec<String>,
    },
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct Artifact {
    manifest_path: PathBuf,
    target: Target,
    profile: Profile,
    filenames: Vec<PathBuf>,
    executable: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
}

#[derive(Deserialize)]
struct Profile {
    opt_level: String,
    test: bool,
}

impl Build {
    pub(crate) fn run(mpi: bool) -> Result<Self> {
        let mut build = cargo("build --keep-going --lib --bins --tests", mpi)?;
        for example in EXAMPLES {
            build.args(["--example", example]);
        }
        Self::parse(&build.arg("--message-format=json-render-diagnostics").read()?)
    }

    fn parse(messages: &str) -> Result<Self> {
        let mut build = Self::default();
        // A procedural macro may print other lines.
        for line in messages.lines().filter(|line| line.starts_with('{')) {
            match serde_json::from_str(line)? {
                Message::CompilerArtifact(artifact) => build.add(artifact),
                Message::BuildScriptExecuted { linked_paths } => build.native_folders.extend(linked_paths),
                Message::Other => {}
            }
        }
        build.test_programs.sort_by(|a, b| (&a.folder, &a.name).cmp(&(&b.folder, &b.name)));
        Ok(build)
    }

    fn add(&mut self, artifact: Artifact) {
        let name = artifact.target.name;
        if artifact.profile.test
            && let Some(executable) = artifact.executable
        {
            self.test_programs.push(TestProgram {
                folder: artifact.manifest_path.with_file_name(""),
                name,
                executable,
            });
        } else if let Some(rlib) = artifact.filenames.into_iter().find(|file| file.extension() == Some("rlib".as_ref()))
        {
            // A crate that macros use too is built twice. Their copy is the one that is not optimised.
            if artifact.profile.opt_level != "0" || !self.libraries.contains_key(&name) {
                self.libraries.insert(name, rlib);
            }
        }
    }

    pub(crate) fn library(&self, name: &str) -> Option<&Path> {
        self.libraries.get(name).map(PathBuf::as_path)
    }

    /// `rustc`, with each of the build's crates that `code` names.
    pub(crate) fn rustc(&self, code: &str) -> Command {
        let mut rustc = shell::command(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc.arg("--edition=2024").arg(format!("-Ldependency={}", shell::target().join("release/deps").display()));
        for folder in &self.native_folders {
            rustc.arg(format!("-L{folder}"));
        }
        for (name, rlib) in &self.libraries {
            if code.contains(&format!("{name}::")) {
                rustc.arg(format!("--extern={name}={}", rlib.display()));
            }
        }
        rustc
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn artifact(file: &str, opt_level: &str, test: bool) -> String {
        let message = json!({
            "reason": "compiler-artifact",
            "manifest_path": "a/Cargo.toml",
            "target": { "name": "a" },
            "profile": { "opt_level": opt_level, "test": test },
            "filenames": [file],
            "executable": if test { Some(file) } else { None },
        });
        format!("{message}\n")
    }

    #[test]
    fn messages_give_test_programs_and_optimised_libraries() {
        let messages = [
            artifact("early.rlib", "0", false),
            artifact("optimised.rlib", "3", false),
            artifact("late.rlib", "0", false),
            artifact("a-1234", "3", true),
            r#"{"reason":"build-finished","success":true}"#.into(),
        ];
        let build = Build::parse(&messages.concat()).unwrap();
        assert_eq!(build.library("a"), Some(Path::new("optimised.rlib")));
        assert_eq!(build.test_programs.len(), 1);
        assert_eq!(build.test_programs[0].folder, Path::new("a"));
    }
}
