//! Checks that the workspace, with the Python extension, compiles for Windows and macOS.

use std::path::PathBuf;

use anyhow::Result;

use super::steps::Scope;
use crate::machine::systems::DESKTOPS;
use crate::shell::{self, Run, cargo};
use crate::{files, workspace};

/// The program and the C library without the Vulkan backend, whose dependencies take longer than all the rest.
const SAMPLE: &str = "--package ferrule-cli --package ferrule-c --no-default-features";

/// Some dependencies compile C or assembly, which would take each system's own compiler and headers. A check links
/// nothing, so this script stands in for the compiler and the archiver, and writes empty files.
const STAND_IN: &str = r#"#!/bin/sh
for word; do
    case $before in -o | cq | cqD) : > "$word" ;; esac
    case $word in -Fo*) : > "${word#-Fo}" ;; -out:*) : > "${word#-out:}" ;; esac
    before=$word
done
"#;

/// Type-checks the sample. `--all` lints the whole workspace instead.
pub(super) fn check(scope: Scope) -> Result<()> {
    let is_whole = scope == Scope::All;
    let mut check = if is_whole {
        workspace::cargo("clippy", false)?
    } else {
        cargo(&format!("check --release --locked {SAMPLE}"))
    };
    let stand_in = write_stand_in()?;
    for target in DESKTOPS {
        check.args(["--target", target]).env(format!("CC_{target}"), &stand_in).env(format!("AR_{target}"), &stand_in);
    }
    check.arg("--keep-going");
    if is_whole {
        check.args(["--", "--deny", "warnings"]);
    }
    check.run()
}

fn write_stand_in() -> Result<PathBuf> {
    let script = shell::target().join("tmp/stand-in-compiler");
    files::write(&script, STAND_IN)?;
    shell::command("chmod").arg("+x").arg(&script).run()?;
    Ok(script)
}
