//! `cargo xtask test`: every check, quick ones first. All Rust code is built once, in the release profile.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::shell::{self, Run, cargo};
use crate::tidy;
use crate::zoo::Zoo;

/// The models that must pass on every device. None of them needs PyTorch.
const SAMPLE: &[&str] = &["super-resolution", "super-resolution-dynamic", "resnet50", "minilm"];
/// Features of `api` that are built alone. Those with large dependencies are kept for `--all`.
const LIGHT_FEATURES: &[&str] = &["", "cpu", "onnx", "files", "image"];
const HEAVY_FEATURES: &[&str] = &["vulkan", "hub"];
/// Turns on the validation layers in the `ferrule` program.
const VALIDATE: &str = "FERRULE_VULKAN_VALIDATE";

const NO_VULKAN: &str = "there is no Vulkan driver. On Debian, a software one and the tools that check it come with\n    \
    apt-get install mesa-vulkan-drivers libvulkan1 vulkan-validationlayers spirv-tools";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Also check the rest of the zoo (3 GB; needs PyTorch), and build each heavy feature alone.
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
    let mut devices = vec!["cpu"];
    devices.extend(vulkan.then_some("vulkan"));
    for device in devices {
        step(&format!("real models on {device}"), || check(zoo, SAMPLE, device).run())?;
        step(&format!("awkward models on {device}"), || awkward_models(zoo, device))?;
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
        clippy.env_remove("CARGO_RESOLVER_FEATURE_UNIFICATION").args([feature, "--", "--deny", "warnings"]).run()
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

fn check(zoo: &Zoo, models: &[impl AsRef<str>], device: &str) -> Command {
    let mut check = shell::ferrule();
    check.env(VALIDATE, "1").args(["check", "--device", device, "--strict"]);
    check.args(models.iter().map(|model| zoo.folder().join(model.as_ref())));
    check
}

/// The models of `cases.py`, which other runtimes got wrong.
fn awkward_models(zoo: &Zoo, device: &str) -> Result<()> {
    let folder = shell::target().join("cases");
    zoo.script("cases.py")?.arg(&folder).run()?;
    passed_or_refused(shell::ferrule().env(VALIDATE, "1").args(["check", "--device", device]).arg(folder))
}

fn rest_of_zoo(zoo: &Zoo, device: &str) -> Result<()> {
    let mut models = zoo.get(&[""; 0])?;
    models.retain(|model| !SAMPLE.contains(&model.as_str()));
    passed_or_refused(&mut check(zoo, &models, device))
}

/// Runs `ferrule check` on cases that may need what ferrule lacks. It may say so, but must not be wrong.
fn passed_or_refused(check: &mut Command) -> Result<()> {
    let output = check.arg("--json").stderr(std::process::Stdio::inherit()).output()?;
    ensure!(matches!(output.status.code(), Some(0 | 1)), "ferrule check ended with {}", output.status);
    let (passed, refused) = tally(&String::from_utf8_lossy(&output.stdout))?;
    eprintln!("{passed} cases pass, {refused} are unsupported");
    Ok(())
}

/// How many lines of `ferrule check --json` say `pass` and `unsupported`. Any other status is an error.
fn tally(lines: &str) -> Result<(usize, usize)> {
    let (mut passed, mut refused, mut failures) = (0, 0, Vec::new());
    for line in lines.lines() {
        match serde_json::from_str::<Value>(line)?["status"].as_str() {
            Some("pass") => passed += 1,
            Some("unsupported") => {
                eprintln!("{line}");
                refused += 1;
            }
            _ => failures.push(line),
        }
    }
    if !failures.is_empty() {
        bail!("{}", failures.join("\n"));
    }
    ensure!(passed > 0, "no case passed");
    Ok((passed, refused))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_are_counted_and_anything_else_fails() {
        let tally_of = |statuses: &[&str]| {
            tally(&statuses.iter().map(|status| format!("{{\"status\": \"{status}\"}}\n")).collect::<String>()).ok()
        };
        assert_eq!(tally_of(&["pass", "unsupported", "pass"]), Some((2, 1)));
        for statuses in [&["pass", "wrong"][..], &["error", "pass"], &["unsupported"], &[]] {
            assert_eq!(tally_of(statuses), None, "{statuses:?}");
        }
    }
}
