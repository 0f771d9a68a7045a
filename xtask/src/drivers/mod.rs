//! `cargo xtask drivers`: the Vulkan backend's kernels on the compilers of GPUs that the machine lacks, and its suite with
//! other sizes of subgroups.

mod metal;
mod report;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use self::report::Kernel;
use crate::files;
use crate::machine::mesa::{self, Driver};
use crate::machine::vulkan::Environment;
use crate::machine::{Machine, Need};
use crate::shell::{self, Failures, Run};
use crate::zoo::Zoo;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The GPUs to compile for, or `subgroups` [default: all of them]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(GPUS.iter().map(|gpu| gpu.name).chain([SUBGROUPS])))]
    names: Vec<String>,
    /// Also compile each tile that tuning could choose.
    #[arg(long)]
    tiles: bool,
    /// A test program of ferrule-backend-vulkan that is already built.
    #[arg(long, value_name = "FILE")]
    program: Option<std::path::PathBuf>,
}

struct Gpu {
    name: &'static str,
    driver: &'static Driver,
    /// The variable that chooses it, and its value.
    setting: (&'static str, &'static str),
    /// Whether it is an error if one of the [`MAIN_KERNELS`] spills.
    forbids_spills: bool,
}

const AMD: Driver = Driver { manifest: "radeon", shim: "amdgpu" };
const INTEL: Driver = Driver { manifest: "intel", shim: "intel" };
const ADRENO: Driver = Driver { manifest: "freedreno", shim: "freedreno" };
const APPLE: Driver = Driver { manifest: "asahi", shim: "asahi" };

/// The M1's kernels in the form that MoltenVK gets, which are also translated.
const METAL: &str = "metal";
const SUBGROUPS: &str = "subgroups";

const GPUS: &[Gpu] = &[
    Gpu { name: "gcn", driver: &AMD, setting: ("AMDGPU_GPU_ID", "polaris10"), forbids_spills: false },
    Gpu { name: "rdna2", driver: &AMD, setting: ("AMDGPU_GPU_ID", "navi21"), forbids_spills: false },
    Gpu { name: "rdna3", driver: &AMD, setting: ("AMDGPU_GPU_ID", "navi31"), forbids_spills: true },
    Gpu { name: "rdna4", driver: &AMD, setting: ("AMDGPU_GPU_ID", "gfx1201"), forbids_spills: false },
    Gpu { name: "iris-xe", driver: &INTEL, setting: ("INTEL_STUB_GPU_PLATFORM", "tgl"), forbids_spills: false },
    Gpu { name: "arc", driver: &INTEL, setting: ("INTEL_STUB_GPU_PLATFORM", "dg2"), forbids_spills: true },
    Gpu { name: "battlemage", driver: &INTEL, setting: ("INTEL_STUB_GPU_PLATFORM", "bmg"), forbids_spills: true },
    Gpu { name: "adreno", driver: &ADRENO, setting: ("FD_GPU_ID", "740"), forbids_spills: false },
    Gpu { name: "m1", driver: &APPLE, setting: ("FERRULE_TEST_MOLTENVK", "0"), forbids_spills: false },
    Gpu { name: METAL, driver: &APPLE, setting: ("FERRULE_TEST_MOLTENVK", "1"), forbids_spills: false },
];

/// Those of `cargo xtask test`.
const SAMPLED_GPUS: &[&str] = &["rdna3", "arc", METAL];

/// Parts of the names of the kernels for GEMM, convolution, attention and decoding.
const MAIN_KERNELS: &[&str] = &["gemm", "gemv", "conv", "depthwise", "attention"];

/// The kernels that need tensor cores, and those that also need as many registers as AMD's GPUs have.
const TENSOR_CORE_KERNELS: &[&str] = &["coopmat_gemm", "layout_probe"];
const LARGE_KERNELS: &[&str] = &["coopmat_conv", "coopmat_flash_attention", "register_flash_attention"];
/// The name of every kernel that is a user's own.
const CUSTOM_KERNEL: &str = "custom";

/// `cargo xtask drivers`.
pub(crate) fn run(options: &Options) -> Result<()> {
    let zoo = Zoo::default();
    let machine = Machine::new(&zoo);
    machine.provide(Need::Mesa)?;
    let program = match &options.program {
        Some(program) => &std::path::absolute(program)?,
        None => test_program(&machine)?,
    };
    let is_wanted = |name: &str| options.names.is_empty() || options.names.iter().any(|own| own == name);
    let tests: &[&str] = if options.tiles { &["every_kind", "every_tile"] } else { &["every_kind"] };
    let mut failures = Failures::default();
    for gpu in GPUS.iter().filter(|gpu| is_wanted(gpu.name)) {
        failures
            .record(check(gpu, program, tests).and_then(|kernels| ensure_complete(gpu, &kernels)).context(gpu.name));
    }
    if is_wanted(SUBGROUPS) {
        for subgroup in [4, 8, 16] {
            failures.record(run_with_subgroups(program, subgroup, "tests::suite::"));
        }
    }
    failures.finish()
}

