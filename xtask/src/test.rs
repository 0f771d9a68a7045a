//! `cargo xtask test`: every check, quick ones first. All Rust code is built once, in the release profile.

use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::shell::{self, Run, VALIDATE, cargo};
use crate::zoo::Zoo;
use crate::{c, conformance, dist, examples, fuzz, manual, matrices, neon, python, refusals, sanitize, tidy, training};

/// The models that must pass on every device. None of them needs PyTorch.
const SAMPLE: &[&str] = &["super-resolution", "super-resolution-dynamic", "resnet50", "minilm"];
/// Features of `api` that are built alone. Those with large dependencies are kept for `--all`.
const LIGHT_FEATURES: &[&str] = &["", "cpu", "onnx", "files", "image", "parallel", "train"];
const HEAVY_FEATURES: &[&str] = &["vulkan", "hub"];

const NO_VULKAN: &str = "there is no Vulkan driver. On Debian, a software one and the tools that check it come with\n    \
    apt-get install mesa-vulkan-drivers libvulkan1 vulkan-validationlayers spirv-tools";

const NO_MPI: &str = "there is no MPI. On Debian, it and what its bindings need come with\n    \
    apt-get install libopenmpi-dev openmpi-bin libclang-dev";

/// The models that must pass under each split; with `--all`, the later ones too.
const SPLIT_MODELS: &[&str] = &["minilm", "resnet50", "vit-base", "smollm2-135m"];
const SPLITS: &[&str] = &["pipeline", "tensor", "data"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Also check the rest of the zoo (3 GB; needs PyTorch) and all node tests on Vulkan, and build each heavy feature and the minimal C library alone.
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    zoo: Zoo,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let Options { all, zoo } = options;
    step("rustfmt", || cargo("fmt --all --check").run())?;
    step("tidy", tidy::run)?;
    step("the C header", c::check_header)?;
    for tool in ["ruff format --check", "ruff check", "mypy"] {
        step(tool, || zoo.python()?.arg("-m").args(tool.split(' ')).run())?;
    }
    let mpi = has_mpi();
    ensure!(mpi || std::env::var_os("CI").is_none(), "{NO_MPI}");
    step("clippy", || on_workspace("clippy --all-targets", mpi).args(["--", "--deny", "warnings"]).run())?;
    step("the fuzz targets' lints", fuzz::lint)?;
    step("each feature of api alone", || features_alone(*all))?;
    step("build", || build(mpi).run())?;

    let vulkan = has_vulkan()?;
    ensure!(vulkan || std::env::var_os("CI").is_none(), "{NO_VULKAN}");
    step("Rust tests", || rust_tests(vulkan, mpi))?;
    let units = vulkan && matrices::is_installed();
    if units {
        step("Vulkan kernels on matrix units", || matrices::test(on_workspace("test", mpi)))?;
    }
    let arm = !neon::IS_FOREIGN || neon::is_installed();
    if arm && neon::IS_FOREIGN {
        step("NEON kernels under qemu", neon::test)?;
    }
    step("the C example", || c_example(vulkan))?;
    step("Python tests", || python::pytest(zoo)?.args((!vulkan).then_some("-k not vulkan")).run())?;
    step("Python stubs", || python::check_stubs(zoo))?;
    step("the manual's examples", || manual::check(zoo, &[], mpi))?;
    step("writing the models", || zoo.get(SAMPLE).map(drop))?;
    step("examples with pretrained models", || examples::check(zoo, *all))?;
    step("files to refuse", || refusals::check(zoo))?;
    let mut devices = vec!["cpu"];
    devices.extend(vulkan.then_some("vulkan"));
    for device in devices {
        step(&format!("real models on {device}"), || {
            check(device, SAMPLE.iter().map(|model| zoo.folder().join(model)))
        })?;
        step(&format!("awkward models on {device}"), || awkward_models(zoo, device))?;
        step(&format!("ONNX node tests on {device}"), || conformance::gate(zoo, device, *all || device == "cpu"))?;
        step(&format!("scattering on {device}"), || examples::scattering(zoo, device, *all || device == "cpu"))?;
        if *all {
            step(&format!("the rest of the zoo on {device}"), || rest_of_zoo(zoo, device))?;
        }
    }
    step("split models", || split_models(zoo, *all, vulkan, mpi))?;
    if mpi {
        step("training over MPI", training::ranks_equal_one_device)?;
    }
    if *all {
        step("training beside PyTorch", || training::follows_pytorch(zoo))?;
        step("CPU kernels under AddressSanitizer", || sanitize::run(&sanitize::Options::default()))?;
        step("the minimal C library", || dist::run(&dist::Options { minimal: true }))?;
    }
    for (model, note) in SAMPLE.iter().filter_map(|model| Some((model, zoo.stand_in(model)?))) {
        eprintln!("note: {model} was a stand-in: {note}");
    }
    let optional = [
        (vulkan, "VULKAN", NO_VULKAN),
        (units, "MATRIX UNIT", matrices::MISSING),
        (mpi, "MPI", NO_MPI),
        (arm, "NEON", neon::MISSING),
    ];
    for (_, name, reason) in optional.iter().filter(|(ran, ..)| !ran) {
        eprintln!("\nWARNING: ALL {name} TESTS WERE SKIPPED: {reason}");
    }
    eprintln!("\nAll {}checks passed.", if optional.iter().all(|(ran, ..)| *ran) { "" } else { "other " });
    Ok(())
}

