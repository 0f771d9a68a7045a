//! Compiles Burn's tests where they lie, under a root file that names ferrule as the backend.
//!
//! It calls `rustc` with the libraries that Cargo built for this workspace. A package of its own would resolve other
//! features, and build all of them again.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, fs};

use anyhow::{Context, Result, ensure};

use crate::machine::Machine;
use crate::shell::{self, Run};

const VERSION: &str = "0.21.0";

/// The crates that the tests name.
const LIBRARIES: &[&str] = &["ferrule_burn", "burn_tensor", "burn_autodiff", "num_traits"];

/// Burn's attribute lets a test fail for a stated reason. This one makes no such allowance.
const ATTRIBUTES: &str = "extern crate proc_macro;
use proc_macro::TokenStream;
#[proc_macro_attribute]
pub fn might_panic(_: TokenStream, test: TokenStream) -> TokenStream { test }
";

/// What the tests expect of their root, beside `TestBackend`.
const PRELUDE: &str = "#![recursion_limit = \"256\"]
extern crate alloc;
pub use burn_tensor::Tensor;
use burn_autodiff::{Autodiff, checkpoint::strategy::BalancedCheckpointing};
pub use ferrule_burn::{Ferrule, FerruleDevice};
pub type FloatElem = f32;
pub type IntElem = i32;
pub type TestTensor<const D: usize> = Tensor<TestBackend, D>;
pub type TestTensorInt<const D: usize> = Tensor<TestBackend, D, burn_tensor::Int>;
pub type TestTensorBool<const D: usize> = Tensor<TestBackend, D, burn_tensor::Bool>;
pub struct AutodiffDevice;
impl AutodiffDevice {
    pub fn new() -> FerruleDevice { FerruleDevice::default() }
}
";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Suite {
    Tensor,
    Autodiff,
    /// The autodiff tests again, with gradient checkpointing.
    Checkpointing,
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

pub(super) struct Harness {
    tests: PathBuf,
    folder: PathBuf,
    libraries: BTreeMap<String, PathBuf>,
}

impl Harness {
    pub(super) fn new(checkout: &Path, machine: &Machine) -> Result<Self> {
        let tests = std::path::absolute(checkout)?.join("crates/burn-backend-tests/tests");
        let manifest = fs::read_to_string(checkout.join("Cargo.toml")).unwrap_or_default();
        let is_release = manifest.lines().any(|line| line == format!("version = \"{VERSION}\""));
        ensure!(tests.is_dir() && is_release, "{} is no checkout of Burn at the tag v{VERSION}", checkout.display());

        let mut harness = Self { tests, folder: shell::target().join("burn-tests"), libraries: libraries(machine)? };
        fs::create_dir_all(&harness.folder)?;
        let name = format!("{}burn_backend_tests{}", env::consts::DLL_PREFIX, env::consts::DLL_SUFFIX);
        let attributes = harness.folder.join(name);
        harness
            .rustc("burn_backend_tests", ATTRIBUTES)?
            .arg("--crate-type=proc-macro")
            .arg("-o")
            .arg(&attributes)
            .run()?;
        harness.libraries.insert("burn_backend_tests".into(), attributes);
        Ok(harness)
    }

    /// The program with the suite's tests.
    pub(super) fn build(&self, suite: Suite) -> Result<PathBuf> {
        eprintln!("compiling {suite}");
        let (backend, tests) = match suite {
            Suite::Tensor => ("Ferrule", "common/tensor.rs"),
            Suite::Autodiff => ("Autodiff<Ferrule>", "autodiff/mod.rs"),
            Suite::Checkpointing => ("Autodiff<Ferrule, BalancedCheckpointing>", "autodiff/mod.rs"),
        };
        let root = format!(
            "{PRELUDE}pub type TestBackend = {backend};\n#[path = {:?}]\nmod {suite};\n",
            self.tests.join(tests)
        );
        let program = self.folder.join(format!("{suite}{}", env::consts::EXE_SUFFIX));
        let mut rustc = self.rustc(&suite.to_string(), &root)?;
        rustc.args(["--test", "--cfg", "feature=\"std\"", "-o"]).arg(&program);
        rustc.arg("-C").arg(joined("incremental=", &self.folder.join("incremental")));
        rustc.arg("-L").arg(joined("dependency=", &shell::target().join("release/deps")));
        for (name, path) in &self.libraries {
            rustc.arg("--extern").arg(joined(&format!("{name}="), path));
        }
        rustc.run()?;
        Ok(program)
    }

    fn rustc(&self, name: &str, source: &str) -> Result<Command> {
        let file = self.folder.join(format!("{name}.rs"));
        fs::write(&file, source)?;
        let mut rustc = shell::command(env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc.arg(file).args(["--edition=2024", "--cap-lints=allow", "-Copt-level=0", "-Cdebuginfo=0"]);
        Ok(rustc)
    }
}

fn joined(prefix: &str, path: &Path) -> OsString {
    let mut joined = OsString::from(prefix);
    joined.push(path);
    joined
}

/// Where the tests' shared build has put the libraries.
fn libraries(machine: &Machine) -> Result<BTreeMap<String, PathBuf>> {
    let mut libraries = BTreeMap::new();
    for &name in LIBRARIES {
        let rlib = machine.build()?.library(name).with_context(|| format!("Cargo built no library {name}"))?;
        libraries.insert(name.into(), rlib.into());
    }
    Ok(libraries)
}
