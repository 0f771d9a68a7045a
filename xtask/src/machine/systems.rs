//! Rust's targets for other systems, and the programs that stand in for those systems.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::shell::{self, Run};

pub(crate) const WASM: &str = "wasm32-unknown-unknown";

/// The targets for which the workspace is only checked.
pub(crate) const DESKTOPS: &[&str] = &["x86_64-pc-windows-msvc", "aarch64-apple-darwin"];

/// The target for Windows that can be linked without Microsoft's libraries, and its linker.
pub(crate) const MINGW: &str = "x86_64-pc-windows-gnu";
pub(crate) const MINGW_LINKER: &str = "x86_64-w64-mingw32-gcc";

/// The oldest Node.js that the tests run on.
const MIN_NODE: u32 = 20;

pub(super) fn has_targets(targets: &[&str]) -> bool {
    targets.iter().all(|target| {
        let library = shell::command("rustc").args(["--print", "target-libdir", "--target", target]).probe();
        library.is_some_and(|folder| Path::new(folder.trim()).is_dir())
    })
}

pub(super) fn add_targets(targets: &[&str]) -> Result<()> {
    shell::command("rustup").args(["target", "add"]).args(targets).run()
}

/// Why the tests cannot use Node.js, if they cannot.
pub(super) fn node_problem() -> Option<String> {
    let version = shell::command("node").arg("--version").probe().unwrap_or_default();
    let major = version.trim_start_matches('v').split('.').next().and_then(|major| major.parse::<u32>().ok());
    if major.is_some_and(|major| major >= MIN_NODE) {
        return None;
    }
    Some(format!("there is no node of version {MIN_NODE} or newer on PATH"))
}

/// The browser that `FERRULE_CHROMIUM` names, or else the first on `PATH`.
pub(crate) fn chromium() -> Option<PathBuf> {
    if let Some(path) = env::var_os("FERRULE_CHROMIUM") {
        return Some(path.into());
    }
    let folders: Vec<PathBuf> = env::split_paths(&env::var_os("PATH")?).collect();
    let names = ["chromium", "chromium-browser", "google-chrome"];
    names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name))).find(|path| path.is_file())
}
