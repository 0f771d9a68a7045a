//! `cargo xtask wasm`: the WebAssembly package with its example page, their tests and their benchmark.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;

use crate::files;
use crate::machine::{Machine, Need, systems};
use crate::shell::{self, Failures, Run, cargo};
use crate::zoo::Zoo;

const TESTS: &str = "bindings/wasm/tests";
const EXAMPLE: &str = "bindings/wasm/example";

/// The models that `--bench` times unless others are named.
const BENCH_MODELS: &[&str] = &["resnet50", "minilm"];

/// The crates that run in every call. All others are optimised for size, as a page must download them.
const KERNEL_CRATES: &[&str] = &["ferrule-cpu-kernels", "ferrule-backend-cpu"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Then time models of the zoo in Node.js, beside onnxruntime-web [default: resnet50 and minilm]
    #[arg(long, value_name = "MODEL", num_args = 0..)]
    bench: Option<Vec<String>>,
    #[command(flatten)]
    zoo: Zoo,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let machine = Machine::new(&options.zoo);
    machine.provide(Need::Wasm)?;
    let site = build()?;
    let Some(models) = &options.bench else {
        println!("{}", site.display());
        return Ok(());
    };
    machine.provide(Need::Node)?;
    let folders = if models.is_empty() { options.zoo.get(BENCH_MODELS)? } else { options.zoo.get(models)? };
    install_packages("--include=optional")?;
    node(&site).arg(format!("{TESTS}/bench.mjs")).args(folders).run()
}

/// Builds the package, and runs its tests and `cases` in Node.js, and its page in Chromium if there is one.
pub(crate) fn test(machine: &Machine, cases: &[PathBuf]) -> Result<()> {
    let site = build()?;
    let test = |name: &str| {
        let mut test = node(&site);
        test.arg("--test-reporter=spec").arg(format!("{TESTS}/{name}.test.mjs"));
        test
    };
    let mut failures = Failures::default();
    failures.record(test("package").run());
    failures.record(test("cases").env("FERRULE_CASES", env::join_paths(cases)?).run());
    if machine.has(Need::Chromium) {
        install_packages("--omit=optional")?;
        failures.record(test("browser").env("FERRULE_CHROMIUM", systems::chromium().context("no Chromium")?).run());
    }
    failures.finish()
}

/// Writes the example page into a folder, with the package in `ferrule` beneath it, and gives that folder.
fn build() -> Result<PathBuf> {
    let mut build = cargo(&format!("build --release --locked --package ferrule-wasm --target {}", systems::WASM));
    build.args(["--config", r#"profile.release.opt-level="s""#]);
    for name in KERNEL_CRATES {
        build.args(["--config", &format!("profile.release.package.{name}.opt-level=3")]);
    }
    build.run()?;

    let site = files::empty_folder(shell::target().join("wasm"))?;
    let package = site.join("ferrule");
    let module = shell::target().join(systems::WASM).join("release/ferrule_wasm.wasm");
    let mut bindgen = cargo("run --quiet --locked --package xtask --profile xtask --features wasm-bindgen");
    bindgen.args(["--bin", "js_glue", "--"]).args([&module, &package]).run()?;
    let manifest = json!({
        "name": "ferrule",
        "version": env!("CARGO_PKG_VERSION"),
        "license": env!("CARGO_PKG_LICENSE"),
        "type": "module",
        "main": "ferrule.js",
        "types": "ferrule.d.ts",
    });
    files::write(package.join("package.json"), format!("{manifest:#}\n"))?;
    for file in ["LICENSE-APACHE", "LICENSE-MIT", "bindings/wasm/README.md"] {
        copy_into(shell::root().join(file), &package)?;
    }
    let assets = ["assets/upscaler.onnx", "assets/lighthouse.png"].map(|file| shell::root().join(file));
    for file in files::children(shell::root().join(EXAMPLE)).into_iter().chain(assets) {
        copy_into(file, &site)?;
    }
    Ok(site)
}

fn copy_into(file: PathBuf, folder: &Path) -> Result<()> {
    let copy = folder.join(file.file_name().unwrap_or_default());
    files::copy(file, copy)
}

fn npm_folder() -> PathBuf {
    shell::target().join("npm")
}

/// Installs what the scripts import. The peer of the benchmark is an optional dependency.
fn install_packages(selection: &str) -> Result<()> {
    copy_into(shell::root().join(TESTS).join("package.json"), &npm_folder())?;
    let mut npm = shell::command(if cfg!(windows) { "npm.cmd" } else { "npm" });
    npm.current_dir(npm_folder()).args(["install", "--ignore-scripts", "--no-audit", "--no-fund", selection]).run()
}

fn node(site: &Path) -> Command {
    let mut node = shell::command("node");
    node.env("FERRULE_WASM", site).env("NODE_PATH", npm_folder().join("node_modules"));
    node
}
