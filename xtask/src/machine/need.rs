//! What tests need beyond Rust and a C compiler: how to find each thing, how to install it, and what depends on it.

use std::env;
use std::path::PathBuf;

use anyhow::{Result, bail};

use super::{Machine, conda, mesa, onnxruntime, systems, venv, vulkan};
use crate::files;
use crate::manual::released;
use crate::shell::{self, Run};
use crate::zoo::SMALL_MODEL;

pub(crate) const ARM_TARGET: &str = "aarch64-unknown-linux-gnu";
pub(crate) const ARM_LINKER: &str = "aarch64-linux-gnu-gcc";
pub(crate) const ARM_EMULATOR: &str = "qemu-aarch64";

/// A tool or a download that some tests need.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    Rustfmt,
    Clippy,
    Neon,
    Desktops,
    Wine,
    Wasm,
    Node,
    Chromium,
    Python,
    Hub,
    TensorCores,
    Vulkan,
    Validation,
    Mesa,
    Mpi,
    Valgrind,
    PkgConfig,
    OnnxRuntime,
    History,
}

pub(crate) enum Status {
    Present,
    /// It can be set up, in this way.
    Installable(String),
    /// It cannot be had, for this reason.
    Missing(String),
}

pub(crate) struct Description {
    pub(crate) name: &'static str,
    /// What is not tested without it.
    pub(crate) untested: &'static str,
    /// How to get it.
    pub(crate) remedy: &'static str,
}

impl Need {
    pub(crate) const ALL: [Self; 19] = [
        Self::Rustfmt,
        Self::Clippy,
        Self::Neon,
        Self::Desktops,
        Self::Wine,
        Self::Wasm,
        Self::Node,
        Self::Chromium,
        Self::Python,
        Self::Hub,
        Self::TensorCores,
        Self::Vulkan,
        Self::Validation,
        Self::Mesa,
        Self::Mpi,
        Self::Valgrind,
        Self::PkgConfig,
        Self::OnnxRuntime,
        Self::History,
    ];

    pub(crate) fn describe(self) -> Description {
        match self {
            Self::Rustfmt => Description {
                name: "rustfmt",
                untested: "The format of Rust code",
                remedy: "install your toolchain's rustfmt",
            },
            Self::Clippy => {
                Description { name: "clippy", untested: "Rust lints", remedy: "install your toolchain's clippy" }
            }
            Self::Neon => Description {
                name: "Arm tools",
                untested: "The NEON kernels",
                remedy: "have rustup, and apt-get install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross",
            },
            Self::Desktops => Description {
                name: "Rust for Windows and macOS",
                untested: "Whether the workspace compiles for those systems",
                remedy: "have rustup",
            },
            Self::Wine => Description {
                name: "Wine",
                untested: "The code that calls Windows",
                remedy: "have rustup, and apt-get install wine wine64 gcc-mingw-w64-x86-64-win32",
            },
            Self::Wasm => {
                Description { name: "Rust for WebAssembly", untested: "The WebAssembly package", remedy: "have rustup" }
            }
            Self::Node => Description {
                name: "Node.js",
                untested: "The WebAssembly package",
                remedy: "install Node.js 20 or newer, with npm",
            },
            Self::Chromium => Description {
                name: "Chromium",
                untested: "The example page for WebAssembly",
                remedy: "apt-get install chromium, or set FERRULE_CHROMIUM",
            },
            Self::Python => Description {
                name: "Python packages",
                untested: "The Python package, and all ONNX models that scripts write",
                remedy: "install Python 3.11 or newer (apt-get install python3-venv), and let pip reach its index",
            },
            Self::Hub => Description {
                name: "pretrained models",
                untested: "Real models, the decoder, splits and the examples that use them",
                remedy: "run once with access to the Hugging Face hub",
            },
            Self::TensorCores => Description {
                name: "lavapipe with cooperative matrices",
                untested: "The tensor core kernels, unless your GPU runs them",
                remedy: "on Linux, put micromamba on PATH",
            },
            Self::Vulkan => Description {
                name: "Vulkan driver",
                untested: "The Vulkan backend",
                remedy: "put micromamba on PATH, or apt-get install libvulkan1 mesa-vulkan-drivers",
            },
            Self::Validation => Description {
                name: "Vulkan validation",
                untested: "The validity of Vulkan calls and of SPIR-V",
                remedy: "put micromamba on PATH, or apt-get install vulkan-validationlayers spirv-tools",
            },
            Self::Mesa => Description {
                name: "Mesa's drivers",
                untested: "Whether the kernels compile for AMD's, Intel's and Apple's GPUs",
                remedy: "use Debian on x86-64, with micromamba on PATH",
            },
            Self::Mpi => Description {
                name: "Open MPI",
                untested: "Splits and training over MPI",
                remedy: "apt-get install libopenmpi-dev openmpi-bin libclang-dev hostname iproute2 procps",
            },
            Self::Valgrind => Description {
                name: "valgrind",
                untested: "Memory errors and leaks in the C example",
                remedy: "apt-get install valgrind",
            },
            Self::PkgConfig => Description {
                name: "pkg-config",
                untested: "The C library's pkg-config file",
                remedy: "apt-get install pkg-config",
            },
            Self::OnnxRuntime => Description {
                name: "ONNX Runtime's C library",
                untested: "The provider from C and from Rust",
                remedy: "on Linux, put micromamba on PATH",
            },
            Self::History => Description {
                name: "git history",
                untested: "Programs written for the last release",
                remedy: "use a full git clone, or run git fetch --unshallow",
            },
        }
    }

