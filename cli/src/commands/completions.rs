//! `ferrule completions`.

use anyhow::Result;
use clap::CommandFactory;
use serde::Serialize;

use crate::json;
use crate::text::say;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The shell that is to read the script
    shell: clap_complete::Shell,
}

#[derive(Serialize)]
struct ScriptJson {
    shell: String,
    script: String,
}

pub(crate) fn execute(&Flags { shell }: &Flags, json: bool) -> Result<()> {
    // Buffered, because the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Arguments::command(), "ferrule", &mut script);
    let script = String::from_utf8(script)?;
    if json {
        json::print(&ScriptJson { shell: shell.to_string(), script })?;
    } else {
        say!("{}", script.trim_end());
    }
    Ok(())
}
