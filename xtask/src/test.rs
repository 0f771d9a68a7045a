//! `cargo xtask test`: every check, quick ones first. All Rust code is built once, in the release profile.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::shell::{self, Run, VALIDATE, cargo};
use crate::zoo::Zoo;
use crate::{conformance, refusals, tidy};

/// The models that must pass on every device. None of them needs PyTorch.
const SAMPLE: &[&str] = &["super-resolution", "super-resolution-dynamic", "resnet50", "minilm"];
/// Features of `api` that are built alone. Those with large dependencies are kept for `--all`.
const LIGHT_FEATURES: &[&str] = &["", "cpu", "onnx", "files", "image"];
const HEAVY_FEATURES: &[&str] = &["vulkan", "hub"];

const NO_VULKAN: &str = "there is no Vulkan driver. On Debian, a software one and the tools that check it come with\n    \
    apt-get install mesa-vulkan-drivers libvulkan1 vulkan-validationlayers spirv-tools";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Also check the rest of the zoo (3 GB; needs PyTorch) and all node tests on Vulkan, and build each heavy feature alone.
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    zoo: Zoo,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let Options { all, zoo } = options;
    step("rustfmt", || cargo("fmt --all --check").run())?;
    step("tidy", tidy::run)?;
    for tool in ["ruff format --check", "ruff check", "mypy"] {
        step(tool, || zoo.python()?.arg("-m").args(tool.split(' ')).run())?;
    }
    step("clippy", || cargo("clippy --release --locked --workspace --all-targets -- --deny warnings").run())?;
    step("each feature of api alone", || features_alone(*all))?;
    step("build", || cargo("build --release --locked --workspace --all-targets").run())?;

    let vulkan = has_vulkan()?;
    ensure!(vulkan || std::env::var_os("CI").is_none(), "{NO_VULKAN}");
    step("Rust tests", || rust_tests(vulkan))?;
    step("writing the models", || zoo.get(SAMPLE).map(drop))?;
    step("files to refuse", || refusals::check(zoo))?;
    let mut devices = vec!["cpu"];
    devices.extend(vulkan.then_some("vulkan"));
    for device in devices {
        step(&format!("real models on {device}"), || {
            check(device, SAMPLE.iter().map(|model| zoo.folder().join(model)))
        })?;
        step(&format!("awkward models on {device}"), || awkward_models(zoo, device))?;
        step(&format!("ONNX node tests on {device}"), || conformance::gate(zoo, device, *all || device == "cpu"))?;
        if *all {
            step(&format!("the rest of the zoo on {device}"), || rest_of_zoo(zoo, device))?;
        }
    }
    for (model, note) in SAMPLE.iter().filter_map(|model| Some((model, zoo.stand_in(model)?))) {
        eprintln!("note: {model} was a stand-in: {note}");
    }
    if vulkan {
        eprintln!("\nAll checks passed.");
    } else {
        eprintln!("\nWARNING: ALL VULKAN TESTS WERE SKIPPED: {NO_VULKAN}\nThe other checks passed.");
    }
    Ok(())
}

fn step(name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    eprintln!("\n==== {name}");
    let start = Instant::now();
    work().with_context(|| format!("failed: {name}"))?;
    eprintln!("==== {name}: passed in {:.0} s", start.elapsed().as_secs_f64());
    Ok(())
}

fn features_alone(all: bool) -> Result<()> {
    LIGHT_FEATURES.iter().chain(if all { HEAVY_FEATURES } else { &[] }).try_for_each(|feature| {
        let mut clippy = cargo("clippy --release --locked --package ferrule-api --no-default-features --features");
        clippy.args([feature, "--", "--deny", "warnings"]).run()
    })
}

fn has_vulkan() -> Result<bool> {
    Ok(shell::ferrule().args(["devices", "--json"]).read()?.contains(r#""device":"vulkan"#))
}

fn rust_tests(vulkan: bool) -> Result<()> {
    let mut test = cargo("test --release --locked --workspace --no-fail-fast");
    if !vulkan {
        test.args(["--exclude", "ferrule-backend-vulkan", "--", "--skip", "on_vulkan"]);
    }
    test.env(VALIDATE, "1").run()
}

fn check(device: &str, folders: impl IntoIterator<Item = PathBuf>) -> Result<()> {
    shell::ferrule().env(VALIDATE, "1").args(["check", "--device", device, "--strict"]).args(folders).run()
}

/// The models of `cases.py`, which are easy to get wrong.
fn awkward_models(zoo: &Zoo, device: &str) -> Result<()> {
    let folder = shell::target().join("cases");
    zoo.script("cases.py")?.arg(&folder).run()?;
    check(device, [folder])
}

fn rest_of_zoo(zoo: &Zoo, device: &str) -> Result<()> {
    let models = zoo.get(&[""; 0])?;
    check(device, models.iter().filter(|model| !SAMPLE.contains(&model.as_str())).map(|model| zoo.folder().join(model)))
}