    /// Whether CI fails without it. How much history a checkout has is not up to `.ci/run`.
    pub(crate) fn is_required_in_ci(self) -> bool {
        self != Self::History
    }

    /// Whether installing it changes the toolchain, and so must not overlap with a build.
    pub(crate) fn changes_toolchain(self) -> bool {
        matches!(self, Self::Rustfmt | Self::Clippy | Self::Neon | Self::Desktops | Self::Wine | Self::Wasm)
    }

    pub(super) fn detect(self, machine: &Machine) -> Status {
        match self {
            Self::Rustfmt => rustup_status(shell::cargo("fmt --version").probe().is_some()),
            Self::Clippy => rustup_status(shell::cargo("clippy --version").probe().is_some()),
            Self::Neon => neon_status(),
            Self::Desktops => rustup_status(systems::has_targets(systems::DESKTOPS)),
            Self::Wine => match programs_status(&["wine", systems::MINGW_LINKER]) {
                Status::Present => rustup_status(systems::has_targets(&[systems::MINGW])),
                missing => missing,
            },
            Self::Wasm => rustup_status(systems::has_targets(&[systems::WASM])),
            Self::Node => systems::node_problem().map_or(Status::Present, Status::Missing),
            Self::Chromium if systems::chromium().is_some() => Status::Present,
            Self::Chromium => Status::Missing("there is no chromium or google-chrome on PATH".into()),
            Self::Python if machine.zoo.own_python().is_some() || venv::is_current(venv::REQUIREMENTS) => {
                Status::Present
            }
            Self::Python => match venv::Method::find() {
                Ok(_) => Status::Installable("with pip, in target/venv".into()),
                Err(error) => Status::Missing(error.to_string()),
            },
            Self::Hub => match machine.status(Self::Python) {
                Status::Missing(_) => Status::Missing("they are written by Python scripts".into()),
                _ if machine.zoo.folder().join(SMALL_MODEL).exists() => Status::Present,
                _ => Status::Installable("from the Hugging Face hub, if it can be reached".into()),
            },
            Self::TensorCores if vulkan::is_lavapipe_installed() => Status::Present,
            Self::TensorCores => conda_status("lavapipe"),
            Self::Vulkan if vulkan::has_system_driver() => Status::Present,
            Self::Vulkan => comes_with_lavapipe(machine, "no driver is installed"),
            Self::Validation if vulkan::has_system_validation() => Status::Present,
            Self::Validation => comes_with_lavapipe(machine, vulkan::NO_VALIDATION),
            Self::Mesa => mesa_status(machine),
            Self::Mpi => mpi_status(),
            Self::Valgrind => programs_status(&["valgrind"]),
            Self::PkgConfig => programs_status(&["pkg-config"]),
            Self::OnnxRuntime if onnxruntime::library().exists() => Status::Present,
            Self::OnnxRuntime => conda_status("onnxruntime"),
            Self::History if released::is_in_history() => Status::Present,
            Self::History => Status::Missing(format!("git does not have the commit {}", released::COMMIT)),
        }
    }

