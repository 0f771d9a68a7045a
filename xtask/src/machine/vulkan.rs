//! Choosing the Vulkan driver and validation tools to test with: the system's, or conda-forge's in `target/lavapipe`.
//!
//! Lavapipe is Mesa's software driver. conda-forge's build has cooperative matrices, which Debian 12's lacks.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::{Machine, Need, conda};
use crate::files;
use crate::shell::{self, Run};

/// The variable that turns Vulkan's validation layer and `spirv-val` on or off.
const VALIDATE: &str = "FERRULE_VULKAN_VALIDATE";
const LAYER_MANIFEST: &str = "VkLayer_khronos_validation.json";
const CONDA_PACKAGES: &[&str] = &["libvulkan-loader", "mesa-lavapipe", "spirv-tools", "vulkan-validation-layers"];

/// The only files of the conda environment that go on a search path, so that its other libraries hide none of the
/// system's. Its driver and layer need its C++ runtime, even in a process that loads that runtime for something else.
const EXPORTED: &[&str] = &["bin/spirv-val", "lib/libvulkan.so.1", "lib/libstdc++.so.6", "lib/libgcc_s.so.1"];

pub(super) const NO_VALIDATION: &str = "the validation layer or spirv-val is missing";

/// The variables that select a driver and its validation.
#[derive(Clone)]
pub(crate) struct Environment(Vec<(&'static str, OsString)>);

impl Environment {
    /// The system's driver. The backend's own tests would validate if the variable were not set.
    pub(crate) fn unvalidated() -> Self {
        Self(vec![(VALIDATE, "0".into())])
    }

    /// The system's driver and validation.
    fn system() -> Self {
        Self(vec![(VALIDATE, "1".into())])
    }

    /// The system's driver, with conda-forge's loader and validation.
    pub(super) fn conda_validation() -> Result<Self> {
        let mut environment = Self::system();
        environment.0.push(("PATH", shell::prepend_path("PATH", exported().join("bin"))?));
        environment.0.push(("LD_LIBRARY_PATH", shell::prepend_path("LD_LIBRARY_PATH", exported().join("lib"))?));
        environment.0.push(("VK_LAYER_PATH", exported().into()));
        Ok(environment)
    }

    /// conda-forge's driver and validation.
    pub(crate) fn lavapipe() -> Result<Self> {
        let mut environment = Self::conda_validation()?;
        let manifest = prefix().join(format!("share/vulkan/icd.d/lvp_icd.{}.json", env::consts::ARCH));
        environment.0.push(("VK_DRIVER_FILES", manifest.into()));
        Ok(environment)
    }

    /// The command with these variables.
    pub(crate) fn apply(&self, mut command: Command) -> Command {
        command.envs(self.0.iter().cloned());
        command
    }

    /// Gives these variables to the tests that Cargo starts, but not to Cargo: some build scripts watch `PATH`.
    pub(crate) fn apply_to_tests(&self, cargo: &mut Command) {
        if cfg!(target_os = "linux") {
            let mut runner = vec!["env".to_owned()];
            runner.extend(self.0.iter().map(|(name, value)| format!("{name}={}", value.display())));
            cargo.arg("--config").arg(format!("target.'cfg(all())'.runner = {}", Value::from(runner)));
        } else {
            cargo.envs(self.0.iter().cloned());
        }
    }
}

/// A driver that the `ferrule` program has opened.
pub(crate) struct Driver {
    pub(crate) environment: Environment,
    /// Whether it has no real GPU.
    pub(crate) is_software: bool,
    validates: bool,
}

/// A line of `ferrule devices --json`.
#[derive(Deserialize)]
struct Device {
    device: String,
    kind: String,
}

impl Driver {
    /// Prefers the system's driver, which may be a real GPU's, and validates it if it can.
    pub(super) fn choose(machine: &Machine) -> Result<Self> {
        machine.build()?;
        let Some(unvalidated) = Self::open(Environment::unvalidated(), false) else {
            if machine.has(Need::TensorCores)
                && let Some(lavapipe) = Self::open(Environment::lavapipe()?, true)
            {
                return Ok(lavapipe);
            }
            bail!("`ferrule devices` finds no Vulkan device");
        };
        if shell::is_on_path("spirv-val")
            && let Some(driver) = Self::open(Environment::system(), true)
        {
            return Ok(driver);
        }
        if machine.has(Need::TensorCores)
            && let Some(driver) = Self::open(Environment::conda_validation()?, true)
        {
            return Ok(driver);
        }
        Ok(unvalidated)
    }

    fn open(environment: Environment, validates: bool) -> Option<Self> {
        let listed = environment.apply(shell::ferrule()).args(["devices", "--json"]).probe()?;
        let devices = listed.lines().filter_map(|line| serde_json::from_str::<Device>(line).ok());
        let gpus: Vec<Device> = devices.filter(|device| device.device.starts_with("vulkan")).collect();
        if gpus.is_empty() {
            return None;
        }
        Some(Self { environment, is_software: gpus.iter().all(|gpu| gpu.kind.starts_with("software")), validates })
    }

    pub(super) fn ensure_validates(&self) -> Result<()> {
        ensure!(self.validates, NO_VALIDATION);
        Ok(())
    }
}

/// The manifests of one kind, in the folders that the loader searches on Linux.
fn system_manifests(kind: &str) -> Vec<PathBuf> {
    let data = env::var_os("XDG_DATA_DIRS").unwrap_or("/usr/local/share:/usr/share".into());
    let mut roots: Vec<PathBuf> = env::split_paths(&data).collect();
    roots.extend(["/etc".into(), "/etc/xdg".into()]);
    if let Some(home) = env::home_dir() {
        roots.push(home.join(".local/share"));
    }
    roots.iter().flat_map(|root| files::children(root.join("vulkan").join(kind))).collect()
}

/// A guess from the installed files. Other systems than Linux get the benefit of the doubt.
pub(super) fn has_system_driver() -> bool {
    match env::var_os("VK_DRIVER_FILES").or_else(|| env::var_os("VK_ICD_FILENAMES")) {
        Some(manifests) => env::split_paths(&manifests).any(|manifest| manifest.exists()),
        None => !cfg!(target_os = "linux") || !system_manifests("icd.d").is_empty(),
    }
}

/// A guess from the installed files, like [`has_system_driver`].
pub(super) fn has_system_validation() -> bool {
    let has_layer = match env::var_os("VK_LAYER_PATH") {
        Some(folders) => env::split_paths(&folders).any(|folder| folder.join(LAYER_MANIFEST).exists()),
        None if !cfg!(target_os = "linux") => true,
        None => system_manifests("explicit_layer.d").iter().any(|manifest| manifest.ends_with(LAYER_MANIFEST)),
    };
    has_layer && shell::is_on_path("spirv-val")
}

fn prefix() -> PathBuf {
    shell::target().join("lavapipe")
}

/// The folder with links to the [`EXPORTED`] files, and the layer's manifest.
pub(super) fn exported() -> PathBuf {
    prefix().join("exported")
}

pub(super) fn is_lavapipe_installed() -> bool {
    exported().join(LAYER_MANIFEST).exists()
}

pub(super) fn install_lavapipe() -> Result<()> {
    conda::create(&prefix(), CONDA_PACKAGES)?;
    fs::create_dir_all(exported().join("bin"))?;
    fs::create_dir_all(exported().join("lib"))?;
    for file in EXPORTED {
        ensure!(prefix().join(file).exists(), "conda-forge's packages have no {file}");
        #[cfg(unix)]
        std::os::unix::fs::symlink(prefix().join(file), exported().join(file))?;
    }
    // The layer's library is on no search path, so the manifest must give its folder. It is written last, as a mark.
    let manifest = fs::read(prefix().join("share/vulkan/explicit_layer.d").join(LAYER_MANIFEST))?;
    let mut manifest: Value = serde_json::from_slice(&manifest)?;
    manifest["layer"]["library_path"] = prefix().join("lib/libVkLayer_khronos_validation.so").to_string_lossy().into();
    files::write(exported().join(LAYER_MANIFEST), manifest.to_string())
}