/// A few main kernels on a few GPUs, and the suite's norms with the sizes of subgroups that no other step has.
pub(crate) fn check_sample(machine: &Machine) -> Result<()> {
    let program = test_program(machine)?;
    let mut failures = Failures::default();
    for gpu in GPUS.iter().filter(|gpu| SAMPLED_GPUS.contains(&gpu.name)) {
        failures.record(check(gpu, program, &["sample"]).map(drop).context(gpu.name));
    }
    for subgroup in [4, 16] {
        failures.record(run_with_subgroups(program, subgroup, "tests::other_makers::subgroups"));
    }
    failures.finish()
}

fn test_program<'a>(machine: &'a Machine) -> Result<&'a Path> {
    let mut programs = machine.build()?.test_programs.iter();
    let program = programs.find(|program| program.name == "ferrule_backend_vulkan");
    Ok(&program.context("the build has no tests of the Vulkan backend")?.executable)
}

/// Compiles the kernels of some `tests` of the catalogue for a GPU, and prints what they take.
fn check(gpu: &Gpu, program: &Path, tests: &[&str]) -> Result<Vec<Kernel>> {
    shell::say(format!("---- {}", gpu.name));
    let dumps = files::empty_folder(shell::target().join("drivers").join(gpu.name))?;
    let mut command = mesa::on_driver(gpu.driver, program)?;
    command.env(gpu.setting.0, gpu.setting.1).env("FERRULE_DUMP", &dumps).args(["--ignored", "--exact", "--quiet"]);
    command.args(tests.iter().map(|test| format!("tests::catalogue::{test}"))).run()?;
    let kernels = report::read(&dumps)?;
    ensure!(!kernels.is_empty(), "no kernel was compiled");
    if gpu.name == METAL {
        for kernel in &kernels {
            metal::check(&kernel.path)?;
        }
        shell::say(format!("{} kernels translate to Metal, and declare all that they use", kernels.len()));
        return Ok(kernels);
    }
    report::print(&kernels);
    let is_main = |kernel: &&Kernel| MAIN_KERNELS.iter().any(|part| kernel.name.contains(part));
    let spilling = kernels.iter().filter(is_main).filter(|kernel| kernel.spills > 0);
    let spilling: Vec<String> = spilling.map(|kernel| format!("{} ({})", kernel.name, kernel.case)).collect();
    ensure!(!gpu.forbids_spills || spilling.is_empty(), "these kernels spill: {}", spilling.join(", "));
    Ok(kernels)
}

/// Fails if the backend's source has a kernel that the GPU could use, and that is not among these.
fn ensure_complete(gpu: &Gpu, kernels: &[Kernel]) -> Result<()> {
    let mut missing = BTreeSet::new();
    for path in files::list()?.iter().filter(|path| path.starts_with("backend-vulkan/src/")) {
        let source = fs::read_to_string(shell::root().join(path))?;
        let names = source.split("const NAME: &'static str = \"").skip(1).filter_map(|rest| rest.split('"').next());
        missing.extend(names.map(str::to_owned));
    }
    let has_tensor_cores = kernels.iter().any(|kernel| TENSOR_CORE_KERNELS.contains(&kernel.name.as_str()));
    missing.retain(|name| name != CUSTOM_KERNEL && kernels.iter().all(|kernel| kernel.name != *name));
    if !has_tensor_cores {
        missing.retain(|name| !TENSOR_CORE_KERNELS.contains(&name.as_str()));
    }
    if !has_tensor_cores || gpu.driver.shim != AMD.shim {
        missing.retain(|name| !LARGE_KERNELS.contains(&name.as_str()));
    }
    ensure!(missing.is_empty(), "backend-vulkan/src/tests/catalogue.rs has no case for {missing:?}");
    Ok(())
}

/// Lavapipe's subgroups are as wide as its vectors of `f32`.
fn run_with_subgroups(program: &Path, subgroup: usize, filter: &str) -> Result<()> {
    shell::say(format!("---- subgroups of {subgroup}"));
    let mut command = Environment::lavapipe()?.apply(shell::command(program));
    command
        .env("LP_NATIVE_VECTOR_WIDTH", (32 * subgroup).to_string())
        .env("FERRULE_TEST_SUBGROUP", subgroup.to_string());
    // That test checks the size.
    command
        .args(["--quiet", filter, "tests::other_makers::subgroups"])
        .run()
        .with_context(|| format!("subgroups of {subgroup}"))
}
