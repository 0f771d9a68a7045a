//! Models through `ferrule check`: real ones, generated ones, a decoder, and splits over several devices.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::steps::Scope;
use crate::files;
use crate::machine::{Cached, Machine, Need};
use crate::shell::{self, Failures, Run};
use crate::zoo::SMALL_MODEL;

/// The models that must pass on every device. None of them needs PyTorch.
const MODELS: &[&str] = &["super-resolution", "super-resolution-dynamic", "resnet50", SMALL_MODEL];

/// The models that must pass under each split, and those that `--all` adds.
const SPLIT_MODELS: &[&str] = &[SMALL_MODEL, "resnet50"];
const LARGE_SPLIT_MODELS: &[&str] = &["vit-base", "smollm2-135m"];
const SPLITS: &[&str] = &["pipeline", "tensor", "data"];
const MESHES: &[&str] = &["data=2,tensor=2", "pipeline=2,tensor=2"];

/// `ferrule check` on one or more devices, none of which may fall back to another.
fn check(machine: &Machine, devices: &str) -> Command {
    let mut check = machine.on_device(devices, shell::ferrule());
    check.args(["check", "--strict", "--device", devices]);
    check
}

/// The folders of the zoo's models that are in `scope`, which are written if they are missing.
pub(super) fn real_models(machine: &Machine, scope: Scope) -> Result<Vec<PathBuf>> {
    match scope {
        Scope::Quick => machine.zoo.get(&[SMALL_MODEL]),
        Scope::Standard => machine.zoo.get(MODELS),
        Scope::All => machine.zoo.get(&machine.zoo.names()?),
    }
}

pub(super) fn check_real(machine: &Machine, scope: Scope, device: &str) -> Result<()> {
    let folders = real_models(machine, scope)?;
    for model in MODELS {
        if folders.iter().any(|folder| folder.ends_with(model))
            && let Some(note) = machine.zoo.stand_in(model)
        {
            shell::say(format!("note: {model} is a stand-in: {note}"));
        }
    }
    check(machine, device).args(folders).run()
}

/// The folder of the small models of `cases.py`, which are written once in each run.
pub(super) fn generated_models(machine: &Machine) -> Result<&'static Path> {
    static FOLDER: Cached<PathBuf> = Cached::new();
    let folder = FOLDER.get(|| {
        let folder = files::empty_folder(shell::target().join("cases"))?;
        machine.zoo.script("cases.py")?.arg(&folder).run()?;
        Ok(folder)
    })?;
    Ok(folder)
}

pub(super) fn check_generated(machine: &Machine, device: &str) -> Result<()> {
    check(machine, device).arg(generated_models(machine)?).run()
}

/// The cases of the operators' benchmark at a small size, with ONNX Runtime's results.
pub(super) fn operators(machine: &Machine) -> Result<&'static Path> {
    static FOLDER: Cached<PathBuf> = Cached::new();
    let folder = FOLDER.get(|| {
        let folder = files::empty_folder(shell::target().join("operators"))?;
        machine.zoo.script("operators.py")?.arg("write").arg(&folder).run()?;
        Ok(folder)
    })?;
    Ok(folder)
}

pub(super) fn check_operators(machine: &Machine, device: &str) -> Result<()> {
    check(machine, device).arg(operators(machine)?).run()
}

/// Real and generated models become modules and then ONNX again, and run in ONNX Runtime.
pub(super) fn check_exports(machine: &Machine, scope: Scope) -> Result<()> {
    let mut script = machine.zoo.script("exports.py")?;
    script.arg(shell::ferrule().get_program()).args(real_models(machine, scope)?).arg(generated_models(machine)?).run()
}

/// The folder of the decoder of `decoder.py`, which is written if it is missing.
pub(super) fn decoder(machine: &Machine) -> Result<&'static Path> {
    static FOLDER: Cached<PathBuf> = Cached::new();
    let folder = FOLDER.get(|| {
        let folder = shell::target().join("decoder");
        if !folder.exists() {
            machine.zoo.script("decoder.py")?.arg(&folder).run()?;
        }
        Ok(folder)
    })?;
    Ok(folder)
}

/// Compares the logits of a prefill and of decode steps with ONNX Runtime's. The KV cache stays on the device.
pub(super) fn check_decoder(machine: &Machine, device: &str) -> Result<()> {
    check(machine, device).args(["--state", "present.*=past_key_values.*"]).arg(decoder(machine)?).run()
}

pub(super) fn check_splits(machine: &Machine, scope: Scope) -> Result<()> {
    let mut folders = machine.zoo.get(SPLIT_MODELS)?;
    let mut vulkan_folders = machine.zoo.get(&[SMALL_MODEL])?;
    if scope == Scope::All {
        folders.extend(machine.zoo.get(LARGE_SPLIT_MODELS)?);
        vulkan_folders.clone_from(&folders);
    }
    let mut failures = Failures::default();
    for split in SPLITS {
        failures.record(check(machine, "cpu,cpu").args(["--split", split]).args(&folders).run());
        if machine.has(Need::Vulkan) {
            failures.record(check(machine, "vulkan,vulkan").args(["--split", split]).args(&vulkan_folders).run());
        }
        if machine.has(Need::Mpi) {
            let mut ranks = shell::on_two_ranks(&shell::ferrule());
            ranks.args(["check", "--strict", "--device", "cpu", "--mpi", "--split", split]);
            failures.record(ranks.args(&folders).run());
        }
    }
    for mesh in MESHES {
        failures.record(check(machine, "cpu,cpu,cpu,cpu").args(["--split", mesh]).args(&folders).run());
    }
    failures.finish()
}
