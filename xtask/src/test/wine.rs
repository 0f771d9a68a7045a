//! Rust tests that are cross-compiled for Windows, and run under Wine.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::steps::Scope;
use crate::files;
use crate::machine::systems::{MINGW, MINGW_LINKER};
use crate::shell::{self, Run, cargo};

/// All code that calls Windows itself: mapped files, replacing files, and the figures for memory.
const SAMPLE: &str = "--package ferrule-tensor-core --lib";

/// What `--all` runs: also the kernels, the CPU backend, sessions and the disk cache.
const WHOLE: &str = "--package ferrule-tensor-core --package ferrule-cpu-kernels --package ferrule-backend-cpu \
    --package ferrule-runtime --lib --test kernels --test suite --test runtime";

/// Rust's standard library takes random bytes from `bcryptprimitives.dll`, which Wine 8.0 lacks.
const RANDOM_BYTES: &str = "#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T len) { return RtlGenRandom(data, (ULONG)len); }
";

pub(super) fn test(scope: Scope) -> Result<()> {
    let prefix = set_up_prefix()?;
    let tests = if scope == Scope::All { WHOLE } else { SAMPLE };
    let mut test = cargo(&format!("test --locked --no-fail-fast {tests} --target {MINGW}"));
    test.env("CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER", "wine");
    test.envs([("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_INCREMENTAL", "0")]);
    let result = in_prefix(test, &prefix).run();
    // The prefix's server would stay for some seconds.
    in_prefix(shell::command("wineserver"), &prefix).arg("--kill").probe();
    result
}

/// Makes Wine's installation of Windows, unless it is there.
fn set_up_prefix() -> Result<PathBuf> {
    let prefix = shell::target().join("wine");
    let library = prefix.join("drive_c/windows/system32/bcryptprimitives.dll");
    if !library.exists() {
        in_prefix(shell::command("wine"), &prefix).args(["wineboot", "--init"]).run()?;
    }
    if !library.exists() {
        let source = prefix.join("random_bytes.c");
        files::write(&source, RANDOM_BYTES)?;
        shell::command(MINGW_LINKER).args(["-shared", "-o"]).args([&library, &source]).arg("-ladvapi32").run()?;
    }
    Ok(prefix)
}

fn in_prefix(mut command: Command, prefix: &Path) -> Command {
    command.env("WINEPREFIX", prefix).env("WINEDEBUG", "-all").env("LC_ALL", "C.UTF-8");
    // Otherwise Wine offers to download .NET and a browser engine, and adds entries to the desktop's menu.
    command.env("WINEDLLOVERRIDES", "mscoree,mshtml,winemenubuilder.exe=");
    command
}
