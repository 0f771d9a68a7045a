//! `cargo xtask fuzz`: seeds and runs the targets of `fuzz/`. Their corpus and findings stay in `target/fuzz`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{self, Run, cargo};
use crate::zoo::Zoo;
use crate::{conformance, files};

const TARGETS: [&str; 6] = ["onnx", "module", "gguf", "tensors", "cache", "cluster"];

/// A larger allocation fails, so one that is sized by a file and not checked shows as an abort.
const SANITIZER: &str = "allocator_may_return_null=1:max_allocation_size_mb=256";

/// An input that takes a minute counts as a hang. With so much code, the entropic schedule would take most of the time.
const LIBFUZZER: &str = "-len_control=0 -entropic=0 -mutate_depth=3 -timeout=60 -print_final_stats=1";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to fuzz [default: each in turn]
    #[arg(value_parser = TARGETS)]
    target: Option<String>,
    /// How long each target runs
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    minutes: u32,
    /// Runs the target on this one file, such as a finding
    #[arg(long, value_name = "FILE", requires = "target", conflicts_with = "minutes")]
    replay: Option<std::path::PathBuf>,
    #[command(flatten)]
    zoo: Zoo,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    cargo("fuzz --version").read().context("fuzzing needs a C++ compiler and `cargo install cargo-fuzz`")?;
    let folder = shell::target().join("fuzz");
    for target in TARGETS.into_iter().filter(|target| options.target.as_ref().is_none_or(|only| only == target)) {
        let corpus = folder.join("corpus").join(target);
        let findings = folder.join("findings").join(target);
        let mut fuzzer = fuzzer(target, &folder)?;
        if let Some(file) = &options.replay {
            return fuzzer.arg(std::path::absolute(file)?).run();
        }
        if !corpus.exists() {
            seed(&options.zoo, &folder)?;
        }
        fs::create_dir_all(&findings)?;
        fuzzer.arg(corpus).arg("--").args(LIBFUZZER.split(' '));
        // The smallest language models are larger than any other seed.
        fuzzer.arg(if target == "gguf" { "-max_len=262144" } else { "-max_len=32768" });
        fuzzer.arg(format!("-max_total_time={}", options.minutes * 60));
        fuzzer.arg(format!("-artifact_prefix={}/", findings.display()));
        fuzzer.run().with_context(|| format!("{target} has failed; any finding is in {}", findings.display()))?;
    }
    Ok(())
}

/// Lints `fuzz/`, which is a workspace of its own.
pub(crate) fn lint() -> Result<()> {
    let mut clippy = cargo("clippy --release --locked --no-default-features --manifest-path fuzz/Cargo.toml");
    clippy.arg("--target-dir").arg(shell::target()).args(["--", "--deny", "warnings"]).run()
}

fn fuzzer(target: &str, folder: &Path) -> Result<Command> {
    let mut fuzzer = cargo(&format!("fuzz run {target} --dev --no-trace-compares --codegen-units 64 --target-dir"));
    fuzzer.arg(folder.join("build")).env("TMPDIR", files::empty_folder(folder.join("scratch").join(target))?);
    // RUSTC_BOOTSTRAP lets a stable compiler use the sanitizer.
    fuzzer.envs([("RUSTC_BOOTSTRAP", "1"), ("ASAN_OPTIONS", SANITIZER)]);
    Ok(fuzzer)
}

fn seed(zoo: &Zoo, folder: &Path) -> Result<()> {
    let cases = folder.join("cases");
    let refused = folder.join("bad-files");
    zoo.script("cases.py")?.arg(&cases).run()?;
    zoo.script("cases.py")?.arg("--bad").arg(&refused).run()?;
    shell::build_ferrule()?;
    let mut seeds = zoo.script("seeds.py")?;
    seeds.arg("--ferrule").arg(shell::ferrule().get_program());
    seeds.args([folder.join("corpus"), cases, refused, conformance::node_tests(zoo)?]).run()
}