pub(crate) fn has_mpi() -> bool {
    shell::command("mpicc").arg("-show").read().is_ok()
}

/// Builds all that the tests run.
pub(crate) fn build(mpi: bool) -> Command {
    on_workspace("build --all-targets", mpi)
}

fn on_workspace(arguments: &str, mpi: bool) -> Command {
    cargo(&format!(
        "{arguments} --release --locked --workspace{}",
        if mpi { " --features ferrule-cli/mpi,ferrule-examples/mpi" } else { "" }
    ))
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

fn rust_tests(vulkan: bool, mpi: bool) -> Result<()> {
    let mut test = on_workspace("test --no-fail-fast", mpi);
    if !vulkan {
        test.args(["--exclude", "ferrule-backend-vulkan", "--", "--skip", "on_vulkan"]);
    }
    test.env(VALIDATE, "1").run()
}

fn c_example(vulkan: bool) -> Result<()> {
    let example = c::Example::build()?;
    example.check("cpu", false)?;
    if vulkan {
        example.check("vulkan", false)?;
    }
    if std::env::var_os("CI").is_none() && shell::command("valgrind").arg("--version").read().is_err() {
        eprintln!("WARNING: there is no valgrind, so nothing has looked for leaks");
        return Ok(());
    }
    example.check("cpu", true)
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

fn split_models(zoo: &Zoo, all: bool, vulkan: bool, mpi: bool) -> Result<()> {
    let models = zoo.get(if all { SPLIT_MODELS } else { &SPLIT_MODELS[..2] })?;
    let folders: Vec<_> = models.iter().map(|model| zoo.folder().join(model)).collect();
    let check = |mut ferrule: Command, flags: &str, folders: &[PathBuf]| {
        ferrule.env(VALIDATE, "1").args(["check", "--strict"]).args(flags.split(' ')).args(folders).run()
    };
    for split in SPLITS {
        check(shell::ferrule(), &format!("--device cpu,cpu --split {split}"), &folders)?;
        if vulkan {
            let sample = if all { &folders } else { &folders[..1] };
            check(shell::ferrule(), &format!("--device vulkan,vulkan --split {split}"), sample)?;
        }
        if mpi {
            check(shell::on_two_ranks(&shell::ferrule()), &format!("--device cpu --mpi --split {split}"), &folders)?;
        }
    }
    check(shell::ferrule(), "--device cpu,cpu,cpu,cpu --split data=2,tensor=2", &folders)?;
    check(shell::ferrule(), "--device cpu,cpu,cpu,cpu --split pipeline=2,tensor=2", &folders)
}

fn rest_of_zoo(zoo: &Zoo, device: &str) -> Result<()> {
    let models = zoo.get(&[""; 0])?;
    check(device, models.iter().filter(|model| !SAMPLE.contains(&model.as_str())).map(|model| zoo.folder().join(model)))
}