    pub(super) fn install(self, machine: &Machine) -> Result<()> {
        match self {
            Self::Rustfmt => shell::command("rustup").args(["component", "add", "rustfmt"]).run(),
            Self::Clippy => shell::command("rustup").args(["component", "add", "clippy"]).run(),
            Self::Neon => systems::add_targets(&[ARM_TARGET]),
            Self::Desktops => systems::add_targets(systems::DESKTOPS),
            Self::Wine => systems::add_targets(&[systems::MINGW]),
            Self::Wasm => systems::add_targets(&[systems::WASM]),
            Self::Python => machine.zoo.python().map(drop),
            Self::Hub => {
                machine.provide(Self::Python)?;
                machine.zoo.get(&[SMALL_MODEL]).map(drop)
            }
            Self::TensorCores => vulkan::install_lavapipe(),
            Self::Mesa => {
                machine.provide(Self::TensorCores)?;
                mesa::install()
            }
            Self::OnnxRuntime => onnxruntime::install(),
            _ => bail!("{} cannot be installed", self.describe().name),
        }
    }
}

fn rustup_status(is_installed: bool) -> Status {
    if is_installed {
        Status::Present
    } else if shell::is_on_path("rustup") {
        Status::Installable("with rustup".into())
    } else {
        Status::Missing("the toolchain lacks it, and there is no rustup".into())
    }
}

/// Of something that is not yet in this folder of `target`.
fn conda_status(folder: &str) -> Status {
    match conda::installer() {
        _ if !cfg!(target_os = "linux") => Status::Missing("this is not Linux".into()),
        Some(installer) => Status::Installable(format!("with {installer}, in target/{folder}")),
        None => Status::Missing(conda::MISSING.into()),
    }
}

fn programs_status(programs: &[&str]) -> Status {
    match programs.iter().find(|program| !shell::is_on_path(program)) {
        Some(program) => Status::Missing(format!("there is no {program} on PATH")),
        None => Status::Present,
    }
}

fn comes_with_lavapipe(machine: &Machine, reason: &str) -> Status {
    match machine.status(Need::TensorCores) {
        Status::Present => Status::Present,
        Status::Installable(how) => Status::Installable(how.clone()),
        Status::Missing(_) => Status::Missing(reason.into()),
    }
}

/// They run under the validation layer that comes with lavapipe.
fn mesa_status(machine: &Machine) -> Status {
    match machine.status(Need::TensorCores) {
        Status::Missing(reason) => Status::Missing(reason.clone()),
        Status::Present if mesa::is_installed() => Status::Present,
        _ if mesa::archive().is_some() => Status::Installable("from Debian's packages, in target/mesa".into()),
        _ => Status::Missing("this is not Debian on x86-64".into()),
    }
}

fn neon_status() -> Status {
    if cfg!(target_arch = "aarch64") {
        return Status::Present;
    }
    if let Status::Missing(reason) = programs_status(&[ARM_EMULATOR, ARM_LINKER]) {
        return Status::Missing(reason);
    }
    rustup_status(systems::has_targets(&[ARM_TARGET]))
}

fn mpi_status() -> Status {
    // The tests give `mpirun` flags that only Open MPI has.
    let is_open_mpi = shell::command("mpirun").arg("--version").probe().is_some_and(|text| text.contains("Open"));
    if !is_open_mpi || shell::command("mpicc").arg("-show").probe().is_none() {
        Status::Missing("Open MPI's mpirun and mpicc are not on PATH".into())
    } else if !has_libclang() {
        Status::Missing("there is no libclang, which MPI's Rust bindings are built with".into())
    } else {
        Status::Present
    }
}

/// Looks for libclang's development files in the usual places.
fn has_libclang() -> bool {
    if env::var_os("LIBCLANG_PATH").is_some() {
        return true;
    }
    let usual = ["/usr/lib", "/usr/lib64", "/usr/local/lib", "/Library/Developer/CommandLineTools/usr/lib"];
    let mut folders = usual.map(PathBuf::from).to_vec();
    for folder in files::children("/usr/lib") {
        if files::name_starts_with(&folder, "llvm") {
            folders.push(folder.join("lib"));
        }
    }
    folders.iter().any(|folder| folder.join(format!("libclang{}", env::consts::DLL_SUFFIX)).exists())
}
